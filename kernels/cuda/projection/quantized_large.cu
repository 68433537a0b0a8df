// The projection of hundreds of rows by int4 weights, or by FP8 weights in lane order, on Hopper. Shared memory has no
// bandwidth to spare for expanded weights, so each of two warpgroups expands its tile in registers, and takes as many
// input rows as it has registers for. One warp streams the codes, a K tile at a time, and the inputs, a panel at a
// time.
#include "kernels/cuda/projection/quantized_batched.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kTiles = kQuantizedLargeTiles, kConsumerWarps = 4 * kTiles, kThreads = 32 * (kConsumerWarps + 4);

template <bool kParts>
struct alignas(1024) Shared {
  static constexpr int kRows = quantized_large_rows(kParts), kCodeSlots = kParts ? 4 : 3, kInputSlots = kParts ? 4 : 5;
  static constexpr int kSlotPanels = kParts ? 2 : 1;
  uint4 codes[kCodeSlots][2 * kTiles * kTilePairs][kRuns];  // The two halves lie pass_pairs apart.
  uint4 inputs[kInputSlots][kSlotPanels * kRows * kPanel / 8];
  TileStaging staging[kTiles];
  Ring<kCodeSlots> code_ring;
  Ring<kInputSlots> input_ring;
};

#if YOKE_WGMMA

// Both blocks of a cluster make all their passes, even those that have no pairs.
template <int kPanels, bool kParts>
__device__ void stream_operands(const BatchedWork& work, Shared<kParts>& shared) {
  const int begin = work.first_k_tile(blockIdx.y), end = work.first_k_tile(blockIdx.y + 1);
  unsigned turn = 0;
  for (int pass = work.first_pair(); pass < work.first_pair() + work.block_pairs; pass += work.pass_pairs) {
#pragma unroll 1
    for (int k_tile = begin; k_tile < end; ++k_tile, ++turn) {
      Barrier& codes_landed = shared.code_ring.claim(turn);
      codes_landed.arrive_expecting(2 * work.pass_pairs * sizeof(shared.codes[0][0]));
      tma_load<false>(shared.codes[turn % shared.kCodeSlots], work.weight_map, pass, k_tile, codes_landed);
      if (turn == 0) wait_for_previous_kernel();
#pragma unroll 1
      for (int panel = 0; panel < kPanels; panel += shared.kSlotPanels) {
        const unsigned step = (kPanels * turn + panel) / shared.kSlotPanels;
        Barrier& landed = shared.input_ring.claim(step);
        landed.arrive_expecting(work.input_bytes(shared.kSlotPanels));
        const int row = blockIdx.z % kLargeCluster * work.output.tile_rows / kLargeCluster;
#pragma unroll
        for (int i = 0; i < shared.kSlotPanels; ++i) {
          tma_multicast(shared.inputs[step % shared.kInputSlots] + (i * shared.kRows + row) * 8, work.input_map,
                        work.output.first_row() + row, kPanels * k_tile + panel + i, landed, kLargeCluster);
        }
      }
    }
  }
}

template <class T, int kRun, int kGroupRuns, bool kLaneOrder, bool kParts>
__device__ __forceinline__ void multiply_passes(const BatchedWork& work, Shared<kParts>& shared, int warp) {
  constexpr int kRows = Shared<kParts>::kRows, kPanels = kRuns * kRun / kPanel;
  constexpr int kSlotPanels = Shared<kParts>::kSlotPanels, kSteps = kPanels / kSlotPanels;
  const int begin = work.first_k_tile(blockIdx.y), end = work.first_k_tile(blockIdx.y + 1);
  const uint2 offsets = own_code_offsets<kLaneOrder>(work);
  GroupLookahead<kRun, kGroupRuns> lookahead(work, begin, end);
  wait_for_previous_kernel();
  release_next_kernel();
  unsigned turn = 0;
#pragma unroll 1
  for (int pass = work.first_pair(); pass < work.first_pair() + work.block_pairs; pass += work.pass_pairs) {
    PassSums<T, kRows, kParts> total(work, pass, begin);
#pragma unroll 1
    for (int k_tile = begin; k_tile < end; ++k_tile, ++turn) {
      TileCodes<T, kRun, kGroupRuns, kLaneOrder> codes{shared.codes[turn % shared.kCodeSlots], offsets,
                                                       lookahead.take(pass, k_tile)};
      shared.code_ring.wait(turn);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        // Expanded while the tensor cores work on the panel before.
        uint4 operands[kPanel / 16];
#pragma unroll
        for (int i = 0; i < kPanel / kRun; ++i) codes.expand(panel * kPanel / kRun + i, operands + kRun / 16 * i);
        const unsigned step = kSteps * turn + panel / kSlotPanels;
        const int column = panel % kSlotPanels * kPanel;
        const std::uint64_t inputs = SharedTile<kRows>{shared.inputs[step % shared.kInputSlots]}.operand(0, 0);
        if (column == 0) shared.input_ring.wait(step);
        if (panel == 0) total.begin_tile(k_tile);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kPanel / 16; ++i)
          wgmma<T>(total.sums, operands[i], inputs + SharedTile<kRows>::offset(0, column + 16 * i));
        wgmma_commit();
        wgmma_wait<1>();
        if (column == 0 && (panel > 0 || k_tile > begin)) shared.input_ring.release_in_cluster(step - 1, kLargeCluster);
      }
      shared.code_ring.release(turn);
    }
    total.finish();
    shared.input_ring.release_in_cluster(kSteps * turn - 1, kLargeCluster);
    // A strip that does not exist was multiplied too, out of whatever its memory held.
    const int tile = warp / 4, first = pass + tile * kTilePairs, pairs = work.pairs_from(pass) - tile * kTilePairs;
    if (work.output.kind == Epilogue::Kind::float32) {
      if (8 * warp < work.pairs_from(pass)) store_strip<T>(work.output, pass + 8 * warp, total.sums);
    } else if (work.output.kind == Epilogue::Kind::gated) {
      store_tile<T, true>(work.output, first, pairs, total.sums, shared.staging[tile], 1 + tile);
    } else {
      store_tile<T, false>(work.output, first, pairs, total.sums, shared.staging[tile], 1 + tile);
    }
  }
}

#endif

template <class T, int kRun, int kGroupRuns, Order kOrder>
__global__ void __launch_bounds__(kThreads, 1) quantized_large_kernel(const __grid_constant__ BatchedWork work) {
#if YOKE_WGMMA
  auto& shared = dynamic_shared<Shared<kOrder == Order::lanes_in_parts>>();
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
    if (warp == kConsumerWarps && is_elected()) stream_operands<kRuns * kRun / kPanel>(work, shared);
  } else {
    take_registers<232>();
    multiply_passes<T, kRun, kGroupRuns, kOrder != Order::columns>(work, shared, warp);
    leave_cluster();
  }
#endif
}

}  // namespace

void project_quantized_large(const Launch& launch, const Projection& projection) {
  with_element(launch.dtype, [&]<class T>(T) {
    with_order(projection, [&]<Order kOrder>(std::integral_constant<Order, kOrder>) {
      with_code_runs(projection.weights, [&]<int kRun, int kGroupRuns>(CodeRuns<kRun, kGroupRuns>) {
        constexpr int kPlannedRun = kOrder == Order::columns ? 32 : kRun;  // No plan brings FP8 in column order.
        start_batched(launch,
                      {.function = quantized_large_kernel<T, kPlannedRun, kGroupRuns, kOrder>,
                       .threads = kThreads,
                       .shared_bytes = sizeof(Shared<kOrder == Order::lanes_in_parts>),
                       .k_tile_panels = 1,
                       .copy_pairs = projection.plan.tile_width / 2,
                       .copy_input_panels = 1,
                       .cluster = kLargeCluster},
                      projection);
      });
    });
  });
}

}  // namespace yoke::cuda
