#pragma once
#include "kernels/cpu/kv_pages.h"

namespace yoke::cpu {

// One token's projection, on its way to attention.
struct RopeArguments {
  float* qkv;  // [query_heads + 2 * kv_heads, head_dim], which is overwritten
  int position;
  const float* frequencies;  // [head_dim / 2]
  float scale;
  const float* query_norm;  // [head_dim] or null
  const float* key_norm;
  float epsilon;
  float* queries;  // [query_heads, head_dim]
  KvPages cache;
};

void rotate_and_cache(const RopeArguments& token);

}  // namespace yoke::cpu
