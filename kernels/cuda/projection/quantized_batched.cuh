#pragma once
// How the batched kernels make WGMMA operands of codes.
#include "kernels/cuda/projection/batched.cuh"
#include "kernels/cuda/projection/quantized.cuh"

namespace yoke::cuda {

inline constexpr int kRuns = 8;  // In a K tile. A run is one vector of codes: kRun columns, 32 of int4 or 16 of FP8.

// A K tile's group words for one pair, spread over its four lanes. kGroupRuns runs share a word.
template <int kRun, int kGroupRuns>
struct Groups {
  static constexpr int kCount = kRuns / kGroupRuns;
  unsigned words[kCount / 2];

  __device__ static Groups load(const Weights& weights, int pair, int k_tile) {
    const int count = weights.group_count(), lane = threadIdx.x % 4;
    const std::uint32_t* row = weights.groups + (pair + lane % 2 * (weights.rows / 2)) * count;
    Groups groups;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int column = (k_tile * kRuns + (2 * i + lane / 2) * kGroupRuns) * kRun;
      groups.words[i] = __ldg(row + min(column >> weights.group_shift, count - 1));
    }
    return groups;
  }

  __device__ unsigned word(int group, int half) const {
    return __shfl_sync(kAllLanes, words[group / 2], group % 2 * 2 + half, 4);
  }
};

// The two operands of a pair's runs of int4 codes. The four lanes of a pair read the same codes, and each takes from a
// word the two that the tensor cores want of it.
template <class T>
__device__ __forceinline__ void expand_run(uint4 low, uint4 high, unsigned low_group, unsigned high_group,
                                           uint4* operands) {
  const auto own = [](unsigned codes, unsigned group) {
    return expand_codes<T>(codes >> threadIdx.x % 4 * 4, group).x;
  };
  operands[0] = {own(low.x, low_group), own(high.x, high_group), own(low.y, low_group), own(high.y, high_group)};
  operands[1] = {own(low.z, low_group), own(high.z, high_group), own(low.w, low_group), own(high.w, high_group)};
}

}  // namespace yoke::cuda
