#pragma once
// What the projections of a few rows share.
#include "kernels/cuda/norm/deferred.cuh"
#include "kernels/cuda/projection/epilogue.cuh"

namespace yoke::cuda {

__device__ inline const uint4* input_vector(Rows inputs, unsigned row, unsigned column) {
  return static_cast<const uint4*>(inputs.data) + (row * inputs.stride + column) / 8;
}

struct Norms {
  DeferredNorm before, after;
};

// A storing thread's part in the norms on both sides of the projection. It lives in shared memory, and is filled in
// the background, so that it costs the main loop no registers.
struct NormPart {
  Squares squares;
  float2 residual;
  float2 weight;

  __device__ void fetch(const Norms& norms, const Epilogue& epilogue, int row, int pair) {
    const auto& [before, after] = norms;
    // Through L1, as every block reads the same address.
    if (before.squares != nullptr) cp_async_cached<sizeof(Squares)>(&squares, before.squares + row);
    if (after.squares == nullptr) return;
    const auto fetch_element = [&](int column, float& old, float& factor) {
      cp_async_cached(&old, after.residual + row * epilogue.output.stride + column);
      cp_async_cached(&factor, after.weight + min(column, after.hidden - 1));
    };
    fetch_element(2 * pair, residual.x, weight.x);
    fetch_element(2 * pair + 1, residual.y, weight.y);
    if (pair == 0) after.next_squares[row] = {};
  }

  // Takes a pair of sums through the norms, the bias and the epilogue. A row's kPairs threads are neighbours, and call
  // this together.
  template <int kPairs, class T>
  __device__ void store(const Norms& norms, const Epilogue& epilogue, const PairTarget<T>& target, int row, int pair,
                        float2 sums) const {
    cp_async_commit();
    cp_async_wait<0>();
    if (norms.before.squares != nullptr) sums = end_norm(norms.before, sums);
    sums = sums + target.bias;
    if (norms.after.squares != nullptr) sums = begin_norm<kPairs>(norms.after, epilogue.output.stride, row, pair, sums);
    target.store(epilogue, sums);
  }

  __device__ float2 end_norm(const DeferredNorm& norm, float2 sums) const {
    const float scale = inverse_rms(norm, squares);
    return {sums.x * scale, sums.y * scale};
  }

  template <int kPairs>
  __device__ float2 begin_norm(const DeferredNorm& norm, int stride, int row, int pair, float2 sums) const {
    const float2 values{residual.x + norm.update_scale * sums.x, residual.y + norm.update_scale * sums.y};
    *reinterpret_cast<float2*>(norm.residual + row * stride + 2 * pair) = values;
    float total = values.x * values.x + values.y * values.y;
    const unsigned row_lanes = ((1U << kPairs) - 1) << (threadIdx.x % 32 / kPairs * kPairs);
    for (int distance = 1; distance < kPairs; distance *= 2) total += __shfl_xor_sync(row_lanes, total, distance);
    if (threadIdx.x % kPairs == 0) add_squares(norm.squares[row], total);
    return {values.x * weight.x, values.y * weight.y};
  }
};

void project_nibbles(const Launch& launch, const Projection& projection, const Norms& norms);

}  // namespace yoke::cuda
