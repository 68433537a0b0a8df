#include <algorithm>

#include "kernels/cuda/rope.cuh"

namespace yoke::cuda {
namespace {

constexpr int kWarps = 8;

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Run {
  T at[kWidth];
};

// `lanes` neighbours share a head, and each takes kRuns runs of kWidth pairs. A block's heads share one row's angles.
template <class T, int kWidth, int kRuns>
__global__ void __launch_bounds__(kWarps * 32)
    rope_kernel(Rows projected, int keys, int values, RopeArgs rope, int lanes) {
  __shared__ float2 rotations[kMaxHeadDim / 2];
  release_next_kernel();
  const int row = blockIdx.x;
  const RowInfo info = rope.rows[row];
  const HeadLayout heads = rope.heads;
  const int half = heads.head_dim / 2;
  if (threadIdx.x < half) rotations[threadIdx.x] = rotation(rope, info.position, threadIdx.x);
  __syncthreads();
  wait_for_previous_kernel();

  const int head = (blockIdx.y * blockDim.x + threadIdx.x) / lanes;
  const bool present = head < heads.query_heads + 2 * heads.kv_heads;
  const bool is_query = head < heads.query_heads, is_value = is_value_head(heads, head);
  const int column = is_query   ? head * heads.head_dim
                     : is_value ? values + (head - heads.query_heads - heads.kv_heads) * heads.head_dim
                                : keys + (head - heads.query_heads) * heads.head_dim;
  const T* source = row_of<T>(projected, row) + column;
  const auto first_pair = [&](int run) { return (run * lanes + static_cast<int>(threadIdx.x) % lanes) * kWidth; };

  Run<T, kWidth> low[kRuns], high[kRuns];
  float squares = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (!present || first_pair(run) >= half) continue;
    low[run] = *reinterpret_cast<const Run<T, kWidth>*>(source + first_pair(run));
    high[run] = *reinterpret_cast<const Run<T, kWidth>*>(source + first_pair(run) + half);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float x = low[run].at[i], y = high[run].at[i];
      squares += x * x + y * y;
    }
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2) squares += __shfl_xor_sync(kAllLanes, squares, distance);
  const float inverse_rms = rsqrtf(squares / heads.head_dim + rope.epsilon);
  const float* norm = is_query ? rope.query_norm : is_value ? nullptr : rope.key_norm;

  T* destination = present ? head_destination<T>(rope, row, info, head) : nullptr;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (destination == nullptr || first_pair(run) >= half) continue;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int index = first_pair(run) + i;
      float2 pair{low[run].at[i], high[run].at[i]};
      if (norm != nullptr) pair = {pair.x * inverse_rms * norm[index], pair.y * inverse_rms * norm[index + half]};
      if (!is_value) pair = rotate(pair, rotations[index]);
      low[run].at[i] = T(pair.x);
      high[run].at[i] = T(pair.y);
    }
    *reinterpret_cast<Run<T, kWidth>*>(destination + first_pair(run)) = low[run];
    *reinterpret_cast<Run<T, kWidth>*>(destination + first_pair(run) + half) = high[run];
  }
}

}  // namespace

void apply_rope(const Launch& launch, Rows projected, int keys, int values, const RopeArgs& rope) {
  const int head_dim = rope.heads.head_dim;
  const bool vectors = head_dim == 64 || head_dim == 128;
  const int lanes = vectors ? head_dim / 16 : 32;
  const int threads = (rope.heads.query_heads + 2 * rope.heads.kv_heads) * lanes;
  const dim3 grid(projected.count, ceil_div(threads, kWarps * 32));
  with_element(launch.dtype, [&]<class T>(T) {
    start(launch, vectors ? rope_kernel<T, 8, 1> : rope_kernel<T, 1, kMaxHeadDim / 64>, grid, kWarps * 32, 0, projected,
          keys, values, rope, lanes);
  });
}

}  // namespace yoke::cuda
