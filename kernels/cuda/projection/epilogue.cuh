#pragma once
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/attention/rope.cuh"
#include "kernels/cuda/projection/projection.h"

namespace yoke::cuda {

// The weight rows of one MMA.
inline constexpr int kStripPairs = 8;

__device__ inline int2 rows_of_pair(const Epilogue& epilogue, int pair) {
  const int low = 2 * pair - (pair & epilogue.pair_mask);
  return {low, low + epilogue.pair_distance};
}

// Where one pair of sums goes for one input row. It can be found before the previous kernel has finished.
template <class T>
struct PairTarget {
  void* destination;
  float2 bias;
  float2 turn;

  __device__ static PairTarget find(const void* biases, const Epilogue& epilogue, int row, int pair) {
    const int2 rows = rows_of_pair(epilogue, pair);
    const auto* of = static_cast<const T*>(biases);
    const float2 bias = of != nullptr ? float2{of[rows.x], of[rows.y]} : float2{};
    if (epilogue.kind != Epilogue::Kind::rotated) {
      const std::size_t element_bytes = epilogue.kind == Epilogue::Kind::float32 ? 4 : 2;
      return {static_cast<char*>(epilogue.output.data) + element_bytes * (row * epilogue.output.stride + rows.x), bias};
    }
    const RowInfo info = epilogue.rope.rows[row];
    const int head = pair >> __popc(epilogue.pair_mask), element = pair & epilogue.pair_mask;
    T* first = head_destination<T>(epilogue.rope, row, info, head);
    return {first != nullptr ? first + element : nullptr, bias,
            is_value_head(epilogue.rope.heads, head) ? float2{1, 0} : rotation(epilogue.rope, info.position, element)};
  }

  // The sums include the bias.
  __device__ void store(const Epilogue& epilogue, float2 sums) const {
    if (epilogue.kind == Epilogue::Kind::plain) {
      *static_cast<unsigned*>(destination) = pack<T>(sums.x, sums.y);
    } else if (epilogue.kind == Epilogue::Kind::float32) {
      *static_cast<float2*>(destination) = sums;
    } else if (epilogue.kind == Epilogue::Kind::gated) {
      *static_cast<T*>(destination) = T(opening(epilogue.activation, sums.x) * sums.y);
    } else if (destination != nullptr) {
      const float2 rotated = rotate(sums, turn);
      static_cast<T*>(destination)[0] = T(rotated.x);
      static_cast<T*>(destination)[epilogue.pair_distance] = T(rotated.y);
    }
  }
};

}  // namespace yoke::cuda
