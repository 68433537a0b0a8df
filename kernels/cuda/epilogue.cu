// Epilogues that run as kernels of their own.
#include "kernels/cuda/epilogue.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;
// Few blocks, so that all of them fit beside the projection.
constexpr int kThreadRows = 2;

template <class T>
__global__ void __launch_bounds__(kThreads) finish_splits_kernel(Splits splits, Epilogue epilogue) {
  const int pair = blockIdx.x * kThreads + threadIdx.x;
  if (2 * pair >= splits.outputs) return;
  const auto row_at = [&](int i) { return min(static_cast<int>(blockIdx.y) * kThreadRows + i, splits.rows - 1); };
  PairTarget<T> targets[kThreadRows];
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) targets[i] = PairTarget<T>::find(nullptr, epilogue, row_at(i), pair);
  const int2 columns = rows_of_pair(epilogue, pair);
  wait_for_previous_kernel();
  // No sooner: attention that starts beside the projection inherits its small L1.
  release_next_kernel();

  constexpr int kBatch = 4;  // Splits in flight.
  float2 sums[kThreadRows] = {};
  for (int first = 0; first < splits.count; first += kBatch) {
    float2 parts[kBatch * kThreadRows];
#pragma unroll
    for (int i = 0; i < kBatch * kThreadRows; ++i) {
      const int split = first + i / kThreadRows;
      const unsigned at = (split * splits.rows + row_at(i % kThreadRows)) * splits.outputs;
      parts[i] = split < splits.count ? float2{splits.sums[at + columns.x], splits.sums[at + columns.y]} : float2{};
    }
#pragma unroll
    for (int i = 0; i < kBatch * kThreadRows; ++i) sums[i % kThreadRows] = sums[i % kThreadRows] + parts[i];
  }
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) targets[i].store(epilogue, sums[i]);
}

template <class T>
__global__ void gate_kernel(Rows projected, int vectors, Rows output) {
  release_next_and_wait();
  // Last rows first: the projection has just left them in L2.
  const int row_blocks = ceil_div(vectors, kThreads);
  const int row = projected.count - 1 - blockIdx.x / row_blocks;
  if (const int vector = blockIdx.x % row_blocks * kThreads + threadIdx.x; vector < vectors) {
    Eight values = unpack<T>(__ldcs(row_of<uint4>(projected, row) + vector));
    const Eight up = unpack<T>(__ldcs(row_of<uint4>(projected, row) + vectors + vector));
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = apply_gate(values.at[i], up.at[i]);
    row_of<uint4>(output, row)[vector] = pack<T>(values);
  }
}

}  // namespace

void finish_splits(const Launch& launch, const Splits& splits, const Epilogue& epilogue) {
  const dim3 grid(ceil_div(splits.outputs / 2, kThreads), ceil_div(splits.rows, kThreadRows));
  with_element(launch.dtype,
               [&]<class T>(T) { start(launch, finish_splits_kernel<T>, grid, kThreads, 0, splits, epilogue); });
}

void apply_gate(const Launch& launch, Rows projected, int width, Rows output) {
  const dim3 grid(projected.count * ceil_div(width / 8, kThreads));
  with_element(launch.dtype,
               [&]<class T>(T) { start(launch, gate_kernel<T>, grid, kThreads, 0, projected, width / 8, output); });
}

}  // namespace yoke::cuda
