#pragma once
// Pages of a 16-bit cache, as TMA brings them into shared memory.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/tma.cuh"

namespace yoke::cuda {

// Half of a page's keys or values: [panels][8 tokens][8 swizzled vectors]. The halves are one run, so that one copy
// brings both.
template <int kDim>
using TokenGroup = uint4[kDim / 64][8][8];

inline CUtensorMap make_cache_map(const void* cache, int head_dim) {
  const std::size_t token_bytes = 2 * head_dim;
  const int panels = head_dim / 64;
  return make_tensor_map(cache, {{{INT32_MAX, token_bytes, 8}, {panels, 128, panels}, {2, 8 * token_bytes, 2}}});
}

// Where a copy begins on that map's first axis.
__device__ inline int cache_row(const HeadLayout& heads, int page, int kv_head, int is_value) {
  return ((page * heads.kv_heads + kv_head) * 2 + is_value) * kPageTokens;
}

}  // namespace yoke::cuda
