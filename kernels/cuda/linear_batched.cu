// The projection of a few dozen rows on Hopper. One block fills a multiprocessor, and takes a range of weight rows
// through a stretch of the columns. A step is a tile of 64 weight rows in a window of 256 columns. Two warps stream the
// weights into shared memory, from before the previous kernel ends; one streams the inputs; two warpgroups multiply.
#include <algorithm>

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/int4.cuh"
#include "kernels/cuda/tensor_copy.cuh"

#if !YOKE_WARPGROUPS
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kMultiplyingWarps = 8;
constexpr int kWeightWarps = 2;  // They take the steps in turn: one alone cannot issue int4 steps fast enough.
constexpr int kThreads = (kMultiplyingWarps + kWeightWarps + 1) * 32;
constexpr int kTilePairs = 32, kMaxTiles = 4;
constexpr int kWindow = 256;

// A warp multiplies a strip: eight rows, and the eight that they pair with.
struct Pairing {
  int mask;
  int distance;

  __device__ int first_row(int pair) const { return 2 * pair - (pair & mask); }
};

struct Division {
  int block_pairs;
  int pass_pairs;  // A pass over the columns holds the sums of up to kMaxTiles tiles.
  int splits;
};

// Grid: (tiles of input rows, splits of the columns, ranges of pairs).
struct Work {
  CUtensorMap weight_map, input_map;
  Weights weights;
  Pairing pairing;
  Division division;
  int rows;
  Epilogue::Kind kind;  // Not rotated.
  Rows output;          // Split s stores input row r as row s * rows + r.

  __device__ int first_pair() const { return blockIdx.z * division.block_pairs; }
  __device__ int end_pair() const { return min(first_pair() + division.block_pairs, weights.rows / 2); }
  __device__ int pairs_from(int pair) const { return min(division.pass_pairs, end_pair() - pair); }
  __device__ int first_window(int split) const { return ceil_div(weights.columns, kWindow) * split / division.splits; }
};

template <class T>
struct alignas(1024) DenseTile {
  static constexpr int kSlots = 4, kPanels = kWindow / 64, kWriters = 1;
  static constexpr int kRegisters = 96;  // Leaves room for a block of the norm.
  uint4 strips[4][2][kPanels][8 * 8];

#if YOKE_WARPGROUPS
  __device__ void fetch_groups(const Work&, int, int, int, Barrier&) {}

  template <int kCount>
  __device__ void multiply(const Weights&, SharedTile<8 * kCount> inputs, float4 (&sums)[kCount]) const {
    begin_products();
#pragma unroll
    for (int column = 0; column < kWindow; column += 16) {
      const auto rows = describe_operand(strips, column / 64 * 64 + column % 64 / 8, sizeof(strips[0][0]));
      multiply_by_transposed<T>(sums, rows, inputs.operand(0, column));
    }
    close_product_batch();
  }
#endif
};

template <class T>
struct alignas(1024) Int4Tile {
  static constexpr int kSlots = 12, kPanels = 1, kWriters = 1 + 32, kRuns = kWindow / 32, kRegisters = 168;
  uint4 strips[4][2][kPanels][8 * kRuns];
  unsigned groups[kRuns][2 * kTilePairs];  // Those of this window, for each row of the strips.

  __device__ static int run_shift(const Weights& weights) { return min(weights.group_shift, 8) - 5; }

#if YOKE_WARPGROUPS
  // A lane takes a pair.
  __device__ void fetch_groups(const Work& work, int first_pair, int pairs, int window, Barrier& landed) {
    const Weights& weights = work.weights;
    const int lane = threadIdx.x % 32, count = weights.group_count(), first = window * kWindow >> weights.group_shift;
    const std::uint32_t* low = weights.groups + work.pairing.first_row(first_pair + min(lane, pairs - 1)) * count;
    for (int i = 0; i < kRuns >> run_shift(weights); ++i) {
      const std::uint32_t* source = low + min(first + i, count - 1);
      copy_cached_async(&groups[i][lane / 8 * 16 + lane % 8], source);
      copy_cached_async(&groups[i][lane / 8 * 16 + lane % 8 + 8], source + work.pairing.distance * count);
    }
    landed.arrive_after_copies();
  }

  // The four lanes of a row read the same words, and each takes from them the pair that the tensor cores want of it.
  template <int kCount>
  __device__ void multiply(const Weights& weights, SharedTile<8 * kCount> inputs, float4 (&sums)[kCount]) const {
    const int strip = threadIdx.x / 32 % 4, g = threadIdx.x % 32 / 4, shift = threadIdx.x % 4 * 4;
    constexpr int kBatch = 4;  // Runs that are expanded while the tensor cores work on those before.
#pragma unroll
    for (int first = 0; first < kRuns; first += kBatch) {
      uint4 operands[kBatch][2];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int run = first + i;
        const uint4 low = strips[strip][0][0][g * 8 + (run ^ g)], high = strips[strip][1][0][g * 8 + (run ^ g)];
        const unsigned* group = &groups[run >> run_shift(weights)][strip * 16 + g];
        const auto expand = [&](unsigned codes, int half) {
          return expand_codes<T>(codes >> shift, group[8 * half]).x;
        };
        operands[i][0] = uint4{expand(low.x, 0), expand(high.x, 1), expand(low.y, 0), expand(high.y, 1)};
        operands[i][1] = uint4{expand(low.z, 0), expand(high.z, 1), expand(low.w, 0), expand(high.w, 1)};
      }
      begin_products();
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i)
        multiply_by_transposed<T>(sums, operands[i / 2][i % 2], inputs.operand(0, 32 * first + 16 * i));
      close_product_batch();
    }
  }
#endif
};

template <class Tile, int kRows>
struct Shared {
  // An int4 step is short, so its inputs must be further ahead.
  static constexpr int kWindows = Tile::kPanels == 1 ? 3 : 2;
  Tile tiles[Tile::kSlots];
  uint4 inputs[kWindows][kRows * kWindow / 8];
  Ring<Tile::kSlots> tile_ring;
  Ring<kWindows> input_ring;
};

#if YOKE_WARPGROUPS

// Calls body(the pass's first pair, window).
template <class Body>
__device__ void for_each_window(const Work& work, Body body) {
  const int begin = work.first_window(blockIdx.y), end = work.first_window(blockIdx.y + 1);
  for (int pair = work.first_pair(); pair < work.end_pair(); pair += work.division.pass_pairs) {
    for (int window = begin; window < end; ++window) body(pair, window);
  }
}

template <class Tile, int kRows>
__device__ void stream_weights(const Work& work, Shared<Tile, kRows>& shared, unsigned warp) {
  static_assert(Tile::kSlots % kWeightWarps == 0, "a slot has one writer");
  unsigned step = 0;
  for_each_window(work, [&](int pass, int window) {
    for (int first = 0; first < work.pairs_from(pass); first += kTilePairs, ++step) {
      if (step % kWeightWarps != warp) continue;
      if (step == Tile::kSlots + warp) wait_for_previous_kernel();  // So that the bounded wait below does not span it.
      Barrier& landed = shared.tile_ring.claim(step);
      Tile& tile = shared.tiles[step % Tile::kSlots];
      const int pairs = min(kTilePairs, work.pairs_from(pass) - first);
      if (threadIdx.x % 32 == 0) {
        landed.arrive_expecting(pairs / 8 * sizeof(tile.strips[0]));
        for (int strip = 0; strip < pairs / 8; ++strip) {
          copy_box<true>(tile.strips[strip], work.weight_map, work.pairing.first_row(pass + first + 8 * strip),
                         window * Tile::kPanels, landed);
        }
      }
      __syncwarp();
      tile.fetch_groups(work, pass + first, pairs, window, landed);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class Tile, int kRows>
__device__ void stream_inputs(const Work& work, Shared<Tile, kRows>& shared) {
  unsigned turn = 0;
  for_each_window(work, [&](int, int window) {
    Barrier& landed = shared.input_ring.claim(turn);
    landed.arrive_expecting(sizeof(shared.inputs[0]));
    copy_box<false>(shared.inputs[turn++ % shared.kWindows], work.input_map, blockIdx.x * kRows,
                    window * (kWindow / 64), landed);
  });
}

template <class T, int kCount>
__device__ void store_strip(const Work& work, int first_pair, const float4 (&sums)[kCount]) {
  const int column = work.pairing.first_row(first_pair + threadIdx.x % 32 / 4);
  const int first_row = blockIdx.x * 8 * kCount + threadIdx.x % 4 * 2;
  const auto* biases = blockIdx.y == 0 ? static_cast<const T*>(work.weights.bias) : nullptr;
  const float2 bias = biases != nullptr ? float2{biases[column], biases[column + work.pairing.distance]} : float2{};
  // `write` takes a row's first element and its pair of sums, and whether the row exists.
  const auto for_each_row = [&]<class Element>(Element, auto write) {
    Element* first =
        static_cast<Element*>(work.output.data) + (blockIdx.y * work.rows + first_row) * work.output.stride + column;
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const float4 sum = sums[i / 2];
      write(first + row * work.output.stride, bias + (i % 2 == 0 ? float2{sum.x, sum.z} : float2{sum.y, sum.w}),
            first_row + row < work.rows);
    }
  };
  const auto write_both = []<class Element>(Element* to, float2 pair, bool exists) {
    if (exists) to[0] = Element(pair.x), to[8] = Element(pair.y);
  };
  if (work.kind == Epilogue::Kind::gated) {
    for_each_row(T{}, [](T* to, float2 pair, bool exists) {
      // Computed outside the branch, so that the rows' long chains overlap.
      float value = apply_gate(pair.x, pair.y);
      asm volatile("" : "+f"(value));
      if (exists) *to = T(value);
    });
  } else if (work.kind == Epilogue::Kind::float32) {
    for_each_row(float{}, write_both);
  } else {
    for_each_row(T{}, write_both);
  }
}

// The two warpgroups take the tiles in turn.
template <class T, class Tile, int kRows>
__device__ void multiply_tiles(const Work& work, Shared<Tile, kRows>& shared, int warp) {
  const int begin = work.first_window(blockIdx.y), end = work.first_window(blockIdx.y + 1);
  unsigned step = 0, turn = 0;
  for (int pass = work.first_pair(); pass < work.end_pair(); pass += work.division.pass_pairs) {
    const int pairs = work.pairs_from(pass);
    float4 sums[kMaxTiles / 2][kRows / 8] = {};
    for (int window = begin; window < end; ++window, ++turn) {
      shared.input_ring.wait(turn);
#pragma unroll
      for (int tile = 0; tile < kMaxTiles; ++tile) {
        if (tile * kTilePairs >= pairs) break;
        shared.tile_ring.wait(step);
        if (tile % 2 == warp / 4) {
          pin(sums[tile / 2]);
          shared.tiles[step % Tile::kSlots].multiply(
              work.weights, SharedTile<kRows>{shared.inputs[turn % shared.kWindows]}, sums[tile / 2]);
          finish_product_batches<0>();
          pin(sums[tile / 2]);
        }
        shared.tile_ring.release(step++);
      }
      shared.input_ring.release(turn);
    }
#pragma unroll
    for (int i = 0; i < kMaxTiles / 2; ++i) {
      // A strip that does not exist was multiplied too, out of whatever its memory held.
      if (const int first = 2 * i * kTilePairs + 8 * warp; first < pairs) store_strip<T>(work, pass + first, sums[i]);
    }
  }
}

#endif

template <class T, class Tile, int kRows>
__global__ void __maxnreg__(Tile::kRegisters) batched_kernel(const __grid_constant__ Work work) {
#if YOKE_WARPGROUPS
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Tile, kRows>*>(memory);
  if (threadIdx.x == 0) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&work.input_map));
    shared.tile_ring.initialize(Tile::kWriters, kMultiplyingWarps);
    shared.input_ring.initialize(1, kMultiplyingWarps);
    publish_to_warpgroups();
  }
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp > kMultiplyingWarps) return stream_weights(work, shared, warp - kMultiplyingWarps - 1);
  wait_for_previous_kernel();
  release_next_kernel();
  if (warp < kMultiplyingWarps) {
    multiply_tiles<T>(work, shared, warp);
  } else if (threadIdx.x % 32 == 0) {
    stream_inputs(work, shared);
  }
#endif
}

// The division with the least work on each multiprocessor, counted in the bytes that it moves.
Division divide(const Launch& launch, const Weights& weights, int rows, int row_tiles) {
  const int windows = ceil_div(weights.columns, kWindow), tile_rows = std::min(rows, 64);
  const int blocks = std::max(launch.multiprocessors / row_tiles, 1);
  const auto splits_that_fit = static_cast<int>(kPartialSumBytes / sizeof(float) / rows / weights.rows);
  // A kernel more is worth this many bytes, and a partial sum counts several times, as nothing overlaps with it.
  constexpr int kFinishBytes = 64 << 10, kPartialSumWeight = 6;
  Division best{};
  std::int64_t least = INT64_MAX;
  for (int splits = 1; splits <= std::max(std::min({splits_that_fit, windows, blocks}), 1); ++splits) {
    const int pairs = round_up(ceil_div(weights.rows / 2, blocks / splits), 8);
    const int passes = ceil_div(pairs, kMaxTiles * kTilePairs);
    const std::int64_t streamed =
        std::int64_t{2} * kWindow * ceil_div(windows, splits) * (2 * pairs + passes * tile_rows);
    const std::int64_t cost =
        streamed + (splits > 1 ? kFinishBytes + kPartialSumWeight * 2 * pairs * tile_rows * sizeof(float) : 0);
    if (cost < least) least = cost, best = {pairs, round_up(ceil_div(pairs, passes), 8), splits};
  }
  return best;
}

template <class T, class Tile, int kRows>
Splits start_batched(const Launch& launch, const Weights& weights, Rows input, const Epilogue& epilogue,
                     float* scratch) {
  const int row_tiles = ceil_div(input.count, kRows);
  const Division division = divide(launch, weights, input.count, row_tiles);
  const bool finishes = division.splits == 1 && epilogue.kind != Epilogue::Kind::rotated;
  const Epilogue stored = finishes ? epilogue : Epilogue{Epilogue::Kind::float32, {scratch, 0, weights.rows}};
  const Pairing pairing = stored.kind == Epilogue::Kind::gated ? Pairing{-1, weights.rows / 2} : Pairing{7, 8};
  const std::size_t row_bytes = weights.is_int4() ? weights.columns / 2 : weights.columns * 2;
  const dim3 grid(row_tiles, division.splits, ceil_div(weights.rows / 2, division.block_pairs));
  // The last panel of an int4 row may run on into the next row, or the slack, and meets inputs of zero.
  const Work work{describe_tensor(weights.values, {{{weights.rows - pairing.distance, row_bytes, 8},
                                                    {ceil_div(static_cast<int>(row_bytes), 128), 128, Tile::kPanels},
                                                    {2, pairing.distance * row_bytes, 2}}}),
                  describe_tensor(input.data, {{{input.count, std::size_t{2} * input.stride, kRows},
                                                {weights.columns / 64, 128, kWindow / 64},
                                                {1, 128, 1}}}),
                  weights,
                  pairing,
                  division,
                  input.count,
                  stored.kind,
                  stored.output};
  start(launch, batched_kernel<T, Tile, kRows>, grid, kThreads, sizeof(Shared<Tile, kRows>), work);
  return {scratch, finishes ? 0 : division.splits, input.count, weights.rows};
}

}  // namespace

Splits project_batched(const Launch& launch, const Weights& weights, Rows input, const Epilogue& epilogue,
                       float* scratch) {
  return with_element(launch.dtype, [&]<class T>(T) {
    const bool few = input.count <= 32;
    const auto start_chosen = weights.is_int4()
                                  ? (few ? start_batched<T, Int4Tile<T>, 32> : start_batched<T, Int4Tile<T>, 64>)
                                  : (few ? start_batched<T, DenseTile<T>, 32> : start_batched<T, DenseTile<T>, 64>);
    return start_chosen(launch, weights, input, epilogue, scratch);
  });
}

}  // namespace yoke::cuda
