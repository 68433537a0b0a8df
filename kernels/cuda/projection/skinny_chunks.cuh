#pragma once
// A chunk is what one warp of the skinny projection holds in registers: 4 KiB or less of weights, and their inputs.
//
// The tensor cores take 16 weight rows and 8 input rows. With fewer input rows the spare ones serve as kSegments
// stretches of the columns instead: with g = lane / 4, a lane loads pair g / kSegments and input row g / kSegments,
// both in segment g % kSegments. Blocks then have fewer weight rows and are more, which spreads them evenly over the
// card. Only the sums whose two segments match mean anything. With two segments, a and b, of input rows 0 to 3:
//
//              MMA column:  0a 0b 1a 1b 2a 2b 3a 3b
//   MMA row 0, pair 0 in a:  x  .  x  .  x  .  x  .
//   MMA row 1, pair 0 in b:  .  x  .  x  .  x  .  x      (rows 8 to 15 hold the pairs' second weight rows)
#include "kernels/cuda/projection/quantized.cuh"
#include "kernels/cuda/projection/skinny.cuh"

namespace yoke::cuda {

template <class T, int kTileCount, int kSegmentCount>
struct DenseChunk {
  static constexpr int kTiles = kTileCount, kSegments = kSegmentCount;
  static constexpr int kColumns = 128 * kSegments, kRegisters = kTiles == 1 ? 64 : kTiles == 2 ? 96 : 128, kWarps = 8;
  uint4 low[4], high[4], input[kTiles][4];

  __device__ static bool has_quarter(const Weights& weights, int column, int i) {
    return kColumns / 4 * i < kRowAlignment || column + kColumns / 4 * i < weights.columns;
  }

  __device__ void load_weights(const Weights& weights, int2 rows, int column) {
    const auto* values = static_cast<const uint4*>(weights.values);
    const unsigned row_vectors = weights.columns / 8;
    const unsigned first = static_cast<unsigned>(column) / 8 + threadIdx.x % (4 * kSegments);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!has_quarter(weights, column, i)) continue;
      low[i] = load_streaming(values + (rows.x * row_vectors + first) + 4 * kSegments * i);
      high[i] = load_streaming(values + (rows.y * row_vectors + first) + 4 * kSegments * i);
    }
  }

  __device__ void load_inputs(const Weights& weights, Rows inputs, int column) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int tile = i % kTiles, quarter = i / kTiles, row = (tile * 8 + threadIdx.x % 32 / 4) / kSegments;
      const uint4* first = input_vector(inputs, min(row, inputs.count - 1), column) + threadIdx.x % (4 * kSegments);
      if (has_quarter(weights, column, quarter)) input[tile][quarter] = first[quarter * 4 * kSegments];
    }
  }

  __device__ void multiply(const Weights& weights, int column, float4 (&sums)[kTiles]) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int tile = i % kTiles, quarter = i / kTiles;
      if (has_quarter(weights, column, quarter))
        mma_vectors<T>(sums[tile], low[quarter], high[quarter], input[tile][quarter]);
    }
  }

  __device__ void finish(float4 (&)[kTiles]) {}
};

// Like DenseChunk, with twice the columns. A row's one scale is applied to its sums, and a group's to the weights.
template <class T, int kSegmentCount, bool kRowScales>
struct Fp8Chunk {
  static constexpr int kTiles = 1, kSegments = kSegmentCount;
  static constexpr int kColumns = 256 * kSegments, kRegisters = kRowScales ? 96 : 104, kWarps = 4;
  uint4 low[4], high[4], input[4][2];
  uint2 scales[kRowScales ? 1 : 4];

  // A lane past the last column reads the last weights again, and inputs of zero.
  __device__ static int lane_column(int column, int i) {
    return column + kColumns / 4 * i + threadIdx.x % (4 * kSegments) * 16;
  }

  __device__ void load_weights(const Weights& weights, int2 rows, int column) {
    const auto* values = static_cast<const uint4*>(weights.values);
    const unsigned row_vectors = weights.columns / 16, groups = weights.group_count();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned first = min(lane_column(column, i), weights.columns - 16);
      low[i] = load_streaming(values + (rows.x * row_vectors + first / 16));
      high[i] = load_streaming(values + (rows.y * row_vectors + first / 16));
      if (kRowScales && i > 0) continue;
      const std::uint32_t* group = weights.groups + (first >> weights.group_shift);
      scales[i] = {__ldg(group + rows.x * groups), __ldg(group + rows.y * groups)};
    }
  }

  __device__ void load_inputs(const Weights& weights, Rows inputs, int column) {
    const int row = min(static_cast<int>(threadIdx.x) % 32 / 4 / kSegments, inputs.count - 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int first = lane_column(column, i / 2);
      input[i / 2][i % 2] = first < weights.columns ? input_vector(inputs, row, first)[i % 2] : uint4{};
    }
  }

  __device__ void multiply(const Weights&, int, float4 (&sums)[1]) {
    float4 chunk{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 scale = scales[kRowScales ? 0 : i];
      const unsigned low_factor = e4m3_factor<T>(kRowScales ? 1 : __uint_as_float(scale.x));
      const unsigned high_factor = e4m3_factor<T>(kRowScales ? 1 : __uint_as_float(scale.y));
      mma_vectors<T>(chunk, expand_e4m3<T>(low[i].x, low[i].y, low_factor),
                     expand_e4m3<T>(high[i].x, high[i].y, high_factor), input[i][0]);
      mma_vectors<T>(chunk, expand_e4m3<T>(low[i].z, low[i].w, low_factor),
                     expand_e4m3<T>(high[i].z, high[i].w, high_factor), input[i][1]);
    }
    const float2 by = kRowScales ? bits_as<float2>(scales[0]) : float2{1, 1};
    sums[0] = {sums[0].x + by.x * chunk.x, sums[0].y + by.x * chunk.y, sums[0].z + by.y * chunk.z,
               sums[0].w + by.y * chunk.w};
  }

  __device__ void finish(float4 (&)[1]) {}
};

// For groups of 128 or more, and one input row in two segments or two in one. The codes meet the inputs as they are,
// and scale and zero point are applied to the sums, at a third of the instructions. The eight input rows of the tensor
// cores hold the chunk's four runs of 128 columns, two rows each, so run i's sums land in the lanes with lane % 4 == i.
template <class T, int kSegmentCount>
struct RawInt4Chunk {
  static constexpr int kTiles = 1, kSegments = kSegmentCount;
  static constexpr int kColumns = 512 * kSegments, kRegisters = 96, kWarps = 8 / kSegments;
  uint4 low[4], high[4], input[4];
  unsigned low_group, high_group;

  // Past the last column the loads run on, by up to kInt4SlackBytes, and meet inputs of zero.
  __device__ void load_weights(const Weights& weights, int2 rows, int column) {
    const auto* values = static_cast<const uint4*>(weights.values);
    const unsigned row_vectors = weights.columns / 32;
    const unsigned first = static_cast<unsigned>(column) / 32 + threadIdx.x % (4 * kSegments);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low[i] = load_streaming(values + (rows.x * row_vectors + first) + 4 * kSegments * i);
      high[i] = load_streaming(values + (rows.y * row_vectors + first) + 4 * kSegments * i);
    }
    const int run = threadIdx.x % 4 * kSegments + threadIdx.x / 4 % kSegments;
    const int group = min(column + 128 * run, weights.columns - 1) >> weights.group_shift;
    low_group = __ldg(weights.groups + (rows.x * weights.group_count() + group));
    high_group = __ldg(weights.groups + (rows.y * weights.group_count() + group));
  }

  __device__ void load_inputs(const Weights& weights, Rows inputs, int column) {
    const int g = threadIdx.x % 32 / 4;
    column += g * kSegments / 2 * 128 + threadIdx.x % 4 * 32;
    const uint4* first = input_vector(inputs, g % 2 / kSegments, column);
#pragma unroll
    for (int word = 0; word < 4; ++word) input[word] = column < weights.columns ? first[word] : uint4{};
  }

  __device__ void multiply(const Weights&, int, float4 (&sums)[1]) {
    const float2 low_scale_and_zero = unpack<T>(low_group), high_scale_and_zero = unpack<T>(high_group);
    const auto add = [&](float4 values, float low_factor, float high_factor) {
      sums[0] = {sums[0].x + low_factor * values.x, sums[0].y + low_factor * values.y,
                 sums[0].z + high_factor * values.z, sums[0].w + high_factor * values.w};
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float4 run{};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        mma_vectors<T>(run, offset_codes<T>(word_of(low[i], word)), offset_codes<T>(word_of(high[i], word)),
                       input[word]);
      }
      if (threadIdx.x % 4 == i) add(run, low_scale_and_zero.x, high_scale_and_zero.x);
    }
    // What the codes' offsets added to each sum, and the sum of the inputs.
    const unsigned ones = pack<T>(1, 1);
    float4 excess{};
#pragma unroll
    for (const uint4& inputs : input) mma_vectors<T>(excess, offset_codes<T>(0), uint4{ones, ones, ones, ones}, inputs);
    const float low_zero = low_scale_and_zero.y - kCodeOffset<T>, high_zero = high_scale_and_zero.y - kCodeOffset<T>;
    add({excess.x + low_zero * excess.z, excess.y + low_zero * excess.w, excess.x + high_zero * excess.z,
         excess.y + high_zero * excess.w},
        -low_scale_and_zero.x, -high_scale_and_zero.x);
  }

  __device__ void finish(float4 (&sums)[1]) {
    sums[0] = {quad_sum(sums[0].x), quad_sum(sums[0].y), quad_sum(sums[0].z), quad_sum(sums[0].w)};
  }
};

}  // namespace yoke::cuda
