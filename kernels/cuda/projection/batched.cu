// The dense or all-FP8 projection of a few dozen rows on Hopper. A step is one tile in one K tile. Two warps stream the
// weights into shared memory, from before the previous kernel ends; one streams the inputs; two warpgroups multiply.
#include "kernels/cuda/projection/batched.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kConsumerWarps = 8, kWeightWarps = 2;
constexpr int kSlots = 4, kPanels = kTileK / 64;
constexpr int kRegisters = 96;  // Leaves room for a block of the norm.

template <int kRows>
struct alignas(1024) Shared {
  static constexpr int kInputSlots = kRows > 16 ? 2 : 4;
  uint4 strips[kSlots][4][2][kPanels][8 * 8];
  uint4 inputs[kInputSlots][kRows * kTileK / 8];
  Ring<kSlots> tile_ring;
  Ring<kInputSlots> input_ring;
};

#if YOKE_WGMMA

// Calls body(the pass's first pair, K tile).
template <class Body>
__device__ void for_each_k_tile(const BatchedWork& work, Body body) {
  const int begin = work.first_k_tile(blockIdx.y), end = work.first_k_tile(blockIdx.y + 1);
  for (int pair = work.first_pair(); pair < work.end_pair(); pair += work.pass_pairs) {
    for (int k_tile = begin; k_tile < end; ++k_tile) body(pair, k_tile);
  }
}

// The warps take the steps in turn.
template <int kRows>
__device__ void stream_weights(const BatchedWork& work, Shared<kRows>& shared, unsigned warp) {
  static_assert(kSlots % kWeightWarps == 0, "a slot has one writer");
  unsigned step = warp;
  int first = warp * kTilePairs;
  for_each_k_tile(work, [&](int pass, int k_tile) {
    const int pairs = work.pairs_from(pass);
#pragma unroll 1
    for (; first < pairs; first += kWeightWarps * kTilePairs, step += kWeightWarps) {
      if (step == kSlots + warp) wait_for_previous_kernel();  // So that the bounded wait below does not span it.
      Barrier& landed = shared.tile_ring.claim(step);
      const int strips = min(kTilePairs, pairs - first) / 8;
      landed.arrive_expecting(strips * sizeof(shared.strips[0][0]));
#pragma unroll 1
      for (int strip = 0; strip < strips; ++strip) {
        tma_load<true>(shared.strips[step % kSlots][strip], work.weight_map, pass + first + 8 * strip, k_tile * kPanels,
                       landed);
      }
    }
    first -= round_up(pairs, kTilePairs);
  });
}

template <int kRows>
__device__ void stream_inputs(const BatchedWork& work, Shared<kRows>& shared) {
  unsigned turn = 0;
  for_each_k_tile(work, [&](int, int k_tile) {
    Barrier& landed = shared.input_ring.claim(turn);
    landed.arrive_expecting(work.input_bytes(kPanels));
    work.fetch_inputs<kRows, kPanels>(shared.inputs[turn++ % shared.kInputSlots], k_tile, landed);
  });
}

template <class T, int kRows>
__device__ void multiply_tile(Shared<kRows>& shared, unsigned step, unsigned turn, float4 (&sums)[kRows / 8]) {
  const SharedTile<kRows> inputs{shared.inputs[turn % shared.kInputSlots]};
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int column = 0; column < kTileK; column += 16) {
    const auto rows = smem_descriptor(shared.strips[step % kSlots], column / 64 * 64 + column % 64 / 8,
                                      sizeof(shared.strips[0][0][0]));
    wgmma<T>(sums, rows, inputs.operand(0, column));
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
}

template <int kCount>
__device__ void apply_scales(const BatchedWork& work, int first_pair, float4 (&sums)[kCount]) {
  const auto* of_weights = reinterpret_cast<const float*>(work.weights.groups) + first_pair + threadIdx.x % 32 / 4;
  const float low = of_weights[0], high = of_weights[work.weights.rows / 2];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = work.output.first_row() + i * 8 + threadIdx.x % 4 * 2;
    const float even = work.input_scales[min(row, work.output.rows - 1)],
                odd = work.input_scales[min(row + 1, work.output.rows - 1)];
    sums[i] = {sums[i].x * low * even, sums[i].y * low * odd, sums[i].z * high * even, sums[i].w * high * odd};
  }
}

// The two warpgroups take the tiles in turn.
template <class T, class Operand, int kRows>
__device__ void multiply_tiles(const BatchedWork& work, Shared<kRows>& shared, int warp) {
  const int begin = work.first_k_tile(blockIdx.y), end = work.first_k_tile(blockIdx.y + 1);
  unsigned step = 0, turn = 0;
  for (int pass = work.first_pair(); pass < work.end_pair(); pass += work.pass_pairs) {
    const int pairs = work.pairs_from(pass);
    float4 sums[kMaxTiles / 2][kRows / 8] = {};
    for (int k_tile = begin; k_tile < end; ++k_tile, ++turn) {
      shared.input_ring.wait(turn);
#pragma unroll
      for (int tile = 0; tile < kMaxTiles; ++tile) {
        if (tile * kTilePairs >= pairs) break;
        shared.tile_ring.wait(step);
        if (tile % 2 == warp / 4) multiply_tile<Operand>(shared, step, turn, sums[tile / 2]);
        shared.tile_ring.release(step++);
      }
      shared.input_ring.release(turn);
    }
#pragma unroll
    for (int i = 0; i < kMaxTiles / 2; ++i) {
      // A strip that does not exist was multiplied too, out of whatever its memory held.
      const int first = 2 * i * kTilePairs + 8 * warp;
      if (first >= pairs) continue;
      if constexpr (std::is_same_v<Operand, E4m3>) apply_scales(work, pass + first, sums[i]);
      store_strip<T>(work.output, pass + first, sums[i]);
    }
  }
}

#endif

template <class T, class Operand, int kRows>
__global__ void __maxnreg__(kRegisters) batched_kernel(const __grid_constant__ BatchedWork work) {
#if YOKE_WGMMA
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kRows>*>(memory);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(work.input_map);
    shared.tile_ring.initialize(kConsumerWarps);
    shared.input_ring.initialize(kConsumerWarps);
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp > kConsumerWarps) {
    if (is_elected()) stream_weights(work, shared, warp - kConsumerWarps - 1);
    return;
  }
  wait_for_previous_kernel();
  release_next_kernel();
  if (warp < kConsumerWarps) {
    multiply_tiles<T, Operand>(work, shared, warp);
  } else if (is_elected()) {
    stream_inputs(work, shared);
  }
#endif
}

template <class T, int kRows>
BatchedKernel kernel_of(bool fp8) {
  return {fp8 ? batched_kernel<__nv_bfloat16, E4m3, kRows> : batched_kernel<T, T, kRows>,
          (kConsumerWarps + kWeightWarps + 1) * 32,
          sizeof(Shared<kRows>),
          kPanels,
          8,
          kPanels};
}

}  // namespace

void project_batched(const Launch& launch, const Projection& projection) {
  with_element(launch.dtype, [&]<class T>(T) {
    const int rows = projection.plan.tile_rows;
    const auto of = rows == 16 ? kernel_of<T, 16> : rows == 32 ? kernel_of<T, 32> : kernel_of<T, 64>;
    start_batched(launch, of(projection.plan.quantizes_input), projection);
  });
}

}  // namespace yoke::cuda
