#include "runtime/model/footprint.h"

#include <algorithm>

#include "runtime/backend/cuda_footprint.h"
#include "runtime/model/int4.h"
#include "runtime/model/tensor_table.h"

namespace yoke {
namespace {

// A scale and a zero point.
constexpr std::size_t kCudaGroupBytes = 4;
constexpr std::size_t kCpuGroupBytes = 8;

std::size_t int4_row_bytes(const ModelConfig& config, const Quantization& quantization, Axis axis, Range columns,
                           bool cuda) {
  int stored = columns.size();
  int group_size = stored_group_size(quantization, columns.begin);
  const int all = whole_size(config, axis);
  if (quantization.act_order && axis == Axis::queries && stored < all) {
    // A rank's heads hold a few inputs of every group, and each such run is padded to 32: by half of that on average.
    const int groups = ceil_div(all, quantization.group_size);
    group_size = 32;
    stored = std::max(stored + groups * group_size / 2, std::min(groups, stored) * group_size);
  }
  stored = padded_width(stored);
  return stored / 2 + stored / group_size * (cuda ? kCudaGroupBytes : kCpuGroupBytes);
}

std::size_t activation_bytes(const LocalShape& shape, bool cuda) {
  const DType dtype = cuda ? shape.dtype : DType::float32;
  const auto bytes = [&](DType type, int columns) { return Tensor{nullptr, type, shape.limits.rows, columns}.bytes(); };
  return bytes(DType::float32, shape.hidden) + bytes(dtype, shape.hidden) +
         2 * bytes(dtype, shape.heads.query_heads * shape.heads.head_dim) + bytes(dtype, shape.ffn);
}

}  // namespace

Footprint footprint(const ModelConfig& config, const Shard& shard, DType dtype, const StepLimits& limits, bool cuda) {
  const std::size_t dense_size = cuda ? size_of(dtype) : std::min(size_of(dtype), size_of(config.dtype));
  const auto bytes = [&](const TensorSpec& spec, bool padded) -> std::size_t {
    const std::size_t rows = slice_of(config, shard, spec.rows).size();
    const Range columns = slice_of(config, shard, spec.columns);
    if (!spec.present_in(config)) return 0;
    if (spec.is_vector()) return rows * sizeof(float);
    const std::size_t row_bytes = config.quantization && spec.is_int4(config)
                                      ? int4_row_bytes(config, *config.quantization, spec.columns, columns, cuda)
                                      : (padded ? padded_width(columns.size()) : columns.size()) * dense_size;
    return rows * (row_bytes + (spec.has_bias(config) ? sizeof(float) : 0));
  };

  const auto used_by_every_step = [&](bool padded) {
    std::size_t sum = bytes(kFinalNorm, padded) + (shard.last_stage() ? bytes(kHead, padded) : 0);
    for (const TensorSpec& spec : kLayerTensors) sum += bytes(spec, padded) * shard.layers.size();
    return sum;
  };
  const bool own_embedding = shard.first_stage() && !(shard.last_stage() && config.tied_embeddings);
  const LocalShape shape = local_shape(config, shard, dtype, limits);
  return {.weights = used_by_every_step(true) + (own_embedding ? bytes(kEmbedding, true) : 0),
          .weights_read_per_step = used_by_every_step(false),
          .scratch = activation_bytes(shape, cuda) +
                     (cuda ? cuda_scratch_bytes(shape, shard.tensor_ranks, config.quantization.has_value()) : 0),
          .kv_page = kv_page_bytes(shape.heads, dtype) * shard.layers.size()};
}

}  // namespace yoke
