// The int4 projection of a few dozen rows, for GPUs without WGMMA. A warp takes two strips of 8 pairs, whose codes go
// straight to its registers, a step ahead. The block shares its input rows through shared memory.
#include <array>

#include "kernels/cuda/projection/quantized.cuh"
#include "kernels/cuda/projection/strip.cuh"

namespace yoke::cuda {
namespace {

constexpr int kStrips = 2, kThreads = kTiledWidth / (16 * kStrips) * 32, kRowVectors = kTiledColumns / 8;

// Grid: (tiles of input rows, splits of the columns, tiles of pairs). A step is kTiledColumns.
template <class T, int kRowTiles>
__global__ void __launch_bounds__(kThreads, kTiledResidentBlocks)
    tiled_kernel(Weights weights, Rows input, StripOutput output) {
  __shared__ uint4 inputs[2][8 * kRowTiles][kRowVectors];
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, half = weights.rows / 2;
  const int first_pair = blockIdx.z * kTiledWidth / 2 + threadIdx.x / 32 * 8 * kStrips;
  const unsigned steps = weights.columns / kTiledColumns;
  const unsigned begin = steps * blockIdx.y / gridDim.y, end = steps * (blockIdx.y + 1) / gridDim.y;

  const auto load_codes = [&](unsigned step) {
    std::array<CodeRun, 2 * kStrips> runs;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int row = min(first_pair + i / 2 * 8 + g, half - 1) + i % 2 * half;
      runs[i] = CodeRun::load(weights, row, min(step, end - 1) * kTiledColumns + t * 32);
    }
    return runs;
  };
  const auto fetch_inputs = [&](unsigned step) {
    const unsigned vector = threadIdx.x % kRowVectors;
#pragma unroll
    for (int i = 0; i < 8 * kRowTiles; i += kThreads / kRowVectors) {
      const int row = i + threadIdx.x / kRowVectors;
      const unsigned source = min(blockIdx.x * 8 * kRowTiles + row, input.count - 1);
      cp_async(&inputs[step % 2][row][swizzled_input(row, vector)],
               static_cast<const uint4*>(input.data) + (source * (input.stride / 8U) + step * kRowVectors + vector));
    }
    cp_async_commit();
  };
  auto next = load_codes(begin);
  wait_for_previous_kernel();
  fetch_inputs(begin);

  float4 sums[kStrips][kRowTiles] = {};
#pragma unroll 1
  for (unsigned step = begin; step < end; ++step) {
    const auto runs = next;
    cp_async_wait<0>();
    __syncthreads();
    next = load_codes(step + 1);
    if (step + 1 < end) fetch_inputs(step + 1);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint4 expanded[2 * kStrips];
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) expanded[i] = runs[i].template expand<T>(word);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const uint4 column = inputs[step % 2][tile * 8 + g][swizzled_input(g, 4 * t + word)];
#pragma unroll
        for (int i = 0; i < kStrips; ++i) mma_vectors<T>(sums[i][tile], expanded[2 * i], expanded[2 * i + 1], column);
      }
    }
  }
  release_next_kernel();
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    if (first_pair + 8 * i < half) store_strip<T>(output, first_pair + 8 * i, sums[i]);
  }
}

}  // namespace

void project_int4_tiled(const Launch& launch, const Projection& projection) {
  const auto& [plan, weights, input, epilogue, input_scales] = projection;
  const dim3 grid(ceil_div(input.count, plan.tile_rows), plan.splits, ceil_div(weights.rows, kTiledWidth));
  with_element(launch.dtype, [&]<class T>(T) {
    start(launch, plan.tile_rows == 32 ? tiled_kernel<T, 4> : tiled_kernel<T, 8>, grid, kThreads, 0, projection.weights,
          projection.input, StripOutput::of(projection, projection.plan.tile_rows));
  });
}

}  // namespace yoke::cuda
