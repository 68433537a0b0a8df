#pragma once
// The CUDA back end's scratch memory. It needs no CUDA, so that a plan can be made anywhere.
#include <algorithm>
#include <cstddef>

#include "runtime/backend/backend.h"

namespace yoke {

inline constexpr std::size_t kBlasWorkspaceBytes = std::size_t{32} << 20;
// Int4 weights are expanded this much at a time for large batches.
inline constexpr std::size_t kDequantizedBytes = std::size_t{128} << 20;

// Elements in a row of the widest projection that is stored before use.
constexpr int widest_projection(const LocalShape& shape) {
  const int head_dim = shape.heads.head_dim;
  return std::max(
      {2 * padded_width(shape.ffn), padded_width(shape.hidden),
       padded_width(shape.heads.query_heads * head_dim) + 2 * padded_width(shape.heads.kv_heads * head_dim)});
}

// What Backend::prepare() and the first int4 matrix take, with an allowance for the small buffers.
constexpr std::size_t cuda_scratch_bytes(const LocalShape& shape, int ranks, bool int4) {
  constexpr std::size_t kSmallBuffers = std::size_t{64} << 20;
  const std::size_t rows = shape.limits.rows;
  const std::size_t logits = sizeof(float) * shape.limits.sequences * ranks * vocabulary_shard(shape.vocabulary, ranks);
  return rows * widest_projection(shape) * size_of(shape.dtype) + logits + kBlasWorkspaceBytes + kSmallBuffers +
         (int4 ? kDequantizedBytes : 0);
}

}  // namespace yoke
