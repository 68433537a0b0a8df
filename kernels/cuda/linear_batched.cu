// The projection of a few dozen rows on Hopper. One block fills a multiprocessor, and takes up to four tiles of 64
// weight rows through a stretch of the columns. A step is one tile of one window of 256 columns: memory gives its
// full rate only to long runs of a row. One warpgroup streams weights into shared memory, and two multiply.
#include <algorithm>
#include <cstdio>
#include <vector>

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/int4.cuh"
#include "kernels/cuda/warpgroup.cuh"

namespace yoke::cuda {
namespace {

//DEBUG{
struct Stamp { unsigned at[5]; };
struct Debug { int no_x; Stamp* stamps; };
__device__ void stamp(Stamp* s, int which) {
  if (s == nullptr || threadIdx.x != 0) return;
  unsigned t; asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(t)::"memory");
  s[blockIdx.z * gridDim.y + blockIdx.y].at[which] = t;
}
Stamp* g_stamps; int g_launches; dim3 g_blocks[5];
Stamp* next_stamps(const Launch& launch, dim3 blocks) {
  static const int on = knob("K_STAMP", 0);
  cudaStreamCaptureStatus status; cudaStreamIsCapturing(launch.stream, &status);
  if (!on || status == cudaStreamCaptureStatusNone) return nullptr;
  if (!g_stamps) cudaMalloc(&g_stamps, sizeof(Stamp) * 256 * 5);
  const int i = g_launches++ - 12;
  if (i < 0 || i >= 5) return nullptr;
  g_blocks[i] = blocks;
  return g_stamps + i * 256;
}
//DEBUG}
constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kTileRows = 64, kTilePairs = kTileRows / 2, kMaxTiles = 4;
constexpr int kWindow = 256, kWindowVectors = kWindow / 8;
constexpr int kTileVectors = kTileRows * kWindowVectors;

// A block's steps, in order: for each pass over up to kMaxTiles tiles, for each window, each tile.
struct Steps {
  int first_pair;  // Of this pass.
  int end_pair;
  int pass_pairs;
  int first_window;
  int end_window;
  int window = first_window;
  int tile = 0;

  __device__ bool remain() const { return first_pair < end_pair; }
  __device__ int pairs() const { return min(pass_pairs, end_pair - first_pair); }
  __device__ void advance() {
    if (++tile * kTilePairs < pairs()) return;
    tile = 0;
    if (++window < end_window) return;
    window = first_window;
    first_pair += pass_pairs;
  }

  // A warp has 16 rows of a tile, when it feeds them and when it multiplies: rows g and g + 8 are a pair.
  __device__ int warp_pair() const { return first_pair + tile * kTilePairs + threadIdx.x % kGroupThreads / 32 * 8; }
  __device__ bool warp_has_rows() const { return warp_pair() < first_pair + pairs(); }
  __device__ unsigned weight_row(const Epilogue& epilogue, int warp_row) const {
    return rows_of_pair(epilogue, warp_pair() + warp_row % 8).x + warp_row / 8 * epilogue.pair_distance;
  }
};

// A feed copies step s ahead of time with fetch(s), and with deliver(s) makes it a tile at slot(s).
template <class T, int kSlots>
struct DenseFeed {
  static constexpr int kAhead = kSlots - 1, kVectors = kSlots * kTileVectors;
  uint4* shared;

  __device__ SharedTile<kTileRows> slot(unsigned step) const { return {shared + step % kSlots * kTileVectors}; }

  __device__ void fetch(const Weights& weights, const Epilogue& epilogue, const Steps& at, unsigned step) const {
    const unsigned lane = threadIdx.x % 32, first_row = threadIdx.x % kGroupThreads / 32 * 16;
    const unsigned row_vectors = weights.columns / 8, vector = at.window * kWindowVectors + lane;
    const unsigned row_of_lane = at.weight_row(epilogue, lane % 16) * row_vectors;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const unsigned index = __shfl_sync(kAllLanes, row_of_lane, i) + min(vector, row_vectors - 1);
      copy_async(slot(step).at(first_row + i, lane), static_cast<const uint4*>(weights.values) + index);
    }
  }

  __device__ void deliver(unsigned) const {}
};

// Each thread expands the codes that it copied itself. Its eight neighbours hold four rows of two runs, which write to
// different banks.
template <class T>
struct Int4Feed {
  struct Packed {
    uint4 codes[4][kGroupThreads];
    unsigned groups[4][kGroupThreads];
  };
  static constexpr int kAhead = 6, kVectors = 2 * kTileVectors + kAhead * sizeof(Packed) / sizeof(uint4);
  uint4* shared;

  __device__ SharedTile<kTileRows> slot(unsigned step) const { return {shared + step % 2 * kTileVectors}; }
  __device__ Packed& packed(unsigned step) const { return reinterpret_cast<Packed*>(shared + 2 * kTileVectors)[step % kAhead]; }
  __device__ static unsigned thread() { return threadIdx.x % kGroupThreads; }
  __device__ static unsigned row(int i) { return thread() / 32 * 16 + i * 4 + thread() % 8 / 2; }
  __device__ static unsigned run() { return thread() % 32 / 8 * 2 + thread() % 2; }

  __device__ void fetch(const Weights& weights, const Epilogue& epilogue, const Steps& at, unsigned step) const {
    const unsigned column = min(at.window * kWindow + run() * 32, weights.columns - 32U);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned source = at.weight_row(epilogue, row(i) % 16);
      copy_async(&packed(step).codes[i][thread()],
                           static_cast<const uint4*>(weights.values) + (source * (weights.columns / 32U) + column / 32));
      copy_word_async(&packed(step).groups[i][thread()],
                      weights.groups + (source * weights.group_count() + (column >> weights.group_shift)));
    }
  }

  __device__ void deliver(unsigned step) const {
    CodeRun runs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) runs[i] = CodeRun{packed(step).codes[i][thread()], packed(step).groups[i][thread()]};
#pragma unroll
    for (int i = 0; i < 16; ++i) *slot(step).at(row(i / 4), run() * 4 + i % 4) = runs[i / 4].template expand<T>(i % 4);
  }
};

#if YOKE_WARPGROUPS

// The three warpgroups meet here once a step, each from its own loop.
__device__ void meet() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }

template <class Feed>
__device__ void feed_weights(const Weights& weights, const Epilogue& epilogue, Steps steps, Feed feed) {
  Steps ahead = steps;
  const auto fetch = [&](unsigned step) {
    if (ahead.remain() && ahead.warp_has_rows()) feed.fetch(weights, epilogue, ahead, step);
    ahead.advance();
    close_copy_batch();
  };
#pragma unroll 1
  for (int step = 0; step < Feed::kAhead; ++step) fetch(step);
  for (unsigned step = 0; steps.remain(); ++step, steps.advance()) {
    finish_own_copy_batches<Feed::kAhead - 1>();
    feed.deliver(step);
    publish_to_warpgroups();
    meet();
    fetch(step + Feed::kAhead);
  }
}

// sums: one warp's 8 pairs, from `pair`, for the input rows below `rows`. The epilogue is not a rotated one.
template <class T, int kCount>
__device__ void store_sums(const float4 (&sums)[kCount], const void* bias, const Epilogue& epilogue, int pair, int first_row, int rows) {
  const int t = threadIdx.x % 4;
  PairTarget<T> target = PairTarget<T>::find_unrotated(bias, epilogue, first_row + 2 * t, pair + threadIdx.x % 32 / 4);
  char* first = static_cast<char*>(target.destination);
  const auto store_all = [&](Epilogue::Kind kind) {
    const int row_bytes = epilogue.output.stride * (kind == Epilogue::Kind::float32 ? 4 : 2);
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const float4 sum = sums[i / 2];
      target.destination = first + row * row_bytes;
      if (row + 2 * t < rows) target.store({kind}, i % 2 == 0 ? float2{sum.x, sum.z} : float2{sum.y, sum.w});
    }
  };
  using enum Epilogue::Kind;
  epilogue.kind == float32 ? store_all(float32) : epilogue.kind == gated ? store_all(gated) : store_all(plain);
}

// The two warpgroups take the tiles in turn.
template <class T, int kRows, class Feed>
__device__ void multiply_tiles(const Weights& weights, Rows input, const Epilogue& epilogue, Steps steps, Feed feed, Debug debug) {
  const int first_row = blockIdx.x * kRows, rows = min(kRows, input.count - first_row);
  const auto inputs_in = [&](unsigned turn) { return SharedTile<kRows>{feed.shared + Feed::kVectors + turn % 2 * kRows * kWindowVectors}; };
  const auto fetch_inputs = [&](int window, unsigned turn) {
    const int lane = threadIdx.x % 32, vector = window * kWindowVectors + lane;
    if (debug.no_x && turn > 1) return;
#pragma unroll 2
    for (int row = threadIdx.x / 32; row < kRows; row += 8) {
      const bool present = row < rows && vector < weights.columns / 8;
      copy_async(inputs_in(turn).at(row, lane), present ? row_of<uint4>(input, first_row + row) + vector : input.data, present);
    }
    close_copy_batch();
  };
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  unsigned step = 0, turn = 0;
  fetch_inputs(steps.first_window, turn);
  for (; steps.remain(); steps.first_pair += steps.pass_pairs) {
    float4 sums[kMaxTiles / 2][kRows / 8] = {};
    for (int window = steps.first_window; window < steps.end_window; ++window, ++turn) {
      finish_own_copy_batches<0>();
      publish_to_warpgroups();
#pragma unroll
      for (int tile = 0; tile < kMaxTiles; ++tile) {
        if (tile * kTilePairs >= steps.pairs()) break;
        meet();
        if (step == 0) stamp(debug.stamps, 2);
        if (const bool last = window + 1 == steps.end_window; tile == 0 && (!last || steps.first_pair + steps.pass_pairs < steps.end_pair)) {
          fetch_inputs(last ? steps.first_window : window + 1, turn + 1);
        }
        const auto weight_tile = feed.slot(step++);
        if (tile % 2 != group) continue;
        pin(sums[tile / 2]);
        begin_products();
#pragma unroll
        for (int column = 0; column < kWindow; column += 16) {
          multiply_by_transposed<T>(sums[tile / 2], weight_tile.operand(0, column), inputs_in(turn).operand(0, column));
        }
        close_product_batch();
        finish_product_batches<0>();
        pin(sums[tile / 2]);
      }
    }
    stamp(debug.stamps, 3);
#pragma unroll
    for (int i = 0; i < kMaxTiles / 2; ++i) {
      steps.tile = 2 * i + group;
      if (!steps.warp_has_rows()) continue;
      store_sums<T>(sums[i], blockIdx.y == 0 ? weights.bias : nullptr, epilogue, steps.warp_pair(), blockIdx.y * input.count + first_row, rows);
    }
  }
  stamp(debug.stamps, 4);
}

#endif

struct Division {
  int block_pairs;
  int pass_pairs;
  int splits;
};

// Grid: (tiles of kRows input rows, splits of the columns, ranges of pairs).
// Split s stores input row r as row s * input.count + r.
template <class T, int kRows, class Feed>
__global__ void __maxnreg__(120) batched_kernel(Weights weights, Rows input, Epilogue epilogue, Division division, Debug debug) {
#if YOKE_WARPGROUPS
  extern __shared__ __align__(1024) uint4 shared[];
  stamp(debug.stamps, 0);
  const int windows = ceil_div(weights.columns, kWindow), first_pair = blockIdx.z * division.block_pairs;
  const Steps steps{first_pair, min(first_pair + division.block_pairs, weights.rows / 2), division.pass_pairs,
                    static_cast<int>(windows * blockIdx.y / gridDim.y), static_cast<int>(windows * (blockIdx.y + 1) / gridDim.y)};
  if (threadIdx.x >= 2 * kGroupThreads) return feed_weights(weights, epilogue, steps, Feed{shared});
  wait_for_previous_kernel();
  release_next_kernel();
  stamp(debug.stamps, 1);
  multiply_tiles<T, kRows>(weights, input, epilogue, steps, Feed{shared}, debug);
#endif
}

// The division with the least work on each multiprocessor, counted in the bytes that it moves.
Division divide(const Launch& launch, const Weights& weights, int rows, int row_tiles) {
  const int windows = ceil_div(weights.columns, kWindow), tile_rows = std::min(rows, 64);
  const int blocks = std::max(launch.multiprocessors / row_tiles, 1);
  const auto splits_that_fit = static_cast<int>(kPartialSumBytes / sizeof(float) / rows / weights.rows);
  constexpr int kFinishBytes = 64 << 10;  // What a kernel more is worth.
  static const int force = knob("K_SPLITS", 0);
  Division best{};
  std::int64_t least = INT64_MAX;
  for (int splits = 1; splits <= std::max(std::min({splits_that_fit, windows, blocks}), 1); ++splits) {
    const int pairs = round_up(ceil_div(weights.rows / 2, blocks / splits), 8);
    const int passes = ceil_div(pairs, kMaxTiles * kTilePairs);
    const std::int64_t streamed = std::int64_t{2} * kWindow * ceil_div(windows, splits) * (2 * pairs + passes * tile_rows);
    std::int64_t cost = streamed + (splits > 1 ? kFinishBytes + 3 * 2 * pairs * tile_rows * sizeof(float) : 0);
    if (weights.rows < 10000 && splits == force) cost = 0;
    if (cost < least) least = cost, best = {pairs, round_up(ceil_div(pairs, passes), 8), splits};
  }
  return best;
}

template <class T, int kRows, class Feed>
Splits start_batched(const Launch& launch, const Weights& weights, Rows input, const Epilogue& epilogue, float* scratch) {
  const int row_tiles = ceil_div(input.count, kRows);
  const Division division = divide(launch, weights, input.count, row_tiles);
  const dim3 grid(row_tiles, division.splits, ceil_div(weights.rows / 2, division.block_pairs));
  const bool finishes = division.splits == 1 && epilogue.kind != Epilogue::Kind::rotated;
  const Epilogue to_scratch{Epilogue::Kind::float32, {scratch, division.splits * input.count, weights.rows}};
  start(launch, batched_kernel<T, kRows, Feed>, grid, kThreads, (Feed::kVectors + 2 * kRows * kWindowVectors) * sizeof(uint4),
        weights, input, finishes ? epilogue : to_scratch, division, Debug{knob("K_NOX", 0), next_stamps(launch, grid)});
  return {scratch, finishes ? 0 : division.splits, input.count, weights.rows};
}

}  // namespace

void dump_stamps() {
  if (!g_stamps) return;
  unsigned zero = 0;
  for (int i = 0; i < 5; ++i) {
    std::vector<Stamp> s(g_blocks[i].y * g_blocks[i].z);
    cudaMemcpy(s.data(), g_stamps + i * 256, s.size() * sizeof(Stamp), cudaMemcpyDeviceToHost);
    if (i == 0) zero = s[0].at[1];
    fprintf(stderr, "L%d %dx%-3d", i, g_blocks[i].y, g_blocks[i].z);
    for (int f = 0; f < 5; ++f) {
      std::vector<int> v;
      for (auto& e : s) v.push_back(e.at[f] - zero);
      std::sort(v.begin(), v.end());
      fprintf(stderr, " |");
      for (double q : {0., .5, 1.}) fprintf(stderr, " %5.1f", v[int(q * (v.size() - 1))] / 1e3);
    }
    fprintf(stderr, "\n");
  }
}

Splits project_batched(const Launch& launch, const Weights& weights, Rows input, const Epilogue& epilogue, float* scratch) {
  static const int slots = knob("K_SLOTS", 4);
  return with_element(launch.dtype, [&]<class T>(T) {
    const bool few = input.count <= 32;
    const auto start_chosen = weights.is_int4() ? (few ? start_batched<T, 32, Int4Feed<T>> : start_batched<T, 64, Int4Feed<T>>)
                              : slots == 5      ? (few ? start_batched<T, 32, DenseFeed<T, 5>> : start_batched<T, 64, DenseFeed<T, 5>>)
                              : slots == 3      ? (few ? start_batched<T, 32, DenseFeed<T, 3>> : start_batched<T, 64, DenseFeed<T, 3>>)
                                                : (few ? start_batched<T, 32, DenseFeed<T, 4>> : start_batched<T, 64, DenseFeed<T, 4>>);
    return start_chosen(launch, weights, input, epilogue, scratch);
  });
}

}  // namespace yoke::cuda
