#pragma once
#include <array>

#include "kernels/cuda/device.cuh"

namespace yoke::cuda {

// Runs of the projection's values in one row. `columns` are multiples of kWidth, and kSeveral is splits.count > 1.
template <class T, int kWidth, bool kSeveral, std::size_t kRuns>
__device__ std::array<Run<float, kWidth>, kRuns> sum_splits(const Splits& splits, int row,
                                                            const int (&columns)[kRuns]) {
  using Stored = std::conditional_t<kSeveral, float, T>;
  constexpr int kBatch = kSeveral ? 4 : 1;
  const int count = kSeveral ? splits.count : 1;
  std::array<Run<float, kWidth>, kRuns> sums{};
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    // Every load is unconditional, so that a batch is in flight together.
    Run<Stored, kWidth> parts[kBatch * kRuns];
#pragma unroll
    for (int j = 0; j < kBatch * kRuns; ++j) {
      const std::size_t stored_row = min(first + j / int{kRuns}, count - 1) * splits.first.count + row;
      const Stored* source = static_cast<const Stored*>(splits.first.data) + stored_row * splits.first.stride;
      parts[j] = *reinterpret_cast<const Run<Stored, kWidth>*>(source + columns[j % kRuns]);
    }
#pragma unroll
    for (int j = 0; j < kBatch * kRuns; ++j) {
      const float counts = first + j / int{kRuns} < count ? 1 : 0;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[j % kRuns].at[i] += counts * static_cast<float>(parts[j].at[i]);
    }
  }
  if (kSeveral && splits.rounded) {
#pragma unroll
    for (int i = 0; i < kRuns * kWidth; ++i) sums[i / kWidth].at[i % kWidth] = T(sums[i / kWidth].at[i % kWidth]);
  }
  return sums;
}

}  // namespace yoke::cuda
