#pragma once
#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/step.h"

namespace yoke::cpu {

// One sequence's view of a layer's cache. For each KV head a page holds keys [head_dim, kPageTokens] and then values
// [kPageTokens, head_dim], so that both of attention's products run along vectors.
struct KvPages {
  void* data;
  DType dtype;
  HeadLayout heads;
  const std::int32_t* table;

  // Element offsets of the blocks that hold `position`.
  [[nodiscard]] std::ptrdiff_t keys(int kv_head, int position) const {
    return (std::ptrdiff_t{table[position / kPageTokens]} * heads.kv_heads + kv_head) * 2 * block_size();
  }
  [[nodiscard]] std::ptrdiff_t values(int kv_head, int position) const {
    return keys(kv_head, position) + block_size();
  }
  [[nodiscard]] std::ptrdiff_t block_size() const { return std::ptrdiff_t{heads.head_dim} * kPageTokens; }
};

}  // namespace yoke::cpu
