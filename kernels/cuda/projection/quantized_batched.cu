// The projection of up to a few hundred rows by int4 or block-scaled FP8 weights, on Hopper. Its cost is the
// instructions that expand the codes, so each of four warpgroups keeps one tile, and a stage holds a whole K tile. The
// last warp also fills the stages.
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
template <class T, int kRows, int kRun, int kGroupRuns, class Midway>
__device__ __forceinline__ void multiply_k_tile(const uint4* low_row, const uint4* high_row,
                                                const Groups<kRun, kGroupRuns>& groups, SharedTile<kRows> inputs,
                                                float4 (&sums)[kRows / 8], Midway midway) {
  // Runs that are expanded while the tensor cores work on those before.
  constexpr int kSteps = kRun / 16, kBatch = (kRows * 32 > 64 * kRun ? 2 : 4) / kSteps;
  const int swizzle = threadIdx.x % 32 / 4;
  const std::uint64_t first_input = inputs.operand(0, 0);
  unsigned low_group = 0, high_group = 0;
#pragma unroll
  for (int first = 0; first < kRuns; first += kBatch) {
    uint4 operands[kSteps * kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int run = first + i;
      if (run % kGroupRuns == 0)
        low_group = groups.word(run / kGroupRuns, 0), high_group = groups.word(run / kGroupRuns, 1);
      expand_run<T, kRun>(low_row[run ^ swizzle], high_row[run ^ swizzle], low_group, high_group,
                          operands + kSteps * i);
    }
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
template <class T, int kRows, int kRun, int kGroupRuns>
__global__ void __maxnreg__(kRun == 16 && kRows <= 64 ? 96 : 128)
    quantized_kernel(const __grid_constant__ BatchedWork work) {
#if YOKE_WGMMA
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kRows, kRun>*>(memory);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(work.input_map);
    shared.ring.initialize(kWarps);
    fence_async_proxy();
  }
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), own_pair = threadIdx.x / 4;
  const int begin = work.first_k_tile(blockIdx.y), end = work.first_k_tile(blockIdx.y + 1);
  GroupLookahead<kRun, kGroupRuns> lookahead(work, begin, end);
  __syncthreads();
  Producer<kRows, kRun> producer{work, shared, begin, end};
  if (warp == kWarps - 1) producer.start();
  wait_for_previous_kernel();
  release_next_kernel();

  unsigned turn = 0;
#pragma unroll 1
  for (int pass = work.first_pair(); pass < work.end_pair(); pass += work.pass_pairs) {
    const int pairs = work.pairs_from(pass);
    float4 sums[kRows / 8] = {};
    pin(sums);
#pragma unroll 1
    for (int k_tile = begin; k_tile < end; ++k_tile, ++turn) {
      const auto groups = lookahead.take(pass, k_tile);
      // By the middle of a K tile, the others have most likely left the one before.
      const auto refill = [&] {
        if (warp == kWarps - 1 && turn > 0) producer.refill();
      };
      auto& stage = shared.stages[turn % shared.kStages];
      shared.ring.wait(turn);
      if (warp / 4 * kTilePairs < pairs) {
        multiply_k_tile<T>(stage.codes[own_pair], stage.codes[work.pass_pairs + own_pair], groups,
                           SharedTile<kRows>{stage.inputs}, sums, refill);
      } else {
        refill();
      }
      shared.ring.release(turn);
    }
    pin(sums);
    // A strip that does not exist was multiplied too, out of whatever its memory held.
    if (8 * warp < pairs) store_strip<T>(work.output, pass + 8 * warp, sums);
  }
#endif
}

template <class T, int kRows>
BatchedKernel kernel_of(const Projection& projection) {
  const int pairs = projection.plan.tile_width / 2;
  if (projection.weights.format == WeightFormat::fp8)
    return {quantized_kernel<T, kRows, 16, 4>, kWarps * 32, sizeof(Shared<kRows, 16>), 1, pairs, 2};
  return {projection.weights.group_shift >= 7 ? quantized_kernel<T, kRows, 32, 4> : quantized_kernel<T, kRows, 32, 1>,
          kWarps * 32,
          sizeof(Shared<kRows, 32>),
          1,
          pairs,
          4};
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
