// The projection of hundreds of rows by int4 weights, on Hopper. Shared memory has no bandwidth to spare for expanded
// weights, so each of two warpgroups expands its tile in registers, and takes 256 input rows at once. One warp streams
// the codes, a K tile at a time, and the inputs, a panel at a time.
#include "kernels/cuda/projection/quantized_batched.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kConsumerWarps = 4 * kInt4LargeTiles, kThreads = 32 * (kConsumerWarps + 4);
constexpr int kRows = kInt4LargeRows, kRun = 32, kPanels = kTileK / kPanel;
constexpr int kCodeSlots = 3, kInputSlots = 5;

struct alignas(1024) Shared {
  uint4 codes[kCodeSlots][2 * kInt4LargeTiles * kTilePairs][kRuns];  // The two halves lie pass_pairs apart.
  uint4 inputs[kInputSlots][kRows * kPanel / 8];
  TileStaging staging[kInt4LargeTiles];
  Ring<kCodeSlots> code_ring;
  Ring<kInputSlots> input_ring;
};

#if YOKE_WGMMA

// Both blocks of a cluster make all their passes, even those that have no pairs.
__device__ void stream_operands(const BatchedWork& work, Shared& shared) {
  const int begin = work.first_k_tile(blockIdx.y), end = work.first_k_tile(blockIdx.y + 1);
  unsigned turn = 0;
  for (int pass = work.first_pair(); pass < work.first_pair() + work.block_pairs; pass += work.pass_pairs) {
#pragma unroll 1
    for (int k_tile = begin; k_tile < end; ++k_tile, ++turn) {
      Barrier& codes_landed = shared.code_ring.claim(turn);
      codes_landed.arrive_expecting(2 * work.pass_pairs * sizeof(shared.codes[0][0]));
      tma_load<false>(shared.codes[turn % kCodeSlots], work.weight_map, pass, k_tile, codes_landed);
      if (turn == 0) wait_for_previous_kernel();
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        Barrier& landed = shared.input_ring.claim(kPanels * turn + panel);
        landed.arrive_expecting(work.input_bytes(1));
        const int row = blockIdx.z % kLargeCluster * work.output.tile_rows / kLargeCluster;
        tma_multicast(shared.inputs[(kPanels * turn + panel) % kInputSlots] + row * 8, work.input_map,
                      work.output.first_row() + row, kPanels * k_tile + panel, landed, kLargeCluster);
      }
    }
  }
}

template <class T, int kGroupRuns>
__device__ __forceinline__ void multiply_passes(const BatchedWork& work, Shared& shared, int warp) {
  const int begin = work.first_k_tile(blockIdx.y), end = work.first_k_tile(blockIdx.y + 1), own_pair = threadIdx.x / 4;
  GroupLookahead<kRun, kGroupRuns> lookahead(work, begin, end);
  wait_for_previous_kernel();
  release_next_kernel();
  unsigned turn = 0;
#pragma unroll 1
  for (int pass = work.first_pair(); pass < work.first_pair() + work.block_pairs; pass += work.pass_pairs) {
    float4 sums[kRows / 8] = {};
    pin(sums);
#pragma unroll 1
    for (int k_tile = begin; k_tile < end; ++k_tile, ++turn) {
      const auto groups = lookahead.take(pass, k_tile);
      const auto& codes = shared.codes[turn % kCodeSlots];
      shared.code_ring.wait(turn);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        // Expanded while the tensor cores work on the panel before.
        uint4 operands[kPanel / 16];
#pragma unroll
        for (int i = 0; i < kPanel / kRun; ++i) {
          const int run = panel * kPanel / kRun + i, place = run ^ own_pair % 8;
          expand_run<T, kRun>(codes[own_pair][place], codes[work.pass_pairs + own_pair][place],
                              groups.word(run / kGroupRuns, 0), groups.word(run / kGroupRuns, 1), operands + 2 * i);
        }
        const unsigned step = kPanels * turn + panel;
        const std::uint64_t inputs = SharedTile<kRows>{shared.inputs[step % kInputSlots]}.operand(0, 0);
        shared.input_ring.wait(step);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kPanel / 16; ++i)
          wgmma<T>(sums, operands[i], inputs + SharedTile<kRows>::offset(0, 16 * i));
        wgmma_commit();
        wgmma_wait<1>();
        if (panel > 0 || k_tile > begin) shared.input_ring.release_in_cluster(step - 1, kLargeCluster);
      }
      shared.code_ring.release(turn);
    }
    wgmma_wait<0>();
    pin(sums);
    shared.input_ring.release_in_cluster(kPanels * turn - 1, kLargeCluster);
    // A strip that does not exist was multiplied too, out of whatever its memory held.
    const int tile = warp / 4, first = pass + tile * kTilePairs, pairs = work.pairs_from(pass) - tile * kTilePairs;
    if (work.output.kind == Epilogue::Kind::float32) {
      if (8 * warp < work.pairs_from(pass)) store_strip<T>(work.output, pass + 8 * warp, sums);
    } else if (work.output.kind == Epilogue::Kind::gated) {
      store_tile<T, true>(work.output, first, pairs, sums, shared.staging[tile], 1 + tile);
    } else {
      store_tile<T, false>(work.output, first, pairs, sums, shared.staging[tile], 1 + tile);
    }
  }
}

#endif

template <class T, int kGroupRuns>
__global__ void __launch_bounds__(kThreads, 1) int4_large_kernel(const __grid_constant__ BatchedWork work) {
#if YOKE_WGMMA
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(work.input_map);
    shared.code_ring.initialize(kConsumerWarps);
    shared.input_ring.initialize(kConsumerWarps * kLargeCluster);
    fence_async_proxy();
  }
  await_cluster_barriers();
  if (warp >= kConsumerWarps) {
    release_registers<40>();
    if (warp == kConsumerWarps && is_elected()) stream_operands(work, shared);
  } else {
    take_registers<232>();
    multiply_passes<T, kGroupRuns>(work, shared, warp);
    leave_cluster();
  }
#endif
}

}  // namespace

void project_int4_large(const Launch& launch, const Projection& projection) {
  with_element(launch.dtype, [&]<class T>(T) {
    start_batched(launch,
                  {.function = projection.weights.group_shift >= 7 ? int4_large_kernel<T, 4> : int4_large_kernel<T, 1>,
                   .threads = kThreads,
                   .shared_bytes = sizeof(Shared),
                   .k_tile_panels = 1,
                   .copy_pairs = projection.plan.tile_width / 2,
                   .copy_input_panels = 1,
                   .cluster = kLargeCluster},
                  projection);
  });
}

}  // namespace yoke::cuda
