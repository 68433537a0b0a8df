// The projection of a few dozen rows by int4 or FP8 weights on Hopper, where K may not be split and a multiprocessor
// has one tile of weights at most. One warpgroup could not expand that in time, so up to sixteen more warps expand it
// into shared memory, and the warpgroup only runs the chain of WGMMAs. The last warp streams the inputs.
#include "kernels/cuda/projection/batched.cuh"
#include "kernels/cuda/projection/quantized.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kConsumerWarps = 4, kWarpsOfAStrip = 4, kWidth = 2 * kTilePairs;
constexpr int kPanels = kTileK / 64;

// A warp's share of a K tile is a long chain of instructions, so two teams take turns where there are warps enough.
constexpr int teams_for(int pairs) { return 2 * pairs <= kTilePairs ? 2 : 1; }
constexpr int team_warps(int pairs) { return pairs / 8 * kWarpsOfAStrip; }

template <int kRows>
struct alignas(1024) Shared {
  static constexpr int kSlots = kRows > 32 ? 3 : 4;
  uint4 weights[kSlots][kWidth * kTileK / 8];
  uint4 inputs[kSlots][kRows * kTileK / 8];
  Ring<kSlots> ring;
};

#if YOKE_WGMMA

// A lane's part of one row in a K tile: a vector of each 128 bytes of codes, so that eight lanes read a whole line.
template <class T, WeightFormat kFormat>
struct LaneCodes {
  static constexpr int kLines = bits_of(kFormat) / 4, kColumns = 32 / kLines, kResults = kColumns / 8;
  uint4 codes[kLines];
  unsigned groups[kLines];

  // Past the last column, the inputs are zero.
  __device__ void load(const Weights& weights, unsigned row, int k_tile) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const unsigned column =
          min(k_tile * kTileK + (8 * line + threadIdx.x % 8) * kColumns, weights.columns - kColumns);
      const unsigned vector = row * (weights.columns / unsigned{kColumns}) + column / kColumns;
      codes[line] = load_streaming(static_cast<const uint4*>(weights.values) + vector);
      groups[line] = __ldg(weights.groups + (row * weights.group_count() + (column >> weights.group_shift)));
    }
  }

  // Lanes whose results lie in different panels store them in different orders, so that a store meets every bank.
  __device__ void expand(SharedTile<kWidth> tile, int row) const {
    const int run = threadIdx.x % 8, order = run * kResults / 8;
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      uint4 words = codes[line];
      if (kResults == 4 && order % 2 == 1) words = {words.y, words.x, words.w, words.z};
      if (order >= kResults / 2) words = {words.z, words.w, words.x, words.y};
#pragma unroll
      for (int i = 0; i < kResults; ++i) {
        *tile.at(row, (8 * line + run) * kResults + (i ^ order)) =
            kFormat == WeightFormat::int4 ? expand_codes<T>(word_of(words, i), groups[line])
                                          : expand_e4m3<T>(word_of(words, 2 * i), word_of(words, 2 * i + 1),
                                                           e4m3_factor<T>(__uint_as_float(groups[line])));
      }
    }
  }
};

// A warp expands four rows of each of its team's K tiles. Where the last block has fewer, it takes the last one again.
template <class Codes, int kRows>
__device__ void expand_tiles(const BatchedWork& work, Shared<kRows>& shared, int warp) {
  constexpr int kBatch = 4 / Codes::kLines;  // K tiles. One batch loads while the other is expanded.
  constexpr int kSlots = Shared<kRows>::kSlots;
  const int teams = teams_for(work.pass_pairs), warps = team_warps(work.pass_pairs);
  const int row = warp % warps * 4 + threadIdx.x % 32 / 8;
  const int weight_row =
      row / 8 % 2 * work.output.pairs + min(work.first_pair() + row / 16 * 8 + row % 8, work.end_pair() - 1);
  const auto load = [&](Codes(&batch)[kBatch], int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * teams < work.k_tiles) batch[i].load(work.weights, weight_row, first + i * teams);
    }
  };
  const auto expand = [&](const Codes(&batch)[kBatch], int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned turn = first + i * teams;
      if (turn >= work.k_tiles) break;
      if (turn - kSlots < 2) wait_for_previous_kernel();  // So that the bounded wait below does not span it.
      Barrier& filled = shared.ring.claim(turn);
      batch[i].expand({shared.weights[turn % kSlots]}, row);
      __syncwarp();
      if (threadIdx.x % 32 == 0) filled.arrive();
    }
  };
  const int step = kBatch * teams;
  Codes even[kBatch], odd[kBatch];
  load(even, warp / warps);
#pragma unroll 1
  for (int first = warp / warps; first < work.k_tiles; first += 2 * step) {
    load(odd, first + step);
    expand(even, first);
    load(even, first + 2 * step);
    expand(odd, first + step);
  }
}

template <class T, int kRows>
__device__ void multiply_tiles(const BatchedWork& work, Shared<kRows>& shared, int warp) {
  float4 sums[kRows / 8] = {};
  pin(sums);
#pragma unroll 1
  for (unsigned turn = 0; turn < work.k_tiles; ++turn) {
    const std::uint64_t weights = SharedTile<kWidth>{shared.weights[turn % shared.kSlots]}.operand(0, 0);
    const std::uint64_t inputs = SharedTile<kRows>{shared.inputs[turn % shared.kSlots]}.operand(0, 0);
    const auto multiply = [&](int begin, int end) {
      wgmma_fence();
#pragma unroll
      for (int column = begin; column < end; column += 16)
        wgmma<T>(sums, weights + SharedTile<kWidth>::offset(0, column), inputs + SharedTile<kRows>::offset(0, column));
      wgmma_commit();
    };
    shared.ring.wait(turn);
    fence_async_proxy();  // On this side of the barrier, where it has no loads to wait for.
    multiply(0, kPanel);
    wgmma_wait<1>();
    if (turn > 0) shared.ring.release(turn - 1);
    multiply(kPanel, kTileK);
  }
  wgmma_wait<0>();
  pin(sums);
  // A strip that does not exist was multiplied too, out of whatever its memory held.
  if (8 * warp < work.pairs_from(work.first_pair())) store_strip<T>(work.output, work.first_pair() + 8 * warp, sums);
}

#endif

template <class T, WeightFormat kFormat, int kRows>
__global__ void __maxnreg__(80) narrow_kernel(const __grid_constant__ BatchedWork work) {
#if YOKE_WGMMA
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kRows>*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int expanders = teams_for(work.pass_pairs) * team_warps(work.pass_pairs);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(work.input_map);
    shared.ring.initialize(kConsumerWarps, team_warps(work.pass_pairs) + 1);
    fence_async_proxy();
  }
  __syncthreads();
  if (warp >= kConsumerWarps && warp < kConsumerWarps + expanders)
    return expand_tiles<LaneCodes<T, kFormat>>(work, shared, warp - kConsumerWarps);
  wait_for_previous_kernel();
  release_next_kernel();
  if (warp < kConsumerWarps) return multiply_tiles<T>(work, shared, warp);
  if (!is_elected()) return;
#pragma unroll 1
  for (unsigned turn = 0; turn < work.k_tiles; ++turn) {
    Barrier& landed = shared.ring.claim(turn);
    landed.arrive_expecting(work.input_bytes(kPanels));
    work.fetch_inputs<kRows, kPanels>(shared.inputs[turn % shared.kSlots], turn, landed);
  }
#endif
}

template <class T, int kRows>
BatchedKernel kernel_of(const Projection& projection) {
  const int pairs = projection.plan.tile_width / 2;
  const bool fp8 = projection.weights.format == WeightFormat::fp8;
  return {.function = fp8 ? narrow_kernel<T, WeightFormat::fp8, kRows> : narrow_kernel<T, WeightFormat::int4, kRows>,
          .threads = 32 * (kConsumerWarps + teams_for(pairs) * team_warps(pairs) + 1),
          .shared_bytes = sizeof(Shared<kRows>),
          .k_tile_panels = fp8 ? 2 : 1,
          .copy_pairs = 8,
          .copy_input_panels = kPanels};
}

}  // namespace

void project_narrow(const Launch& launch, const Projection& projection) {
  const int rows = projection.plan.tile_rows;
  with_element(launch.dtype, [&]<class T>(T) {
    const auto of = rows == 16 ? kernel_of<T, 16> : rows == 32 ? kernel_of<T, 32> : kernel_of<T, 64>;
    start_batched(launch, of(projection), projection);
  });
}

}  // namespace yoke::cuda
