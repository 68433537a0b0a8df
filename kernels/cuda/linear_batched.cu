// The projection of a few dozen rows on Hopper. One block fills a multiprocessor, and takes up to four tiles of 64
// weight rows through a stretch of the columns. A step is one tile of one window of 256 columns: memory gives its
// full rate only to long runs of a row. One warpgroup streams weights into shared memory, and two multiply.
#include <algorithm>

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/int4.cuh"
#include "kernels/cuda/warpgroup.cuh"

namespace yoke::cuda {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kTileRows = 64, kTilePairs = kTileRows / 2, kMaxTiles = 4;
constexpr int kWindow = 256, kWindowVectors = kWindow / 8;
constexpr int kTileVectors = kTileRows * kWindowVectors;

// A block's steps, in order: every tile of a window, then the next window.
struct Steps {
  int first_pair;
  int tiles;
  int window;
  int end_window;
  int tile = 0;

  __device__ bool remain() const { return window < end_window; }
  __device__ void advance() {
    if (++tile == tiles) tile = 0, ++window;
  }

  // The weight row in a row of the tile. Rows g and g + 8 of a warp's result are a pair.
  __device__ unsigned weight_row(const Weights& weights, const Epilogue& epilogue, int row) const {
    const int pair = min(first_pair + tile * kTilePairs + row / 16 * 8 + row % 8, weights.rows / 2 - 1);
    return rows_of_pair(epilogue, pair).x + row / 8 % 2 * epilogue.pair_distance;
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
    const unsigned row_of_lane = at.weight_row(weights, epilogue, first_row + lane % 16) * row_vectors;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const unsigned index = __shfl_sync(kAllLanes, row_of_lane, i) + min(vector, row_vectors - 1);
      copy_streaming_async(slot(step).at(first_row + i, lane), static_cast<const uint4*>(weights.values) + index);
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
      const unsigned source = at.weight_row(weights, epilogue, row(i));
      copy_streaming_async(&packed(step).codes[i][thread()],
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
    if (ahead.remain()) feed.fetch(weights, epilogue, ahead, step);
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

// The warpgroups take the tiles in turn. Leaves results: [kRows, kResultStride] pairs, over the feed's memory.
constexpr int kResultStride = kMaxTiles * kTilePairs + 4;

template <class T, int kRows, class Feed>
__device__ void multiply_tiles(const Weights& weights, Rows input, Steps steps, Feed feed, uint4* windows) {
  const auto window_of = [&](int window) { return SharedTile<kRows>{windows + window % 2 * kRows * kWindowVectors}; };
  const auto fetch_inputs = [&](int window) {
    const int lane = threadIdx.x % 32, vector = window * kWindowVectors + lane;
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const int row = i * 8 + threadIdx.x / 32;
      const bool present = row < input.count && vector < weights.columns / 8;
      copy_async(window_of(window).at(row, lane), present ? row_of<uint4>(input, row) + vector : input.data, present);
    }
    close_copy_batch();
  };
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  float4 sums[kMaxTiles / 2][kRows / 8] = {};
  fetch_inputs(steps.window);
  unsigned step = 0;
  for (int window = steps.window; window < steps.end_window; ++window) {
    finish_own_copy_batches<0>();
    publish_to_warpgroups();
#pragma unroll
    for (int tile = 0; tile < kMaxTiles; ++tile) {
      if (tile >= steps.tiles) break;
      meet();
      if (tile == 0 && window + 1 < steps.end_window) fetch_inputs(window + 1);
      const auto weight_tile = feed.slot(step++);
      if (tile % 2 != group) continue;
      pin(sums[tile / 2]);
      begin_products();
#pragma unroll
      for (int column = 0; column < kWindow; column += 16) {
        multiply_by_transposed<T>(sums[tile / 2], weight_tile.operand(0, column), window_of(window).operand(0, column));
      }
      close_product_batch();
      finish_product_batches<0>();
      pin(sums[tile / 2]);
    }
  }
  asm volatile("bar.sync 2, %0;" ::"n"(2 * kGroupThreads) : "memory");
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, warp = threadIdx.x % kGroupThreads / 32;
  auto* results = reinterpret_cast<float2*>(feed.shared) + 2 * t * kResultStride + group * kTilePairs + warp * 8 + g;
#pragma unroll
  for (int i = 0; i < kMaxTiles / 2 * kRows / 8; ++i) {
    const float4 sum = sums[i % 2][i / 2];
    float2* first = results + i / 2 * 8 * kResultStride + i % 2 * 2 * kTilePairs;
    first[0] = {sum.x, sum.z};
    first[kResultStride] = {sum.y, sum.w};
  }
}

#endif

// Grid: (tiles of kRows input rows, splits of the columns, groups of `tiles` weight tiles).
// Split s stores input row r as row s * input.count + r.
template <class T, int kRows, class Feed>
__global__ void __maxnreg__(112) batched_kernel(Weights weights, Rows input, Epilogue epilogue, int tiles, int late) {
#if YOKE_WARPGROUPS
  extern __shared__ __align__(1024) uint4 shared[];
  if (!late) release_next_kernel();
  const int windows = ceil_div(weights.columns, kWindow), first_pair = blockIdx.z * tiles * kTilePairs;
  const int pairs = min(tiles * kTilePairs, weights.rows / 2 - first_pair);
  const Steps steps{first_pair, ceil_div(pairs, kTilePairs), static_cast<int>(windows * blockIdx.y / gridDim.y),
                    static_cast<int>(windows * (blockIdx.y + 1) / gridDim.y)};
  const int first_row = blockIdx.x * kRows, rows = min(kRows, input.count - first_row);
  if (threadIdx.x >= 2 * kGroupThreads) {
    feed_weights(weights, epilogue, steps, Feed{shared});
    wait_for_previous_kernel();
  } else {
    wait_for_previous_kernel();
    if (late) release_next_kernel();
    multiply_tiles<T, kRows>(weights, {row_of<T>(input, first_row), rows, input.stride}, steps, Feed{shared}, shared + Feed::kVectors);
  }
  __syncthreads();

  const int pair = threadIdx.x % kGroupThreads;
  if (pair >= pairs) return;
#pragma unroll 4
  for (int row = threadIdx.x / kGroupThreads; row < rows; row += kThreads / kGroupThreads) {
    PairTarget<T>::find(weights, epilogue, blockIdx.y * input.count + first_row + row, first_pair + pair)
        .store(epilogue, reinterpret_cast<const float2*>(shared)[row * kResultStride + pair]);
  }
#endif
}

struct Division {
  int tiles;
  int splits;
};

// The division with the least work on the busiest multiprocessor, counted in steps.
Division divide(const Launch& launch, const Weights& weights, int rows, int row_tiles) {
  const int windows = ceil_div(weights.columns, kWindow), weight_tiles = ceil_div(weights.rows, kTileRows);
  const auto most_splits = static_cast<int>(kPartialSumBytes / sizeof(float) / rows / weights.rows);
  const double input_cost = std::min(rows, 64) / 128.0;
  Division best{};
  double least = INFINITY;
  for (int tiles = 1; tiles <= kMaxTiles; ++tiles) {
    for (int splits = 1; splits <= std::clamp(most_splits, 1, windows); ++splits) {
      const int waves = ceil_div(row_tiles * splits * ceil_div(weight_tiles, tiles), launch.multiprocessors);
      const double splitting = splits > 1 ? 1 + 2 * input_cost * tiles + splits / 4.0 : 0;
      const double cost = waves * (ceil_div(windows, splits) * (tiles + input_cost) + 2 + splitting);
      if (cost < least) least = cost, best = {tiles, splits};
    }
  }
  return best;
}

template <class T, int kRows, class Feed>
void start_batched(const Launch& launch, const Weights& weights, Rows input, const Epilogue& epilogue, float* partial_sums) {
  const int row_tiles = ceil_div(input.count, kRows);
  const auto [tiles, splits] = divide(launch, weights, input.count, row_tiles);
  const dim3 grid(row_tiles, splits, ceil_div(weights.rows, tiles * kTileRows));
  constexpr std::size_t kShared = (Feed::kVectors + 2 * kRows * kWindowVectors) * sizeof(uint4);
  static const int late = knob("K_BLATE", 0);
  if (splits == 1) return start(launch, batched_kernel<T, kRows, Feed>, grid, kThreads, kShared, weights, input, epilogue, tiles, late);
  Weights unbiased = weights;
  unbiased.bias = nullptr;
  const Epilogue partial{Epilogue::Kind::float32, {partial_sums, splits * input.count, weights.rows}};
  start(launch, batched_kernel<T, kRows, Feed>, grid, kThreads, kShared, unbiased, input, partial, tiles, late);
  finish_splits(launch, weights, partial_sums, splits, input.count, epilogue);
}

}  // namespace

void project_batched(const Launch& launch, const Weights& weights, Rows input, const Epilogue& epilogue, float* partial_sums) {
  static const int slots = knob("K_SLOTS", 4);
  with_element(launch.dtype, [&]<class T>(T) {
    const bool few = input.count <= 32;
    const auto start_chosen = weights.is_int4() ? (few ? start_batched<T, 32, Int4Feed<T>> : start_batched<T, 64, Int4Feed<T>>)
                              : slots == 5      ? (few ? start_batched<T, 32, DenseFeed<T, 5>> : start_batched<T, 64, DenseFeed<T, 5>>)
                              : slots == 3      ? (few ? start_batched<T, 32, DenseFeed<T, 3>> : start_batched<T, 64, DenseFeed<T, 3>>)
                                                : (few ? start_batched<T, 32, DenseFeed<T, 4>> : start_batched<T, 64, DenseFeed<T, 4>>);
    start_chosen(launch, weights, input, epilogue, partial_sums);
  });
}

}  // namespace yoke::cuda
