// The skinny projection by four-bit codes. Eight rows of inputs are twice the bytes of the codes that they meet in an
// MMA, so a warp keeps the inputs of a chunk of columns in registers, and takes several strips of 8 pairs past them.
#include <algorithm>

#include "kernels/cuda/projection/quantized.cuh"
#include "kernels/cuda/projection/skinny.cuh"

namespace yoke::cuda {
namespace {

constexpr int kRuns = 2, kColumns = 128 * kRuns;  // In a run, each lane has one vector of a row's codes.
constexpr int kStripOutputs = 8 * kStripPairs;
constexpr int kMaxWarps = 16;  // Of a multiprocessor.

// Past the last column a lane reads the last codes again, and inputs of zero.
__device__ unsigned lane_column(const Weights& weights, int column, int run) {
  return min(column + 128 * run, weights.columns - 128) + threadIdx.x % 4 * 32;
}

// A lane wants 64 bytes of a row, and loads of that pattern are slow. So the inputs pass through shared memory, where
// the next chunk's can also arrive in the background. The whole warp calls these.
struct ChunkInputs {
  static constexpr int kRowVectors = kColumns / 8, kStagedVectors = 8 * kRowVectors;
  uint4 vectors[kRuns][4];

  __device__ static void fetch(const Weights& weights, Rows inputs, int column, uint4* staged) {
    const int vector = threadIdx.x % 32, own = column + 8 * vector;
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      cp_async(staged + row * kRowVectors + swizzled_input(row, vector),
               input_vector(inputs, min(row, inputs.count - 1), min(own, weights.columns - 8)), own < weights.columns);
    }
    cp_async_commit();
  }

  __device__ void take(const uint4* staged) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    cp_async_wait<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i)
      vectors[i / 4][i % 4] = staged[g * kRowVectors + i / 4 * 16 + swizzled_input(g, 4 * t + i % 4)];
    __syncwarp();
  }
};

// For any groups: the codes are expanded to weights.
template <class T, WeightFormat kFormat>
struct ExpandedStrip {
  static constexpr int kInFlight = 2;
  using Inputs = ChunkInputs;
  CodeRun low[kRuns], high[kRuns];

  __device__ static void prepare(Inputs&) {}

  __device__ void load(const Weights& weights, int2 rows, int column) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      low[i] = CodeRun::load(weights, rows.x, lane_column(weights, column, i));
      high[i] = CodeRun::load(weights, rows.y, lane_column(weights, column, i));
    }
  }

  __device__ float4 multiply(const Inputs& inputs) const {
    float4 sums{};
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      mma_vectors<T>(sums, low[i / 4].template expand<T, kFormat>(i % 4),
                     high[i / 4].template expand<T, kFormat>(i % 4), inputs.vectors[i / 4][i % 4]);
    }
    return sums;
  }
};

// For int4 groups of 128 or more. As in RawInt4Chunk, scale and zero point are applied to a run's sums.
template <class T>
struct RawStrip {
  static constexpr int kInFlight = 3;
  struct Inputs : ChunkInputs {
    float4 excess[kRuns];  // What the codes' offsets add to a sum, in x and y, and the sum of the inputs.
  };
  uint4 low[kRuns], high[kRuns];
  unsigned group;  // The four lanes of a pair have those of its two rows in the two runs.

  __device__ static void prepare(Inputs& inputs) {
    const unsigned ones = pack<T>(1, 1);
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      if (i % 4 == 0) inputs.excess[i / 4] = {};
      mma_vectors<T>(inputs.excess[i / 4], offset_codes<T>(0), {ones, ones, ones, ones}, inputs.vectors[i / 4][i % 4]);
    }
  }

  __device__ void load(const Weights& weights, int2 rows, int column) {
    const auto* values = static_cast<const uint4*>(weights.values);
    const unsigned row_vectors = weights.columns / 32, row = threadIdx.x % 2 == 0 ? rows.x : rows.y;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      low[i] = load_streaming(values + (rows.x * row_vectors + lane_column(weights, column, i) / 32));
      high[i] = load_streaming(values + (rows.y * row_vectors + lane_column(weights, column, i) / 32));
    }
    const unsigned in_row = lane_column(weights, column, threadIdx.x % 4 / 2) >> weights.group_shift;
    group = __ldg(weights.groups + (row * weights.group_count() + in_row));
  }

  __device__ float4 multiply(const Inputs& inputs) const {
    float4 runs[kRuns] = {}, sums{};
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const int run = i % kRuns, word = i / kRuns;
      mma_vectors<T>(runs[run], offset_codes<T>(word_of(low[run], word)), offset_codes<T>(word_of(high[run], word)),
                     inputs.vectors[run][word]);
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const float2 of_low = unpack<T>(__shfl_sync(kAllLanes, group, 2 * i, 4));
      const float2 of_high = unpack<T>(__shfl_sync(kAllLanes, group, 2 * i + 1, 4));
      const float low_zero = kCodeOffset<T> - of_low.y, high_zero = kCodeOffset<T> - of_high.y;
      const float4 excess = inputs.excess[i], run = runs[i];
      sums = {sums.x + of_low.x * (run.x - excess.x + low_zero * excess.z),
              sums.y + of_low.x * (run.y - excess.y + low_zero * excess.w),
              sums.z + of_high.x * (run.z - excess.x + high_zero * excess.z),
              sums.w + of_high.x * (run.w - excess.y + high_zero * excess.w)};
    }
    return sums;
  }
};

// Where a warp leaves the sums of a pair and two input rows, so that neither its stores nor the last loads conflict.
__device__ int sum_slot(int pair, int two_rows) { return two_rows * kStripPairs + (pair ^ 2 * two_rows); }

// What the threads that store a strip have made ready.
template <class T>
struct StripTargets {
  NormPart norms[kMaxDeferredRows * kStripPairs];
  PairTarget<T> pairs[kStripOutputs];
};

// Shared memory has a block's StripTargets, and then each warp's sums and staged inputs.
struct BlockShape {
  int strips;
  int warps;
  bool one_chunk;  // For each warp. Then the sums may overwrite the inputs.

  [[nodiscard]] constexpr int staged_at() const { return one_chunk ? 0 : 32 * strips; }
  [[nodiscard]] constexpr int warp_vectors() const {
    return std::max(32 * strips, staged_at() + ChunkInputs::kStagedVectors);
  }
  [[nodiscard]] constexpr int bytes() const {
    return strips * sizeof(StripTargets<__half>) + warps * warp_vectors() * sizeof(uint4);
  }
};

// A block takes some strips, and its warps divide the columns.
template <class T, class Strip>
__global__ void __launch_bounds__(32 * kMaxWarps)
    nibble_kernel(Weights weights, Rows input, Epilogue epilogue, Norms norms, BlockShape shape) {
  extern __shared__ uint4 shared[];
  release_next_kernel();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int first_pair = blockIdx.x * shape.strips * kStripPairs;
  const int strips = min(shape.strips, (weights.rows / 2 - first_pair) / kStripPairs);
  auto* targets = reinterpret_cast<StripTargets<T>*>(shared);
  auto* sums = reinterpret_cast<float4*>(targets + shape.strips);
  float4* own_sums = sums + warp * shape.warp_vectors();
  auto* staged = reinterpret_cast<uint4*>(own_sums + shape.staged_at());

  constexpr int kBatch = Strip::kInFlight;
  Strip batch[kBatch];
  const auto load_strip = [&](Strip& into, int strip, int column) {
    if (strip < strips && column < weights.columns)
      into.load(weights, rows_of_pair(epilogue, first_pair + strip * kStripPairs + lane / 4), column);
  };
  // Calls body(strip, output of the strip, its input row, its pair) for this thread's share of the block's outputs.
  const auto for_each_output = [&](auto body) {
#pragma unroll 1
    for (int i = threadIdx.x; i < strips * kStripOutputs; i += blockDim.x) {
      const int strip = i / kStripOutputs, output = i % kStripOutputs, row = output / kStripPairs;
      if (row < input.count) body(strip, output, row, first_pair + strip * kStripPairs + output % kStripPairs);
    }
  };

  // First, or it would wait for the codes.
  for_each_output([&](int strip, int output, int row, int pair) {
    targets[strip].pairs[output] = PairTarget<T>::find(weights.bias, epilogue, row, pair);
  });
#pragma unroll
  for (int i = 0; i < kBatch; ++i) load_strip(batch[i], i, warp * kColumns);
  wait_for_previous_kernel();
  ChunkInputs::fetch(weights, input, warp * kColumns, staged);
  for_each_output([&](int strip, int output, int row, int pair) {
    if (row < kMaxDeferredRows) targets[strip].norms[output].fetch(norms, epilogue, row, pair);
  });

#pragma unroll 1
  for (int column = warp * kColumns, next; column < weights.columns; column = next) {
    next = column + shape.warps * kColumns;
    typename Strip::Inputs inputs;
    inputs.take(staged);
    if (next < weights.columns) ChunkInputs::fetch(weights, input, next, staged);
    Strip::prepare(inputs);
#pragma unroll 1
    for (int first = 0; first < strips; first += kBatch) {
      const bool wraps = first + kBatch >= strips;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < strips) {
          float4& stored = own_sums[(first + i) * 32 + sum_slot(lane / 4, lane % 4)];
          const float4 before = column == warp * kColumns ? float4{} : stored, added = batch[i].multiply(inputs);
          stored = {before.x + added.x, before.y + added.z, before.z + added.y, before.w + added.w};
        }
        load_strip(batch[i], wraps ? i : first + kBatch + i, wraps ? next : column);
      }
    }
  }
  __syncthreads();

  for_each_output([&](int strip, int output, int row, int pair) {
    const auto* parts =
        reinterpret_cast<const float2*>(sums + strip * 32 + sum_slot(output % kStripPairs, row / 2)) + row % 2;
    float2 total{};
#pragma unroll 4
    for (int from = 0; from < shape.warps; ++from) total = total + parts[from * 2 * shape.warp_vectors()];
    const NormPart& norm = targets[strip].norms[output % (kMaxDeferredRows * kStripPairs)];
    norm.store<kStripPairs>(norms, epilogue, targets[strip].pairs[output], row, pair, total);
  });
}

// In as few waves as shared memory allows, and with enough of it left as L1 for the loads in flight.
BlockShape block_shape(const Launch& launch, int strips, int chunks) {
  constexpr int kMostBytes = 160 << 10, kReservedBytes = 1 << 10;
  const int warps = ceil_div(chunks, ceil_div(chunks, kMaxWarps)), resident = kMaxWarps / warps;
  const int bytes = std::min(launch.shared_bytes, kMostBytes) / resident - kReservedBytes;
  for (int waves = 1;; ++waves) {
    const BlockShape shape{ceil_div(strips, waves * resident * launch.multiprocessors), warps, warps == chunks};
    if (shape.strips == 1 || shape.bytes() <= bytes) return shape;
  }
}

}  // namespace

void project_nibbles(const Launch& launch, const Projection& projection, const Norms& norms) {
  const Weights& weights = projection.weights;
  const int strips = weights.rows / 2 / kStripPairs;
  const BlockShape shape = block_shape(launch, strips, ceil_div(weights.columns, kColumns));
  with_element(launch.dtype, [&]<class T>(T) {
    const auto kernel = weights.format == WeightFormat::mxfp4 ? nibble_kernel<T, ExpandedStrip<T, WeightFormat::mxfp4>>
                        : weights.group_shift < 7             ? nibble_kernel<T, ExpandedStrip<T, WeightFormat::int4>>
                                                              : nibble_kernel<T, RawStrip<T>>;
    start(launch, kernel, ceil_div(strips, shape.strips), 32 * shape.warps, shape.bytes(), weights, projection.input,
          projection.epilogue, norms, shape);
  });
}

}  // namespace yoke::cuda
