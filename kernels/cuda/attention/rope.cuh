#pragma once
// What the fused and the separate RoPE share. Heads are numbered queries first, then keys, then values.
#include "kernels/cuda/attention/rope.h"
#include "kernels/cuda/device.cuh"

namespace yoke::cuda {

// (cosine, sine), scaled. Whole turns are removed in double precision, as angles reach a million radians.
__device__ inline float2 rotation(const RopeArgs& rope, int position, int pair) {
  const double turns = static_cast<float>(position) * rope.frequencies[pair] * 0.15915494309189533577;
  float2 result;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &result.y, &result.x);
  return {result.x * rope.scale, result.y * rope.scale};
}

// Spelled out, so that it rounds alike wherever it is compiled.
__device__ inline float2 rotate(float2 pair, float2 by) {
  return {fmaf(pair.x, by.x, -__fmul_rn(pair.y, by.y)), fmaf(pair.y, by.x, __fmul_rn(pair.x, by.y))};
}

__device__ inline bool is_value_head(const HeadLayout& heads, int head) {
  return head >= heads.query_heads + heads.kv_heads;
}

// Null for the keys and values of a row that only fills the bucket.
template <class T>
__device__ inline T* head_destination(const RopeArgs& rope, int row, const RowInfo& info, int head) {
  const HeadLayout& heads = rope.heads;
  if (head < heads.query_heads) return row_of<T>(rope.queries, row) + head * heads.head_dim;
  if (info.page < 0) return nullptr;
  const int is_value = is_value_head(heads, head);
  const int kv_head = head - heads.query_heads - is_value * heads.kv_heads;
  const std::size_t tile = (static_cast<std::size_t>(info.page) * heads.kv_heads + kv_head) * 2 + is_value;
  return static_cast<T*>(rope.cache) + (tile * kPageTokens + info.position % kPageTokens) * heads.head_dim;
}

}  // namespace yoke::cuda
