#pragma once
// The epilogue of the kernels in which a warp's sums are a strip of eight pairs, by some tiles of eight input rows.
// Pair p is row p of each half of the weights, so that the gate finds both of its operands in one thread.
#include "kernels/cuda/projection/epilogue.cuh"

namespace yoke::cuda {

struct StripOutput {
  Epilogue::Kind kind;  // Not rotated.
  Activation activation;
  Rows values;  // Split s stores input row r as row s * rows + r.
  int rows;
  int tile_rows;
  int pairs;
  const void* bias;

  static StripOutput of(const Projection& projection, int tile_rows) {
    return {.kind = projection.epilogue.kind,
            .activation = projection.epilogue.activation,
            .values = projection.epilogue.output,
            .rows = projection.input.count,
            .tile_rows = tile_rows,
            .pairs = projection.weights.rows / 2,
            .bias = projection.weights.bias};
  }

  // The grid's x counts tiles of input rows, and its y splits.
  __device__ int first_row() const { return blockIdx.x * tile_rows; }
  __device__ int end_row() const { return min(first_row() + tile_rows, rows); }
};

template <class T, int kCount>
__device__ void store_strip(const StripOutput& output, int first_pair, const float4 (&sums)[kCount]) {
  const int column = first_pair + threadIdx.x % 32 / 4, half = output.pairs;
  const int first_row = output.first_row() + threadIdx.x % 4 * 2, end_row = output.end_row();
  const auto* biases = blockIdx.y == 0 ? static_cast<const T*>(output.bias) : nullptr;
  const float2 bias = biases != nullptr ? float2{biases[column], biases[column + half]} : float2{};
  // `write` takes a row's first element and its pair of sums, and whether the row exists.
  const auto for_each_row = [&]<class Element>(Element, auto write) {
    Element* first = static_cast<Element*>(output.values.data) + column +
                     static_cast<std::size_t>(blockIdx.y * output.rows + first_row) * output.values.stride;
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const float4 sum = sums[i / 2];
      write(first + row * output.values.stride, bias + (i % 2 == 0 ? float2{sum.x, sum.z} : float2{sum.y, sum.w}),
            first_row + row < end_row);
    }
  };
  const auto write_both = [&]<class Element>(Element* to, float2 pair, bool exists) {
    if (exists) to[0] = Element(pair.x), to[half] = Element(pair.y);
  };
  if (output.kind == Epilogue::Kind::gated) {
    for_each_row(T{}, [&](T* to, float2 pair, bool exists) {
      // Computed outside the branch, so that the rows' long chains overlap.
      float value = opening(output.activation, pair.x) * pair.y;
      asm volatile("" : "+f"(value));
      if (exists) *to = T(value);
    });
  } else if (output.kind == Epilogue::Kind::float32) {
    for_each_row(float{}, write_both);
  } else {
    for_each_row(T{}, write_both);
  }
}

// A warpgroup's scratch for store_tile(): [matrices][8 input rows][4 swizzled strips]
using TileStaging = uint4[16][8][4];

// The same for the four strips of a warpgroup, of which `pairs` exist, and a 16-bit output. They pass through shared
// memory, so that a row's four vectors leave together. `barrier` is the warpgroup's own.
template <class T, bool kGated, int kCount>
__device__ __forceinline__ void store_tile(const StripOutput& output, int first_pair, int pairs,
                                           const float4 (&sums)[kCount], TileStaging& staging, int barrier) {
  constexpr int kHalves = kGated ? 1 : 2, kMatrices = std::extent_v<TileStaging>;
  const int lane = threadIdx.x % 32, strip = threadIdx.x / 32 % 4;
  const int column = min(first_pair + 8 * strip + lane / 4, output.pairs - 1);
  const auto* biases = static_cast<const T*>(output.bias);
  const float2 bias = biases != nullptr ? float2{biases[column], biases[column + output.pairs]} : float2{};
  // Matrix m is eight input rows of one half, transposed.
  const auto word = [&](int matrix) {
    const float4 sum = sums[matrix / kHalves];
    const float2 low{bias.x + sum.x, bias.x + sum.y}, high{bias.y + sum.z, bias.y + sum.w};
    if (kGated) return pack<T>(opening(output.activation, low.x) * high.x, opening(output.activation, low.y) * high.y);
    return matrix % 2 == 0 ? pack<T>(low.x, low.y) : pack<T>(high.x, high.y);
  };
  const auto sync = [&] { asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory"); };
  // From here, warp w takes matrices w, w + 4 and so on.
  const int first_row = output.first_row() + strip / kHalves * 8 + lane / 4, rows = output.end_row() - first_row;
  T* first = row_of<T>(output.values, first_row) + strip % kHalves * output.pairs + first_pair + lane % 4 * 8;
#pragma unroll
  for (int round = 0; round < kHalves * kCount; round += kMatrices) {
    sync();
#pragma unroll
    for (int i = 0; i < kMatrices; i += 4) {
      stmatrix_transposed(&staging[i + lane / 8][lane % 8][strip ^ lane % 8 / 2],
                          {word(round + i), word(round + i + 1), word(round + i + 2), word(round + i + 3)});
    }
    sync();
#pragma unroll
    for (int i = 0; i < kMatrices; i += 4) {
      const int row = (round + i) / kHalves * 8;
      const uint4 vector = staging[i + strip][lane / 4][lane % 4 ^ lane / 8];
      if (row < rows && lane % 4 * 8 < pairs) *reinterpret_cast<uint4*>(first + row * output.values.stride) = vector;
    }
  }
}

}  // namespace yoke::cuda
