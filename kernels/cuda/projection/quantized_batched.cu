// The projection of up to a few hundred rows by int4 or block-scaled FP8 weights, on Hopper. Its cost is the
// instructions that expand the codes, so each of four warpgroups keeps one tile, and a stage holds a whole K tile. The
// last warp fills the stages. Where the registers allow, that is one more, which does nothing else.
#include "kernels/cuda/projection/quantized_batched.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kWarps = 4 * kMaxTiles;

template <int kRows, int kRun>
struct alignas(1024) Shared {
  struct Stage {
    uint4 codes[2 * kMaxTiles * kTilePairs][kRuns];  // The two halves lie pass_pairs apart.
    uint4 inputs[kRows * kRun];
  };
  static constexpr int kStages = 200 * 1024 / sizeof(Stage);
  Stage stages[kStages];
  Ring<kStages> ring;
};

#if YOKE_WGMMA

// Fills the stages in turn. One whole warp calls it.
template <int kRows, int kRun>
struct Producer {
  static constexpr int kStages = Shared<kRows, kRun>::kStages, kPanels = kRuns * kRun / 64;
  const BatchedWork& work;
  Shared<kRows, kRun>& shared;
  int begin, end;
  int pass = work.first_pair(), k_tile = begin;
  unsigned turn = 0;

  __device__ bool has_more() const { return pass < work.end_pair(); }
  __device__ void advance() {
    ++turn;
    if (++k_tile == end) k_tile = begin, pass += work.pass_pairs;
  }
  __device__ void fetch_codes() const {
    auto& stage = shared.stages[turn % kStages];
    Barrier& landed = shared.ring.filled[turn % kStages];
    landed.arrive_expecting(2 * work.pass_pairs * sizeof(stage.codes[0]) + work.input_bytes(kPanels));
    tma_load<true>(stage.codes, work.weight_map, pass, k_tile, landed);
  }
  __device__ void fetch_inputs() const {
    work.fetch_inputs<kRows, kPanels>(shared.stages[turn % kStages].inputs, k_tile, shared.ring.filled[turn % kStages]);
  }

  // The first codes come before the previous kernel ends.
  __device__ void start() {
#pragma unroll 1
    for (Producer early = *this; early.turn < kStages && early.has_more(); early.advance()) {
      if (is_elected()) early.fetch_codes();
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (; turn < kStages && has_more(); advance()) {
      if (is_elected()) fetch_inputs();
    }
  }

  __device__ void refill() {
    if (!has_more()) return;
    shared.ring.claim(turn);
    if (is_elected()) fetch_codes(), fetch_inputs();
    advance();
  }
};

// Calls midway() once the first products are under way.
template <class T, int kRows, int kRun, int kGroupRuns, bool kLaneOrder, class Midway>
__device__ __forceinline__ void multiply_k_tile(TileCodes<T, kRun, kGroupRuns, kLaneOrder> codes,
                                                SharedTile<kRows> inputs, float4 (&sums)[kRows / 8], Midway midway) {
  // Runs that are expanded while the tensor cores work on those before.
  constexpr int kSteps = kRun / 16, kBatch = (kRows * 32 > 64 * kRun ? 2 : 4) / kSteps;
  const std::uint64_t first_input = inputs.operand(0, 0);
#pragma unroll
  for (int first = 0; first < kRuns; first += kBatch) {
    uint4 operands[kSteps * kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) codes.expand(first + i, operands + kSteps * i);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps * kBatch; ++i)
      wgmma<T>(sums, operands[i], first_input + SharedTile<kRows>::offset(0, kRun * first + 16 * i));
    wgmma_commit();
    if (first == kRuns / 2) midway();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
}

#endif

// Where it can, it leaves registers for the short kernel after it to start in.
constexpr int registers_for(int rows, int run, Order order) {
  return (order == Order::columns ? run == 16 && rows <= 64 : rows <= 32) ? 96 : 128;
}

template <class T, int kRows, int kRun, int kGroupRuns, Order kOrder>
__global__ void __maxnreg__(registers_for(kRows, kRun, kOrder))
    quantized_kernel(const __grid_constant__ BatchedWork work) {
#if YOKE_WGMMA
  constexpr bool kLaneOrder = kOrder != Order::columns;
  auto& shared = dynamic_shared<Shared<kRows, kRun>>();
  if (threadIdx.x == 0) {
    prefetch_tensor_map(work.input_map);
    shared.ring.initialize(kWarps);
    fence_async_proxy();
  }
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const uint2 offsets = own_code_offsets<kLaneOrder>(work);
  const int begin = work.first_k_tile(blockIdx.y), end = work.first_k_tile(blockIdx.y + 1);
  GroupLookahead<kRun, kGroupRuns> lookahead(work, begin, end);
  __syncthreads();
  Producer<kRows, kRun> producer{work, shared, begin, end};
  const bool produces = warp == blockDim.x / 32 - 1;
  if (produces) producer.start();
  wait_for_previous_kernel();
  release_next_kernel();
  if (warp == kWarps) {
    while (producer.has_more()) producer.refill();
    return;
  }

  unsigned turn = 0;
#pragma unroll 1
  for (int pass = work.first_pair(); pass < work.end_pair(); pass += work.pass_pairs) {
    const int pairs = work.pairs_from(pass);
    PassSums<T, kRows, kOrder == Order::lanes_in_parts> total(work, pass, begin);
#pragma unroll 1
    for (int k_tile = begin; k_tile < end; ++k_tile, ++turn) {
      const auto groups = lookahead.take(pass, k_tile);
      // By the middle of a K tile, the others have most likely left the one before.
      const auto refill = [&] {
        if (produces && turn > 0) producer.refill();
      };
      auto& stage = shared.stages[turn % shared.kStages];
      total.begin_tile(k_tile);
      shared.ring.wait(turn);
      if (warp / 4 * kTilePairs < pairs) {
        multiply_k_tile(TileCodes<T, kRun, kGroupRuns, kLaneOrder>{stage.codes, offsets, groups},
                        SharedTile<kRows>{stage.inputs}, total.sums, refill);
      } else {
        refill();
      }
      shared.ring.release(turn);
    }
    total.finish();
    // A strip that does not exist was multiplied too, out of whatever its memory held.
    if (8 * warp < pairs) store_strip<T>(work.output, pass + 8 * warp, total.sums);
  }
#endif
}

template <class T, int kRows>
BatchedKernel kernel_of(const Projection& projection) {
  return with_order(projection, [&]<Order kAsked>(std::integral_constant<Order, kAsked>) {
    // No plan has parts at this height, as two sets of sums would not fit.
    constexpr Order kOrder = kRows > 64 && kAsked == Order::lanes_in_parts ? Order::lanes : kAsked;
    constexpr bool kHasProducerWarp = kOrder != Order::columns && kRows <= 32;
    return with_code_runs(projection.weights, [&]<int kRun, int kGroupRuns>(CodeRuns<kRun, kGroupRuns>) {
      return BatchedKernel{.function = quantized_kernel<T, kRows, kRun, kGroupRuns, kOrder>,
                           .threads = (kWarps + (kHasProducerWarp ? 1 : 0)) * 32,
                           .shared_bytes = sizeof(Shared<kRows, kRun>),
                           .k_tile_panels = 1,
                           .copy_pairs = projection.plan.tile_width / 2,
                           .copy_input_panels = kRuns * kRun / kPanel};
    });
  });
}

}  // namespace

void project_quantized_batched(const Launch& launch, const Projection& projection) {
  const int rows = projection.plan.tile_rows;
  with_element(launch.dtype, [&]<class T>(T) {
    const auto of = rows == 16   ? kernel_of<T, 16>
                    : rows == 32 ? kernel_of<T, 32>
                    : rows == 64 ? kernel_of<T, 64>
                                 : kernel_of<T, 128>;
    start_batched(launch, of(projection), projection);
  });
}

}  // namespace yoke::cuda
