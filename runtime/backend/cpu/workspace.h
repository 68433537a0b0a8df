#pragma once
#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/cpu/linear.h"
#include "runtime/backend/cpu/memory.h"
#include "runtime/backend/local_shape.h"

namespace yoke::cpu {

// Requests answered in one pass over the head. It bounds the memory for logits.
inline constexpr int kSampleBatch = 8 * kTileRows;

// One model's activations and scratch memory, in float32.
struct Workspace {
  LocalShape shape;
  int tensor_ranks;
  bool allocates = true;  // Otherwise it only counts its bytes, for a memory plan.

  std::size_t bytes = 0;
  std::vector<Buffer> buffers;
  int rows = shape.limits.rows;
  int shard = vocabulary_shard(shape.vocabulary, tensor_ranks);
  int query_width = std::max(shape.heads.query_heads * shape.heads.head_dim,
                             shape.window_heads.query_heads* shape.window_heads.head_dim);
  int widest = std::max({shape.hidden, qkv_width(shape.heads, shape.gated_queries),
                         qkv_width(shape.window_heads, shape.gated_queries), delta_width(shape.delta), 2 * shape.ffn,
                         2 * shape.experts.ffn, shape.experts.count});

  Tensor residual = take(rows, shape.hidden);
  Tensor normed = take(rows, shape.hidden);
  // Layers of different widths share these three.
  Tensor queries = take(rows, query_width);
  Tensor gates = take(shape.gated_queries ? rows : 0, query_width);
  Tensor attended = take(rows, std::max(query_width, shape.delta.value_heads* shape.delta.value_dim));
  Tensor gated = take(rows, shape.ffn);
  // Of the last projection. A gate reads whole vectors, past its last row.
  Tensor products = take(rows + 1, widest);
  // Expert by expert: their inputs, and then their outputs.
  Tensor expert_rows = take(rows * shape.experts.per_token, shape.hidden);
  Tensor expert_gated = take(rows * shape.experts.per_token, shape.experts.ffn);
  Tensor expert_inputs = take(shape.experts.count > 0 ? rows : 0, shape.hidden);  // Where they have their own norm.
  Tensor expert_sums = take(expert_inputs.rows, shape.hidden);
  // Whether a sum over ranks goes through `exact_sums`. Two ranks' values have only one order.
  bool sums_exactly = shape.deterministic == Determinism::batch && tensor_ranks > 2;
  // [rows, hidden] float64, unpadded
  double* exact_sums = static_cast<double*>(take(sums_exactly ? rows : 0, 2 * shape.hidden).data);
  Tensor joined =
      shape.joins
          ? take(rows, std::max(shape.joins->widest, shape.experts.per_token* padded_width(shape.expert_down_inputs())))
          : Tensor{};
  Tensor sampled_rows = take(kSampleBatch, shape.hidden);
  Tensor shard_logits = take(kSampleBatch, shard);
  Tensor gathered_logits = take(tensor_ranks * kSampleBatch, shard);
  Tensor sample_scratch = take(kSampleBatch, 3 * tensor_ranks * shard);

  Tensor take(int count, int columns) {
    Tensor tensor{.rows = count, .columns = columns};
    bytes += tensor.bytes();
    if (allocates) tensor.data = buffers.emplace_back(allocate(tensor.bytes())).get();
    return tensor;
  }
};

}  // namespace yoke::cpu
