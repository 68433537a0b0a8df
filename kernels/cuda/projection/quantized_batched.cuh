#pragma once
// How the batched kernels make WGMMA operands of codes.
#include "kernels/cuda/projection/batched.cuh"
#include "kernels/cuda/projection/lane_order.cuh"

namespace yoke::cuda {

inline constexpr int kRuns = 8;  // In a K tile.

// How a plan's codes lie, and how they are summed.
enum class Order : std::uint8_t { columns, lanes, lanes_in_parts };

template <class Body>
auto with_order(const Projection& projection, Body body) {
  using enum Order;
  if (projection.plan.cut == 0) return body(std::integral_constant<Order, columns>{});
  if (!projection.has_parts()) return body(std::integral_constant<Order, lanes>{});
  return body(std::integral_constant<Order, lanes_in_parts>{});
}

// A K tile's group words for one pair, spread over its four lanes. kGroupRuns runs share a word.
template <int kRun, int kGroupRuns>
struct Groups {
  static constexpr int kCount = kRuns / kGroupRuns;
  unsigned words[kCount / 2];

  // `row` is this lane's.
  __device__ static Groups load(const Weights& weights, const std::uint32_t* row, int k_tile) {
    Groups groups;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const unsigned column = (k_tile * kRuns + (2 * i + threadIdx.x % 4 / 2) * kGroupRuns) * kRun;
      groups.words[i] = __ldg(row + (min(column, weights.columns - 1) >> weights.group_shift));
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
      : work_(work),
        begin_(begin),
        end_(end),
        row_(row_in(work.first_pair())),
        next_(Groups<kRun, kGroupRuns>::load(work.weights, row_, begin)) {}

  __device__ Groups<kRun, kGroupRuns> take(int pass, int k_tile) {
    const auto groups = next_;
    if (++k_tile == end_) k_tile = begin_, row_ = row_in(pass + work_.pass_pairs);
    next_ = Groups<kRun, kGroupRuns>::load(work_.weights, row_, k_tile);
    return groups;
  }

 private:
  __device__ const std::uint32_t* row_in(int pass) const {
    const unsigned pairs = work_.output.pairs, row = min(pass + threadIdx.x / 4, pairs - 1) + threadIdx.x % 2 * pairs;
    return work_.weights.groups + row * work_.weights.group_count();
  }

  const BatchedWork& work_;
  const int begin_, end_;
  const std::uint32_t* row_;
  Groups<kRun, kGroupRuns> next_;
};

// The operands of a run whose codes lie in column order. The four lanes of a pair read the same codes, and each
// takes from eight the two that the tensor cores want of it.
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

// Where a thread's first vectors of its two rows lie in a K tile of codes, in bytes.
template <bool kLaneOrder>
__device__ uint2 own_code_offsets(const BatchedWork& work) {
  const unsigned pair = threadIdx.x / 4, low = pair * 128 + ((kLaneOrder ? threadIdx.x % 4 : 0) ^ pair % 8) * 16;
  return {kept(low), kept(low + work.pass_pairs * 128)};
}

// A thread's two rows of a K tile in shared memory. Their runs are expanded in order.
template <class T, int kRun, int kGroupRuns, bool kLaneOrder>
struct TileCodes {
  const void* tile;
  uint2 offsets;
  Groups<kRun, kGroupRuns> groups;
  uint4 low{}, high{};
  unsigned low_group = 0, high_group = 0;

  __device__ __forceinline__ void expand(int run, uint4* operands) {
    if (run % kGroupRuns == 0)
      low_group = groups.word(run / kGroupRuns, 0), high_group = groups.word(run / kGroupRuns, 1);
    if (!kLaneOrder || run % 4 == 0) {
      const auto at = [&](unsigned offset) {
        return *reinterpret_cast<const uint4*>(static_cast<const std::byte*>(tile) + (offset ^ 16 * run));
      };
      low = at(offsets.x), high = at(offsets.y);
    }
    if constexpr (kLaneOrder) {
      expand_words<T, kRun>(word_of(low, run % 4), word_of(high, run % 4), low_group, high_group, operands);
    } else {
      expand_run<T, kRun>(low, high, low_group, high_group, operands);
    }
  }
};

#if YOKE_WGMMA

// The sums of a pass that begins at K tile `begin`. WGMMAs add to `sums`, which after finish() is the result.
template <class T, int kRows, bool kParts>
class PassSums {
 public:
  float4 sums[kRows / 8] = {};

  __device__ PassSums(const BatchedWork& work, int pass, int begin) : work_(work), next_cut_(begin + work.part_tiles) {
    const auto* biases = kParts && blockIdx.y == 0 ? static_cast<const T*>(work.weights.bias) : nullptr;
    const int pair = min(pass + static_cast<int>(threadIdx.x) / 4, work.output.pairs - 1);
    const float2 bias = biases != nullptr ? float2{biases[pair], biases[pair + work.output.pairs]} : float2{};
#pragma unroll
    for (float4& sum : earlier_parts_) sum = {bias.x, bias.x, bias.y, bias.y};
    pin(sums);
  }

  // Before the first WGMMA of each K tile.
  __device__ __forceinline__ void begin_tile(int k_tile) {
    if (!kParts || k_tile != next_cut_) return;
    finish();
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) earlier_parts_[i] = sums[i], sums[i] = {};
    pin(sums);
    next_cut_ += work_.part_tiles;
  }

  __device__ __forceinline__ void finish() {
    wgmma_wait<0>();
    pin(sums);
#pragma unroll
    for (int i = 0; kParts && i < kRows / 8; ++i) {
      const float4 before = earlier_parts_[i];
      sums[i] = {before.x + sums[i].x, before.y + sums[i].y, before.z + sums[i].z, before.w + sums[i].w};
    }
  }

 private:
  const BatchedWork& work_;
  int next_cut_;
  float4 earlier_parts_[kRows / 8];
};

#endif

}  // namespace yoke::cuda
