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
  int pairs;
  const void* bias;

  static StripOutput of(const Projection& projection) {
    return {.kind = projection.epilogue.kind,
            .activation = projection.epilogue.activation,
            .values = projection.epilogue.output,
            .rows = projection.input.count,
            .pairs = projection.weights.rows / 2,
            .bias = projection.weights.bias};
  }
};

// The grid's x counts tiles of input rows, and its y splits.
template <class T, int kCount>
__device__ void store_strip(const StripOutput& output, int first_pair, const float4 (&sums)[kCount]) {
  const int column = first_pair + threadIdx.x % 32 / 4, half = output.pairs;
  const int first_row = blockIdx.x * 8 * kCount + threadIdx.x % 4 * 2;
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
            first_row + row < output.rows);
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

}  // namespace yoke::cuda
