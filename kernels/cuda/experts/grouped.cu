// One projection of every expert that has tokens. Blocks stay resident and take tiles as they come free: some of one
// expert's tokens by one or two bands of its rows. Producer warps fill a ring of K tiles, gathering the tokens' rows as
// they go, and eight consumer warps expand the weights into registers and multiply.
#include <algorithm>

#include "kernels/cuda/experts/tile.cuh"
#include "kernels/cuda/tma.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The widest kernel is empty here, so some of its shape goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kConsumerWarps = 8, kMaxStages = 12;

template <int kTokenCount, WeightFormat kWeightFormat>
struct Shape {
  static constexpr WeightFormat kFormat = kWeightFormat;
  static constexpr int kTokens = kTokenCount;
  // An expert's last tile is often far from full, and then takes shorter MMAs.
  static constexpr int kFewTokens = kTokens == 128 ? 48 : kTokens / 2;
  static constexpr int kStrips = kTokens == 128 ? 2 : 1;  // Of a warp; also the bands of a tile.
  static constexpr int kStageTiles = kTokens == 16 && kFormat != WeightFormat::dense ? 2 : 1;  // Along K.
  static constexpr bool kWgmma = YOKE_WGMMA && kTokens > 16;
  static constexpr int kProducers = std::max(kTokens, 32);
  static constexpr int kThreads = 32 * kConsumerWarps + kProducers;
  static constexpr int kResidentBlocks = kTokens == 16 ? 3 : kTokens == 64 ? 2 : 1;
  static constexpr int kInputBytes = kTokens * kStageTiles * kExpertTileK * 2;
};

struct Work {
  ExpertMatrix matrix;
  Assignments assignments;
  Activation activation;
  Rows input, output;
  int held;
  int assignments_per_input;
  bool gated;
  int stages, stage_bytes;
};

// No tokens: the block has no more work.
struct Tile {
  int expert, band, first_token, tokens;

  __device__ const int* assignments(const Work& work) const {
    return work.assignments.of_expert + expert * work.assignments.capacity + first_token;
  }
};

// The stages come first, each with its inputs and then its weights.
struct Shared {
  Barrier filled[kMaxStages], released[kMaxStages];
  Tile tiles[kMaxStages];  // Of the stages that begin one.
  int turns[2];            // Dealt to this block, in alternation.
  int counts[kMaxExperts];
  int token_tiles_before[kMaxExperts + 1];
};

// One warp calls it.
template <class S>
__device__ void count_token_tiles(const Work& work, Shared& shared) {
  const int lane = threadIdx.x % 32;
  int before = 0;
  if (lane == 0) shared.token_tiles_before[0] = 0;
#pragma unroll 4
  for (int first = 0; first < work.held; first += 32) {
    const int expert = first + lane;
    shared.counts[expert] = expert < work.held ? __ldcg(work.assignments.counts + expert * kCounterStride) : 0;
    int sum = ceil_div(shared.counts[expert], S::kTokens);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += other;
    }
    shared.token_tiles_before[expert + 1] = before + sum;
    before += __shfl_sync(kAllLanes, sum, 31);
  }
}

// Neighbours in time share weights, so that those come from memory once. Whole warps call it, with an expert that is
// not past the turn's.
template <class S>
__device__ Tile tile_of_turn(const Work& work, const Shared& shared, int turn, int expert) {
  const int* before = shared.token_tiles_before;
  const int weight_tiles = ceil_div(work.matrix.bands, S::kStrips);
  if (turn >= before[work.held] * weight_tiles) return {};
  for (int passed = 32; passed == 32; expert += passed) {
    const int next = min(expert + static_cast<int>(threadIdx.x % 32) + 1, work.held);
    passed = __popc(__ballot_sync(kAllLanes, before[next] * weight_tiles <= turn));
  }
  const unsigned token_tiles = before[expert + 1] - before[expert], own_turn = turn - before[expert] * weight_tiles;
  const int first_token = own_turn % token_tiles * S::kTokens;
  return {.expert = expert,
          .band = static_cast<int>(own_turn / token_tiles * S::kStrips),
          .first_token = first_token,
          .tokens = min(shared.counts[expert] - first_token, S::kTokens)};
}

// Its loop is one warp's chain of instructions, and sets the kernel's pace unless it is short: all that it needs is
// worked out once a tile.
template <class S>
class Producer {
 public:
  __device__ Producer(const Work& work, std::byte* stages, Shared& shared, int warp)
      : work_(work), stages_(stages), shared_(shared), is_first_warp_(S::kProducers == 32 || warp == kConsumerWarps) {}

  __device__ void run() {
    Tile tile = tile_of_turn<S>(work_, shared_, blockIdx.x, 0);
    // The first weights come before the previous kernel ends.
    WeightStream weights = begin(tile);
    for (int stage = 0; stage < work_.stages && weights.left > 0; ++stage) fetch_weights(weights, stage);
    wait_for_previous_kernel();
    release_next_kernel();
    int early_stages = work_.stages;
#pragma unroll 1
    for (int parity = 0; tile.tokens > 0; parity ^= 1, early_stages = 0) {
      fetch(tile, weights, early_stages);
      if (thread() == 0) shared_.turns[parity] = gridDim.x + atomicAdd(work_.assignments.turns + work_.gated, 1);
      sync_threads<1, S::kProducers>();
      tile = tile_of_turn<S>(work_, shared_, shared_.turns[parity], tile.expert);
      claim();
      weights = begin(tile);
    }
    if (thread() == 0) shared_.filled[at_.stage].arrive();
    shared_.filled[at_.stage].arrive();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  struct WeightStream {
    const std::byte* next;
    int left;         // Bytes of a band.
    int second_band;  // How far it is, or 0.
    std::uint64_t policy;
  };

  __device__ static int thread() { return threadIdx.x - 32 * kConsumerWarps; }
  __device__ void claim() const {
    if (at_.lap > 0) shared_.released[at_.stage].wait(at_.lap - 1);
  }

  // Tells the consumers of the tile, in a stage that has been claimed.
  __device__ WeightStream begin(const Tile& tile) const {
    if (thread() == 0) shared_.tiles[at_.stage] = tile;
    __syncwarp();
    const ExpertMatrix& matrix = work_.matrix;
    const int bytes = matrix.k_tiles * matrix.band_tile_bytes();
    return {.next = matrix.tiles + matrix.offset(tile.expert, tile.band * kBandStrips),
            .left = tile.tokens > 0 ? bytes : 0,
            .second_band = tile.band + 1 < matrix.bands ? bytes : 0,
            .policy = shared_.counts[tile.expert] <= S::kTokens ? evict_first() : evict_normal()};
  }

  __device__ void fetch_weights(WeightStream& weights, int stage) const {
    const int bytes = min(S::kStageTiles * work_.matrix.band_tile_bytes(), weights.left);
    const bool has_second = S::kStrips == 2 && weights.second_band > 0;
    std::byte* to = stages_ + stage * work_.stage_bytes + S::kInputBytes;
    Barrier& filled = shared_.filled[stage];
#if YOKE_WGMMA
    if (is_first_warp_ && is_elected()) {
      filled.arrive_expecting(has_second ? 2 * bytes : bytes);
      bulk_load(to, weights.next, bytes, weights.policy, filled);
      if (has_second) bulk_load(to + bytes, weights.next + weights.second_band, bytes, weights.policy, filled);
    }
#else
    static_cast<void>(has_second);
    if (thread() == 0) filled.arrive();
    for (int i = 16 * thread(); i < bytes; i += 16 * S::kProducers) cp_async(to + i, weights.next + i);
#endif
    weights.next += bytes, weights.left -= bytes;
  }

  __device__ void fetch(const Tile& tile, WeightStream& weights, int early_stages) {
    constexpr int kRowsAtOnce = S::kProducers / 8, kRows = S::kTokens / kRowsAtOnce;
    // Rows past the last token keep what they held: their sums are never stored.
    const int first_row = thread() / 8, rows = tile.tokens - first_row;
    const uint4* from[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const unsigned assignment = __ldcg(tile.assignments(work_) + min(first_row + i * kRowsAtOnce, tile.tokens - 1));
      from[i] = row_of<uint4>(work_.input, assignment / work_.assignments_per_input) + thread() % 8;
    }
#pragma unroll 1
    for (int left = work_.matrix.k_tiles; left > 0; left -= S::kStageTiles, at_.advance(work_.stages)) {
      claim();
      if (--early_stages < 0) fetch_weights(weights, at_.stage);
      const SharedTile<S::kTokens> inputs{reinterpret_cast<uint4*>(stages_ + at_.stage * work_.stage_bytes)};
#pragma unroll
      for (int i = 0; i < kRows * S::kStageTiles; ++i) {
        const int row = i / S::kStageTiles * kRowsAtOnce, k = i % S::kStageTiles;
        // Rows that are eight apart are swizzled alike.
        uint4* to = inputs.at(first_row + row % 8, thread() % 8) + (k * S::kTokens + row / 8 * 8) * 8;
        if (row < rows && (k == 0 || k < left)) cp_async(to, from[i / S::kStageTiles] + 8 * k);
      }
      shared_.filled[at_.stage].arrive_after_cp_async();
#pragma unroll
      for (const uint4*& row : from) row += 8 * S::kStageTiles;
    }
  }

  const Work& work_;
  std::byte* stages_;
  Shared& shared_;
  bool is_first_warp_;
  Cursor at_;
};

// sums[s][n]: strip s by tokens 8n and up. The barrier's completion is all that orders WGMMA after the inputs' copies,
// as in CUTLASS: a proxy fence here would wait for the copies of later stages as well.
// No WGMMA may stay in flight on return: across a loop, ptxas 13.0 reuses the registers that one still reads.

template <class T, class S, int kCount>
__device__ __forceinline__ void multiply_k_tile(const Work& work, const std::byte* weights,
                                                SharedTile<S::kTokens> inputs, float4 (&sums)[S::kStrips][kCount]) {
  ExpertTile<T, S::kFormat> tiles[S::kStrips];
#pragma unroll
  for (int s = 0; s < S::kStrips; ++s)
    tiles[s].template load<false>(weights + s * work.matrix.tile_bytes, work.matrix.groups);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4 operands[S::kStrips][2];
#pragma unroll
    for (int s = 0; s < S::kStrips; ++s) tiles[s].expand(half, operands[s]);
    if constexpr (S::kWgmma) {
#if YOKE_WGMMA
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * S::kStrips; ++i) {
        const int s = i % S::kStrips, step = i / S::kStrips;
        wgmma<T>(sums[s], operands[s][step], inputs.operand(0, 32 * half + 16 * step));
      }
      wgmma_commit();
      if (half == 1) wgmma_wait<0>();
#endif
    } else {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const uint4 columns = ldmatrix<false>(inputs.at(8 * n + threadIdx.x % 8, 4 * half + threadIdx.x % 32 / 8));
#pragma unroll
        for (int s = 0; s < S::kStrips; ++s) {
          mma<T>(sums[s][n], operands[s][0], columns.x, columns.y);
          mma<T>(sums[s][n], operands[s][1], columns.z, columns.w);
        }
      }
    }
  }
}

// Of an 8 x 8 matrix in which a lane has row lane / 4, columns 2 * (lane % 4) and the next.
__device__ unsigned transposed(unsigned pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// `rows` has the assignment of token 32i + lane.
template <class T, class S, int kCount>
__device__ __forceinline__ void store_sums(const Work& work, const Tile& tile, int first_strip,
                                           const int (&rows)[ceil_div(kCount, 4)], const float2 (&bias)[S::kStrips],
                                           const float4 (&sums)[S::kStrips][kCount]) {
  constexpr float kUnit = ExpertTile<T, S::kFormat>::kUnit;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto store_each = [&](auto result) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int row = __shfl_sync(kAllLanes, rows[n / 4], n % 4 * 8 + g);
#pragma unroll
      for (int s = 0; s < S::kStrips; ++s) {
        const float4 sum = sums[s][n];
        auto values = result(float2{kUnit * sum.x + bias[s].x, kUnit * sum.y + bias[s].x},
                             float2{kUnit * sum.z + bias[s].y, kUnit * sum.w + bias[s].y});
        if (8 * n + g < tile.tokens) row_of<decltype(values)>(work.output, row)[(first_strip + s) * 4 + t] = values;
      }
    }
    __syncwarp();  // Or the compiler takes the next tile for divergent.
  };
  if (work.gated) {
    store_each([&](float2 gate, float2 up) {
      return transposed(pack<T>(activate(work.activation, gate.x, up.x), activate(work.activation, gate.y, up.y)));
    });
  } else {
    store_each([](float2 low, float2 high) {
      return uint2{transposed(pack<T>(low.x, low.y)), transposed(pack<T>(high.x, high.y))};
    });
  }
}

template <class T, class S, int kTokens>
__device__ __forceinline__ void consume(const Work& work, const Tile& tile, std::byte* stages, Shared& shared,
                                        Cursor& at, int warp) {
  const int strip = tile.band * kBandStrips + warp * S::kStrips;
  // The second band may not exist, and then a whole warpgroup idles.
  const bool has_rows = S::kStrips == 1 || strip < work.matrix.bands * kBandStrips;
  int rows[ceil_div(kTokens, 32)];
#pragma unroll
  for (int i = 0; i < kTokens; i += 32)
    rows[i / 32] = __ldcg(tile.assignments(work) + min(i + static_cast<int>(threadIdx.x % 32), tile.tokens - 1));
  float2 bias[S::kStrips];
  float4 sums[S::kStrips][kTokens / 8] = {};
#pragma unroll
  for (int s = 0; s < S::kStrips; ++s) {
    bias[s] = strip_bias(work.matrix, tile.expert, has_rows ? strip + s : 0);
    pin(sums[s]);
  }
#pragma unroll 1
  for (int left = work.matrix.k_tiles; left > 0; left -= S::kStageTiles, at.advance(work.stages)) {
    std::byte* stage = stages + at.stage * work.stage_bytes;
    const std::byte* weights = stage + S::kInputBytes + warp * S::kStrips * work.matrix.tile_bytes;
    shared.filled[at.stage].wait(at.lap);
#pragma unroll
    for (int i = 0; i < S::kStageTiles; ++i) {
      if (!has_rows || i >= left) break;
      multiply_k_tile<T, S>(work, weights + i * work.matrix.band_tile_bytes(),
                            {reinterpret_cast<uint4*>(stage) + i * S::kTokens * 8}, sums);
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.released[at.stage].arrive();
  }
#pragma unroll
  for (auto& of_strip : sums) pin(of_strip);
  if (has_rows) store_sums<T, S, kTokens / 8>(work, tile, strip, rows, bias, sums);
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, S::kResidentBlocks) grouped_kernel(const __grid_constant__ Work work) {
  // The widest tile needs the registers that only Hopper can move between warps.
  if constexpr (YOKE_WGMMA || S::kStrips == 1) {
    extern __shared__ __align__(1024) uint4 memory[];
    auto* stages = reinterpret_cast<std::byte*>(memory);
    auto& shared = *reinterpret_cast<Shared*>(stages + work.stages * work.stage_bytes);
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (threadIdx.x < work.stages) {
      shared.filled[threadIdx.x].initialize(S::kProducers + 1);
      shared.released[threadIdx.x].initialize(kConsumerWarps);
      fence_async_proxy();
    }
    // The routing is two kernels back for the second projection, which can therefore count while it waits.
    if (work.gated) wait_for_previous_kernel();
    if (warp == 1) count_token_tiles<S>(work, shared);
    __syncthreads();
    if (warp >= kConsumerWarps) {
      if constexpr (S::kStrips == 2) release_registers<56>();
      Producer<S>(work, stages, shared, warp).run();
    } else {
      if constexpr (S::kStrips == 2) take_registers<224>();
      wait_for_previous_kernel();
      release_next_kernel();
      for (Cursor at;;) {
        shared.filled[at.stage].wait(at.lap);
        Tile tile = shared.tiles[at.stage];
        // The shuffles tell the compiler that a warp stays together.
        tile.band = __shfl_sync(kAllLanes, tile.band, 0), tile.tokens = __shfl_sync(kAllLanes, tile.tokens, 0);
        if (tile.tokens == 0) break;
        if (tile.tokens <= S::kFewTokens) {
          consume<T, S, S::kFewTokens>(work, tile, stages, shared, at, warp);
        } else {
          consume<T, S, S::kTokens>(work, tile, stages, shared, at, warp);
        }
      }
    }
  }
}

template <class S>
void start_grouped(const Launch& launch, Work work) {
  constexpr int kReservedBytes = 1024;  // By CUDA, in each block.
  work.stage_bytes = round_up(S::kInputBytes + S::kStrips * S::kStageTiles * work.matrix.band_tile_bytes(), 1024);
  const auto stages_for = [&](int blocks) {
    return std::min<int>((launch.shared_bytes / blocks - kReservedBytes - sizeof(Shared)) / work.stage_bytes,
                         kMaxStages);
  };
  int blocks = S::kResidentBlocks;

  while (blocks > 1 && stages_for(blocks) < 3) --blocks;
  work.stages = stages_for(blocks);
  with_element(launch.dtype, [&]<class T>(T) {
    start(launch, grouped_kernel<T, S>, blocks * launch.multiprocessors, S::kThreads,
          work.stages * work.stage_bytes + sizeof(Shared), work);
  });
}

}  // namespace

void project_grouped(const Launch& launch, const ExpertArgs& args, int tile_tokens, bool gated) {
  const Work work{.matrix = gated ? args.gate_up : args.down,
                  .assignments = args.assignments,
                  .activation = args.activation,
                  .input = gated ? args.input : args.gated,
                  .output = gated ? args.gated : args.outputs,
                  .held = args.router.held,
                  .assignments_per_input = gated ? args.router.per_token : 1,
                  .gated = gated};
  with_format(work.matrix.format, [&]<class Format>(Format) {
    if (tile_tokens == 16) start_grouped<Shape<16, Format::value>>(launch, work);
    if (tile_tokens == 64) start_grouped<Shape<64, Format::value>>(launch, work);
    if (tile_tokens == 128) start_grouped<Shape<128, Format::value>>(launch, work);
  });
}

}  // namespace yoke::cuda
