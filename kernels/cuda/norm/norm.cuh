#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/norm/norm.h"
#include "kernels/cuda/projection/plan.h"
#include "kernels/cuda/projection/splits.cuh"

namespace yoke::cuda {

inline constexpr int kMaxNormThreads = 512;

// Calls body(vectors per thread as a type, threads) for rows of `stride` elements.
template <class Body>
void with_norm_shape(int stride, Body body) {
  const auto call = [&](auto vectors) { body(vectors, round_up(ceil_div(stride / 8, vectors()), 32)); };
  if (stride <= 8 * kMaxNormThreads) {
    call(std::integral_constant<int, 1>{});
  } else if (stride <= 16 * kMaxNormThreads) {
    call(std::integral_constant<int, 2>{});
  } else {
    call(std::integral_constant<int, kMaxHidden / 8 / kMaxNormThreads>{});
  }
}

// One block's row. Construct it before the wait for the previous kernel: it fetches the weights.
template <class T, int kVectors>
class RowNorm {
 public:
  __device__ explicit RowNorm(const NormArgs& args) : args_(args) {
    const bool aligned = reinterpret_cast<std::uintptr_t>(args.weight) % alignof(Eight) == 0;
    for_each_vector([&](int i, int vector) {
      if (aligned && vector * 8 + 8 <= args.hidden) {
        weights_[i] = reinterpret_cast<const Eight*>(args.weight)[vector];
        return;
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) weights_[i].at[j] = vector * 8 + j < args.hidden ? args.weight[vector * 8 + j] : 0;
    });
  }

  // Calls body(i, vector) for this thread's 8-element vectors of the row.
  template <class Body>
  __device__ void for_each_vector(Body body) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = i * blockDim.x + threadIdx.x;
      if (vector < args_.normed.stride / 8) body(i, vector);
    }
  }

  __device__ uint4 own_update(int vector) const { return static_cast<const uint4*>(args_.update)[offset(vector)]; }

  __device__ void load_residual() {
    for_each_vector([&](int i, int vector) { values_[i] = args_.accumulate ? residual(vector) : Eight{}; });
  }

  template <bool kSeveral>
  __device__ void add_update() {
    const Splits splits = args_.update_splits();
    for_each_vector([&](int i, int vector) {
      const auto [sum] = sum_splits<T, 8, kSeveral>(splits, blockIdx.x, {8 * vector});
#pragma unroll
      for (int j = 0; j < 8; ++j) values_[i].at[j] += args_.update_scale * sum.at[j];
    });
  }

  __device__ void add(int i, uint4 update) {
    const Eight values = unpack<T>(update);
#pragma unroll
    for (int j = 0; j < 8; ++j) values_[i].at[j] += args_.update_scale * values.at[j];
  }

  // For arguments that are not plain.
  __device__ void add_normed_update() {
    Eight update[kVectors];
    load_update(update, blockIdx.x);
    if (args_.branch_weights[0] != nullptr) {
      Eight beside[kVectors];
      load_update(beside, args_.normed.count + blockIdx.x);
      normalize(update, args_.branch_weights[0]);
      normalize(beside, args_.branch_weights[1]);
      for_each_vector([&](int i, int) {
#pragma unroll
        for (int j = 0; j < 8; ++j) update[i].at[j] += beside[i].at[j];
      });
    }
    if (args_.update_weight != nullptr) normalize(update, args_.update_weight);
    for_each_vector([&](int i, int) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        values_[i].at[j] = (values_[i].at[j] + args_.update_scale * update[i].at[j]) * args_.residual_scale;
      }
    });
  }

  __device__ void finish() {
    __shared__ float warp_squares[kMaxNormThreads / 32];
    float squares = 0;
    for_each_vector([&](int i, int vector) {
      if (is_padding(vector)) values_[i] = {};
      residual(vector) = values_[i];
      for (const float value : values_[i].at) squares += value * value;
    });
    const float inverse_rms = rsqrtf(block_total(squares, warp_squares) / args_.hidden + args_.epsilon);
    for_each_vector([&](int i, int vector) {
#pragma unroll
      for (int j = 0; j < 8; ++j) values_[i].at[j] *= inverse_rms * weights_[i].at[j];
      static_cast<uint4*>(args_.normed.data)[offset(vector)] = pack<T>(values_[i]);
    });
  }

 private:
  // No projection writes there.
  __device__ bool is_padding(int vector) const { return vector * 8 >= round_up(args_.hidden, kWeightRowAlignment); }

  __device__ void load_update(Eight (&update)[kVectors], int row) const {
    const Splits splits = args_.update_splits();
    for_each_vector([&](int i, int vector) {
      const auto [sum] = splits.count > 1 ? sum_splits<T, 8, true>(splits, row, {8 * vector})
                                          : sum_splits<T, 8, false>(splits, row, {8 * vector});
      update[i] = is_padding(vector) ? Eight{} : sum;
    });
  }

  // `weight` is padded like the row.
  __device__ void normalize(Eight (&row)[kVectors], const float* weight) const {
    __shared__ float warp_squares[kMaxNormThreads / 32];
    float squares = 0;
    for_each_vector([&](int i, int vector) {
      const Eight weights = reinterpret_cast<const Eight*>(weight)[vector];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        squares += row[i].at[j] * row[i].at[j];
        row[i].at[j] *= weights.at[j];
      }
    });
    __syncthreads();
    const float inverse_rms = rsqrtf(block_total(squares, warp_squares) / args_.hidden + args_.epsilon);
    for_each_vector([&](int i, int) {
      for (float& value : row[i].at) value *= inverse_rms;
    });
  }

  __device__ std::size_t offset(int vector) const {
    return static_cast<std::size_t>(blockIdx.x) * (args_.normed.stride / 8) + vector;
  }
  __device__ Eight& residual(int vector) const { return reinterpret_cast<Eight*>(args_.residual)[offset(vector)]; }

  const NormArgs& args_;
  Eight weights_[kVectors];
  Eight values_[kVectors];
};

}  // namespace yoke::cuda
