#include "runtime/backend/cuda_sizes.h"

#include <algorithm>

#include "kernels/cuda/experts/plan.h"
#include "kernels/cuda/limits.h"
#include "kernels/cuda/projection/plan.h"
#include "runtime/backend/sizes.h"

namespace yoke {
namespace cuda {

std::size_t head_bytes(const LocalShape& shape, const HeadLayout& heads) {
  return size_of(shape.dtype) * shape.limits.rows * padded_width(heads.query_heads * heads.head_dim);
}

BufferBytes::BufferBytes(const LocalShape& shape, int tensor_ranks) {
  const auto rows_of = [&](int columns) { return size_of(shape.dtype) * shape.limits.rows * padded_width(columns); };
  normed = rows_of(shape.hidden);
  residual = 2 * normed;

  gated = rows_of(shape.ffn);
  // Each of up to six parts is padded.
  const auto parts_of = [&](int columns) { return rows_of(columns + 6 * kWeightRowAlignment); };
  projected =
      std::max({2 * gated, normed, parts_of(qkv_width(shape.heads, shape.gated_queries)),
                parts_of(qkv_width(shape.window_heads, shape.gated_queries)), parts_of(delta_width(shape.delta))});
  // Under joins, a rank's own logits lie apart from the joined ones.
  logits = sizeof(float) * shape.limits.sequences * (tensor_ranks + (shape.joins ? 1 : 0)) *
           round_up(vocabulary_shard(shape.vocabulary, tensor_ranks), kWeightRowAlignment);
  per_expert = 2 * rows_of(shape.experts.count);
  partial_sums = std::max(kPartialSumBytes, is_invariant(shape) ? kRouterSplits * per_expert : 0);
  expert_gated = shape.experts.per_token * rows_of(shape.experts.ffn);
  expert_outputs = shape.experts.per_token * normed;
  joined = shape.joins
               ? std::max(rows_of(shape.joins->widest), shape.experts.per_token * rows_of(shape.expert_down_inputs()))
               : 0;
  own_update = shape.joins ? rows_of(shape.joins->own_hidden) : 0;
  branches = shape.experts.count > 0 && shape.ffn > 0 ? 2 * normed : 0;
  delta_output = rows_of(shape.delta.value_heads * shape.delta.value_dim);
  delta_records = rows_of(shape.delta.value_heads * kDeltaRecord);
}

namespace {

std::size_t matrix_bytes(const MatrixShape& shape, DType /*dtype*/) {
  const std::size_t columns = padded_width(shape.columns);
  const std::size_t groups = shape.group_size > 0 ? ceil_div<std::size_t>(columns, shape.group_size) : 1;
  return shape.rows * (columns * bits_of(shape.format) / 8 + (shape.format == WeightFormat::dense ? 0 : 4 * groups));
}

std::size_t expert_down_bytes(const MatrixShape& shape, DType /*dtype*/) {
  return ExpertLayout::of(shape.format, shape.group_size, shape.rows, shape.columns).bytes();
}

// Gate and up are the halves of one matrix.
std::size_t expert_gate_bytes(const MatrixShape& shape, DType /*dtype*/) {
  return ExpertLayout::of(shape.format, shape.group_size, 2 * shape.rows, shape.columns).bytes() / 2;
}

// Scattered int4 columns are gathered, and FP8 weights meet quantized inputs unless the plans are invariant.
std::size_t input_copy_bytes(const MatrixSource& part, const LocalShape& shape) {
  const std::size_t rows = shape.limits.rows;
  const auto* int4 = std::get_if<Int4Source>(&part.values);
  if (int4 != nullptr && !int4->input_of_column.empty())
    return rows * size_of(shape.dtype) * padded_width(int4->stored_columns);
  return part.shape.format == WeightFormat::fp8 && !is_invariant(shape) ? rows * padded_width(part.shape.columns) : 0;
}

std::size_t executor_bytes(const LocalShape& shape, int tensor_ranks) {
  constexpr std::size_t kSmallBuffers = std::size_t{48} << 20;
  const BufferBytes bytes(shape, tensor_ranks);
  const std::size_t heads =
      head_bytes(shape, shape.heads) + (shape.window_heads != shape.heads ? head_bytes(shape, shape.window_heads) : 0);
  const std::size_t only_if_invariant = tensor_ranks > 1 ? kGatheredBytes : 0;
  const std::size_t only_if_free = kBlasWorkspaceBytes + (shape.quantized ? kDequantizedBytes : 0);
  return bytes.residual + bytes.normed + (shape.gated_queries ? 3 : 2) * heads + bytes.branches + bytes.delta_output +
         bytes.delta_records + bytes.gated + bytes.projected + bytes.logits + 2 * bytes.per_expert +
         bytes.expert_gated + bytes.expert_outputs + bytes.joined + bytes.own_update + bytes.partial_sums +
         kSmallBuffers + (is_invariant(shape) ? only_if_invariant : only_if_free);
}

}  // namespace
}  // namespace cuda

BackendSizes cuda_sizes() {
  return {.matrix = cuda::matrix_bytes,
          .expert_gate = cuda::expert_gate_bytes,
          .expert_down = cuda::expert_down_bytes,
          .input_copy = cuda::input_copy_bytes,
          .executor = cuda::executor_bytes};
}

}  // namespace yoke
