#pragma once
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/device.cuh"

namespace yoke::cuda {

// Stands for the maximum of no scores. It is finite, so that the difference of two such is not NaN.
inline constexpr float kNoScore = -1e30F;

// [2, kPageTokens, head_dim]: the keys, then the values.
template <class T>
__device__ inline const T* page_of(const AttentionArgs& args, int page, int kv_head, int head_dim) {
  return static_cast<const T*>(args.cache) +
         (static_cast<std::size_t>(page) * args.heads.kv_heads + kv_head) * 2 * kPageTokens * head_dim;
}

__device__ inline int kv_head_of(const HeadLayout& heads, int query_head) {
  return (query_head + heads.group_offset) / heads.group_size;
}

// The query heads of block `index` of the `blocks` that decode_blocks_per_part() counts. There may be none.
struct DecodeHeads {
  int kv_head, first, count;

  __device__ DecodeHeads(const HeadLayout& layout, int index, int blocks) {
    const int blocks_per_group = blocks / layout.kv_heads;
    kv_head = index / blocks_per_group;
    const int group_begin = kv_head * layout.group_size - layout.group_offset;
    const int begin = group_begin + index % blocks_per_group * kDecodeHeads;
    first = max(begin, 0);
    count = min(min(begin + kDecodeHeads, group_begin + layout.group_size), layout.query_heads) - first;
  }
};

// In base 2, like the scores.
__device__ inline float sink_of(const AttentionArgs& args, int head) {
  return args.sinks != nullptr ? args.sinks[head] * 1.44269504F : -INFINITY;
}

// Normalizes weights 2^(score - top), whose sum is `total`.
__device__ inline float softmax_scale(float top, float total, float sink) {
  return 1 / (total + fast_exp2(sink - top));
}

__device__ inline int first_visible(const AttentionArgs& args, int position) {
  return args.window > 0 ? max(position + 1 - args.window, 0) : 0;
}

}  // namespace yoke::cuda
