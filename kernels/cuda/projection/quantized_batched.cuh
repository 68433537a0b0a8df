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

// Loads a thread's group words one K tile before their use, as the block walks K tiles [begin, end) of each pass.
template <int kRun, int kGroupRuns>
class GroupLookahead {
 public:
  __device__ GroupLookahead(const BatchedWork& work, int begin, int end)
      : work_(work), begin_(begin), end_(end), next_(load(work.first_pair(), begin)) {}

  __device__ Groups<kRun, kGroupRuns> take(int pass, int k_tile) {
    const auto groups = next_;
    next_ = k_tile + 1 < end_ ? load(pass, k_tile + 1) : load(pass + work_.pass_pairs, begin_);
    return groups;
  }

 private:
  __device__ Groups<kRun, kGroupRuns> load(int pass, int k_tile) const {
    const int own_pair = threadIdx.x / 4;
    return Groups<kRun, kGroupRuns>::load(work_.weights, min(pass + own_pair, work_.weights.rows / 2 - 1), k_tile);
  }

  const BatchedWork& work_;
  const int begin_, end_;
  Groups<kRun, kGroupRuns> next_;
};

// The operands of a pair's runs: two of int4 codes, or one of FP8. The four lanes of a pair read the same codes, and
// each takes from eight the two that the tensor cores want of it.
template <class T, int kRun>
__device__ __forceinline__ void expand_run(uint4 low, uint4 high, unsigned low_group, unsigned high_group,
                                           uint4* operands) {
  const int t = threadIdx.x % 4;
  if constexpr (kRun == 32) {
    const auto own = [&](unsigned codes, unsigned group) { return expand_codes<T>(codes >> 4 * t, group).x; };
    operands[0] = {own(low.x, low_group), own(high.x, high_group), own(low.y, low_group), own(high.y, high_group)};
    operands[1] = {own(low.z, low_group), own(high.z, high_group), own(low.w, low_group), own(high.w, high_group)};
  } else {
    const auto own = [&](unsigned first, unsigned second, unsigned group) {
      return expand_e4m3<T>(first, second, e4m3_selector(2 * t, 2 * t + 1), e4m3_factor<T>(__uint_as_float(group)));
    };
    operands[0] = {own(low.x, low.y, low_group), own(high.x, high.y, high_group), own(low.z, low.w, low_group),
                   own(high.z, high.w, high_group)};
  }
}

}  // namespace yoke::cuda
