#include "runtime/model/footprint.h"

#include <algorithm>

#include "runtime/model/weights.h"

namespace yoke {
namespace {

// The values and scales alone, without any back end's padding.
std::size_t bare_bytes(const MatrixShape& shape, DType dtype) {
  const std::size_t values = static_cast<std::size_t>(shape.rows) * shape.columns;
  if (shape.format == WeightFormat::dense) return values * size_of(dtype);
  const std::size_t groups = shape.group_size > 0 ? values / shape.group_size : shape.rows;
  return values * bits_of(shape.format) / 8 + groups * (shape.format == WeightFormat::mxfp4 ? 1 : 4);
}

// With the columns that an int4 source pads its groups with.
MatrixShape stored_shape(const MatrixSource& source) {
  MatrixShape shape = source.shape;
  if (const auto* int4 = std::get_if<Int4Source>(&source.values)) shape.columns = int4->stored_columns;
  return shape;
}

}  // namespace

Footprint footprint(const ModelConfig& config, const Shard& shard, const LocalShape& shape, const ShardSources& sources,
                    const BackendSizes& sizes) {
  Footprint sum{.scratch = sizes.executor(shape, shard.tensor_ranks)};
  std::size_t input_copy = 0;
  const auto dtype_of = [&](const MatrixSource& part) {
    const auto* dense = std::get_if<DenseSource>(&part.values);
    return shape.dtype != DType::float32 ? shape.dtype : dense != nullptr ? dense->dtype : config.dtype;
  };
  // Counts it, and returns the bytes that using it reads.
  const auto add_matrix = [&](const MatrixSource& part, auto size) {
    const DType dtype = dtype_of(part);
    sum.weights += size(stored_shape(part), dtype) + part.bias.size() * sizeof(float);
    return bare_bytes(part.shape, dtype);
  };
  const auto add = [&](const WeightSource& source, bool read) {
    if (const auto* values = std::get_if<std::vector<float>>(&source)) {
      sum.weights += values->size() * sizeof(float);
      sum.weights_read_per_step += values->size() * sizeof(float);
    } else if (const auto* parts = std::get_if<std::vector<MatrixSource>>(&source)) {
      for (const MatrixSource& part : *parts) {
        sum.weights_read_per_step += add_matrix(part, sizes.matrix) * (read ? 1 : 0);
        input_copy = std::max(input_copy, sizes.input_copy(part, shape));
      }
    } else {
      ++sum.expert_layers;
      for (const auto& [gate, up, down] : std::get<std::vector<ExpertSource>>(source)) {
        sum.expert = add_matrix(gate, sizes.expert_gate) + add_matrix(up, sizes.expert_gate) +
                     add_matrix(down, sizes.expert_down);
      }
    }
  };
  const bool embedding_is_head = shard.last_stage() && !sources.outside.contains("head");
  for (const auto& [role, source] : sources.outside) add(source, role != "embedding" || embedding_is_head);
  for (int i = 0; i < shard.layers.size(); ++i) {
    for (const auto& [role, source] : sources.layers[i]) add(source, true);
    const LayerConfig& layer = config.layers[shard.layers.begin + i];
    if (layer.keys_are_values) {  // Loaded twice, but the model has it once.
      const MatrixSource& values = std::get<std::vector<MatrixSource>>(sources.layers[i].at("qkv")).back();
      sum.weights_read_per_step -= bare_bytes(values.shape, dtype_of(values));
    }
    if (layer.delta) sum.state_slot += delta_state_bytes(shape.delta);
    if (!layer.attention) continue;
    const std::size_t page = kv_page_bytes(layer.window > 0 ? shape.window_heads : shape.heads, shape.kv_dtype);
    sum.kv_page += page;
    if (layer.window > 0) sum.windowed_kv_page += page;
  }
  sum.scratch += input_copy;
  return sum;
}

}  // namespace yoke
