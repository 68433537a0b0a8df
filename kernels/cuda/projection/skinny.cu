// The skinny projection. A block computes a few pairs of outputs for every input row, with its warps splitting the
// columns. Weights go from memory straight into tensor-core operands, the first of them before the previous kernel
// ends.
#include <algorithm>

#include "kernels/cuda/projection/skinny_chunks.cuh"

namespace yoke::cuda {
namespace {

template <class Chunk>
constexpr int kPairs = 8 / Chunk::kSegments;

// A block's input rows times its pairs.
template <class Chunk>
constexpr int kOutputs = Chunk::kTiles* kPairs<Chunk>* kPairs<Chunk>;

// Adds up the segments of one tile. sums: [input rows, pairs]
template <int kSegments>
__device__ void save_tile(float4 tile, float2* sums) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float2* mine = sums + 2 * t / kSegments * (8 / kSegments) + g / kSegments;
  const float2 even{tile.x, tile.z}, odd{tile.y, tile.w};
  if constexpr (kSegments == 1) {
    mine[0] = even;
    mine[8] = odd;
  } else {
    float2 sum = t % (kSegments / 2) != g % kSegments / 2 ? float2{} : g % 2 == 0 ? even : odd;
#pragma unroll
    for (int distance = 1; distance < 4 * kSegments; distance *= 2) {
      if (distance >= kSegments / 2 && distance < 4) continue;  // Those lanes hold another input row.
      sum = sum + float2{__shfl_xor_sync(kAllLanes, sum.x, distance), __shfl_xor_sync(kAllLanes, sum.y, distance)};
    }
    if (g % kSegments == 0 && t % (kSegments / 2) == 0) *mine = sum;
  }
}

template <class T, class Chunk>
__global__ void __maxnreg__(Chunk::kRegisters)
    skinny_kernel(Weights weights, Rows input, Epilogue epilogue, Norms norms) {
  constexpr bool kTakesNorms = Chunk::kTiles == 1;
  __shared__ NormPart norm_parts[kTakesNorms ? std::min(kMaxDeferredRows * kPairs<Chunk>, kOutputs<Chunk>) : 1];
  extern __shared__ float2 warp_sums[];  // [warps, kOutputs]
  __shared__ PairTarget<T> targets[kOutputs<Chunk>];
  release_next_kernel();
  // The shuffle tells the compiler that what follows from `warp` needs no per-lane registers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), warps = blockDim.x / 32;
  const int first_pair = blockIdx.x * kPairs<Chunk>;
  const int2 rows = rows_of_pair(epilogue, first_pair + threadIdx.x % 32 / 4 / Chunk::kSegments);

  Chunk chunk;
  int column = warp * Chunk::kColumns;
  if (column < weights.columns) chunk.load_weights(weights, rows, column);
  const bool stores = threadIdx.x < input.count * kPairs<Chunk>;
  const int row = threadIdx.x / kPairs<Chunk>, pair = first_pair + threadIdx.x % kPairs<Chunk>;
  if (stores) targets[threadIdx.x] = PairTarget<T>::find(weights.bias, epilogue, row, pair);
  wait_for_previous_kernel();
  // After the norm's loads, the inputs' can be held up until the weights arrive. Before them, they take registers.
  constexpr bool kInputsFirst = Chunk::kRegisters > 64;
  if (kInputsFirst) chunk.load_inputs(weights, input, column < weights.columns ? column : 0);
  if (kTakesNorms && stores) norm_parts[threadIdx.x].fetch(norms, epilogue, row, pair);

  if (!kInputsFirst && column < weights.columns) chunk.load_inputs(weights, input, column);
  float4 sums[Chunk::kTiles] = {};
#pragma unroll 1
  while (column < weights.columns) {
    chunk.multiply(weights, column, sums);
    column += warps * Chunk::kColumns;
    if (column >= weights.columns) break;
    chunk.load_weights(weights, rows, column);
    chunk.load_inputs(weights, input, column);
  }
  chunk.finish(sums);
#pragma unroll
  for (int tile = 0; tile < Chunk::kTiles; ++tile) {
    save_tile<Chunk::kSegments>(sums[tile],
                                warp_sums + warp * kOutputs<Chunk> + tile * kOutputs<Chunk> / Chunk::kTiles);
  }
  __syncthreads();

  if (!stores) return;
  float2 total{};
#pragma unroll 4
  for (int from = 0; from < warps; ++from) total = total + warp_sums[from * kOutputs<Chunk> + threadIdx.x];
  if constexpr (kTakesNorms) {
    norm_parts[threadIdx.x].template store<kPairs<Chunk>>(norms, epilogue, targets[threadIdx.x], row, pair, total);
  } else {
    targets[threadIdx.x].store(epilogue, total + targets[threadIdx.x].bias);
  }
}

// Few warps are resident with five to eight rows, so idle ones and a ragged last wave both show. One wave of narrow
// blocks is best, and otherwise a width that divides the chunks evenly.
template <class Chunk>
int fitted_warps(const Launch& launch, int blocks, int chunks) {
  constexpr int kResidentWarps = 512 / Chunk::kRegisters * 4;
  if (const int warps = kResidentWarps / ceil_div(blocks, launch.multiprocessors); warps >= 4) return warps;
  return std::ranges::min({8, 10, 7}, {}, [&](int warps) { return round_up(chunks, warps); });
}

template <class T, class Chunk>
void start_skinny(const Launch& launch, const Weights& weights, Rows input, const Epilogue& epilogue,
                  const Norms& norms) {
  const int blocks = weights.rows / 2 / kPairs<Chunk>;
  const int chunks = ceil_div(weights.columns, Chunk::kColumns);
  // With few blocks, it takes more warps in each to keep enough loads in flight.
  const int in_half = std::min(16, 1024 / Chunk::kRegisters);  // Warps in half a multiprocessor's registers.
  const int most_warps = blocks <= launch.multiprocessors       ? 16
                         : blocks < 2 * launch.multiprocessors  ? in_half
                         : blocks <= 4 * launch.multiprocessors ? std::max(Chunk::kWarps, 5)
                                                                : Chunk::kWarps;
  const int rounds = ceil_div(chunks, Chunk::kTiles == 2 && blocks > 4 * launch.multiprocessors
                                          ? fitted_warps<Chunk>(launch, blocks, chunks)
                                          : most_warps);
  const int warps = std::max(ceil_div(chunks, rounds), ceil_div(kOutputs<Chunk>, 32));
  start(launch, skinny_kernel<T, Chunk>, blocks, warps * 32, warps * kOutputs<Chunk> * sizeof(float2), weights, input,
        epilogue, norms);
}

template <class T, bool kRowScales>
auto choose_fp8(int rows) {
  return rows <= 4 ? start_skinny<T, Fp8Chunk<T, 2, kRowScales>> : start_skinny<T, Fp8Chunk<T, 1, kRowScales>>;
}

template <class T>
auto choose_skinny(const Weights& weights, int rows) {
  if (weights.format == WeightFormat::fp8)
    return weights.has_row_scales() ? choose_fp8<T, true>(rows) : choose_fp8<T, false>(rows);
  if (weights.format == WeightFormat::int4)
    return rows == 1 ? start_skinny<T, RawInt4Chunk<T, 2>> : start_skinny<T, RawInt4Chunk<T, 1>>;
  if (rows <= 2 && weights.columns > 2048) return start_skinny<T, DenseChunk<T, 1, 4>>;
  if (rows <= 4) return start_skinny<T, DenseChunk<T, 1, 2>>;
  return rows <= 8 ? start_skinny<T, DenseChunk<T, 2, 2>> : start_skinny<T, DenseChunk<T, 4, 2>>;
}

}  // namespace

void project_skinny(const Launch& launch, const Projection& projection, const DeferredNorm& before,
                    const DeferredNorm& after) {
  const Weights& weights = projection.weights;
  const bool is_raw =
      weights.format == WeightFormat::int4 && weights.group_shift >= 7 && projection.plan.tile_rows <= 2;
  if (bits_of(weights.format) == 4 && !is_raw) return project_nibbles(launch, projection, {before, after});
  with_element(launch.dtype, [&]<class T>(T) {
    const auto start_kernel = choose_skinny<T>(projection.weights, projection.plan.tile_rows);
    start_kernel(launch, projection.weights, projection.input, projection.epilogue, Norms{before, after});
  });
}

}  // namespace yoke::cuda
