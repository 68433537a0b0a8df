#pragma once
#include "kernels/cuda/linear.h"
#include "kernels/cuda/rope.cuh"

namespace yoke::cuda {

__device__ inline int2 rows_of_pair(const Epilogue& epilogue, int pair) {
  const int low = 2 * pair - (pair & epilogue.pair_mask);
  return {low, low + epilogue.pair_distance};
}

template <class T>
__device__ inline float2 bias_of_pair(const void* bias, const Epilogue& epilogue, int pair) {
  const int2 rows = rows_of_pair(epilogue, pair);
  return bias != nullptr ? float2{static_cast<const T*>(bias)[rows.x], static_cast<const T*>(bias)[rows.y]} : float2{};
}

__device__ inline float apply_gate(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

// Where one pair of sums goes for one input row. It can be found before the previous kernel has finished.
template <class T>
struct PairTarget {
  void* destination;
  float2 bias;
  float2 turn;

  __device__ static PairTarget find_unrotated(const void* bias, const Epilogue& epilogue, int row, int pair) {
    const int element = row * epilogue.output.stride + rows_of_pair(epilogue, pair).x;
    return {static_cast<char*>(epilogue.output.data) + std::size_t{epilogue.kind == Epilogue::Kind::float32 ? 4U : 2U} * element,
            bias_of_pair<T>(bias, epilogue, pair)};
  }

  __device__ static PairTarget find(const void* bias, const Epilogue& epilogue, int row, int pair) {
    if (epilogue.kind != Epilogue::Kind::rotated) return find_unrotated(bias, epilogue, row, pair);
    const RowInfo info = epilogue.rope.rows[row];
    const int head = pair >> __popc(epilogue.pair_mask), element = pair & epilogue.pair_mask;
    T* first = head_destination<T>(epilogue.rope, row, info, head);
    return {first != nullptr ? first + element : nullptr, bias_of_pair<T>(bias, epilogue, pair),
            is_value_head(epilogue.rope.heads, head) ? float2{1, 0} : rotation(epilogue.rope, info.position, element)};
  }

  __device__ void store(const Epilogue& epilogue, float2 sums) const {
    sums = {sums.x + bias.x, sums.y + bias.y};
    if (epilogue.kind == Epilogue::Kind::plain) {
      *static_cast<unsigned*>(destination) = pack<T>(sums.x, sums.y);
    } else if (epilogue.kind == Epilogue::Kind::float32) {
      *static_cast<float2*>(destination) = sums;
    } else if (epilogue.kind == Epilogue::Kind::gated) {
      *static_cast<T*>(destination) = T(apply_gate(sums.x, sums.y));
    } else if (destination != nullptr) {
      const float2 rotated = rotate(sums, turn);
      static_cast<T*>(destination)[0] = T(rotated.x);
      static_cast<T*>(destination)[epilogue.pair_distance] = T(rotated.y);
    }
  }
};

}  // namespace yoke::cuda
