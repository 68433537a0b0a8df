#include "runtime/model/weights.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numeric>

#include "kernels/noise.h"
#include "runtime/model/int4.h"
#include "runtime/model/tensor_table.h"

namespace yoke {
namespace {

std::vector<int> enumerate(Range range) {
  std::vector<int> indices(range.size());
  std::iota(indices.begin(), indices.end(), range.begin);
  return indices;
}

// Loads a rank's slices of the tensors of one layer, or of those outside the layers.
class Loader {
 public:
  Loader(const ModelConfig& config, const Shard& shard, const Checkpoint* checkpoint, Backend& backend, int layer)
      : config_(config), shard_(shard), checkpoint_(checkpoint), backend_(backend), layer_(layer) {
    if (checkpoint == nullptr || !config.quantization || layer == kNoLayer) return;
    // The order of FFN channels is free as long as gate, up and down agree. Sorted by down's groups, an act-order
    // model needs no gather there, and ranks still split on group edges.
    const std::vector<int> groups =
        read_groups(*checkpoint, *config.quantization, module_name(kDown, layer), config.ffn);
    std::vector<int> order = enumerate({0, config.ffn});
    std::ranges::stable_sort(order, {}, [&](int channel) { return groups[channel]; });
    ffn_channels_.assign(order.begin() + shard.ffn.begin, order.begin() + shard.ffn.end);
  }

  [[nodiscard]] Buffer upload(const std::vector<float>& values) const {
    Buffer buffer = backend_.allocate_zeroed(padded_width(static_cast<int>(values.size())) * sizeof(float));
    backend_.write(buffer.get(), std::as_bytes(std::span(values)));
    return buffer;
  }

  [[nodiscard]] Buffer norm(const TensorSpec& spec) const {
    return spec.present_in(config_) ? upload(row_values(spec, ".weight", 1)) : nullptr;
  }

  [[nodiscard]] std::unique_ptr<Matrix> matrix(std::initializer_list<TensorSpec> specs) const {
    std::vector<MatrixSource> parts;
    std::vector<float> bias;
    for (const TensorSpec& spec : specs) {
      parts.push_back(source(spec));
      // Where the ranks' products are summed, one of them adds the bias.
      if (spec.has_bias(config_) && (spec.columns == Axis::hidden || shard_.tensor_rank == 0)) {
        const std::vector<float> values = row_values(spec, ".bias", 0.01F);
        bias.insert(bias.end(), values.begin(), values.end());
      }
    }
    return backend_.load_matrix(std::move(parts), bias);
  }

 private:
  [[nodiscard]] std::vector<int> indices(Axis axis) const {
    return axis == Axis::ffn && !ffn_channels_.empty() ? ffn_channels_ : enumerate(slice_of(config_, shard_, axis));
  }

  // A norm's weight or a matrix's bias. Without a checkpoint, every value is `stand_in`.
  [[nodiscard]] std::vector<float> row_values(const TensorSpec& spec, const char* suffix, float stand_in) const {
    const std::vector<int> rows = indices(spec.rows);
    std::vector<float> values(rows.size(), stand_in);
    if (checkpoint_ != nullptr) {
      const std::vector<float> all =
          checkpoint_->at(module_name(spec, layer_) + suffix).read_floats(0, 1, 0, whole_size(config_, spec.rows));
      std::ranges::transform(rows, values.begin(), [&](int row) { return all[row]; });
    }
    return values;
  }

  [[nodiscard]] MatrixSource source(const TensorSpec& spec) const {
    const std::string module = module_name(spec, layer_);
    const Range rows = slice_of(config_, shard_, spec.rows);
    const Range columns = slice_of(config_, shard_, spec.columns);
    if (checkpoint_ == nullptr) return {rows.size(), columns.size(), random_source(spec, module, rows, columns)};
    if (config_.quantization && spec.is_int4(config_)) {
      return {rows.size(), columns.size(),
              int4_source(*checkpoint_, *config_.quantization, module, indices(spec.rows), indices(spec.columns),
                          whole_size(config_, spec.columns))};
    }
    const StoredTensor& tensor = checkpoint_->at(module + ".weight");
    const std::size_t size = size_of(tensor.float_type());
    const auto read_rows = [=](int first_row, int count, std::byte* out) {
      tensor.read_block(tensor.shape.back() * size, rows.begin + first_row, count, columns.begin * size,
                        columns.size() * size, out);
    };
    return {rows.size(), columns.size(), DenseSource{tensor.float_type(), read_rows}};
  }

  // Every projection keeps the size of its input, so the residual grows only as the root of the depth.
  [[nodiscard]] RandomSource random_source(const TensorSpec& spec, const std::string& module, Range rows,
                                           Range columns) const {
    std::uint64_t seed = random_bits(mix_bits(rows.begin), columns.begin);
    for (const char letter : module) seed = random_bits(seed, static_cast<unsigned char>(letter));
    const bool int4 = config_.quantization && spec.is_int4(config_);
    return {.seed = seed,
            .deviation = 1 / std::sqrt(static_cast<float>(whole_size(config_, spec.columns))),
            .int4_group_size = int4 ? stored_group_size(*config_.quantization, columns.begin) : 0};
  }

  const ModelConfig& config_;
  const Shard& shard_;
  const Checkpoint* checkpoint_;
  Backend& backend_;
  int layer_;
  std::vector<int> ffn_channels_;  // Of an int4 checkpoint.
};

void load_layer(const Loader& loader, LayerWeights& layer) {
  layer.attention_norm = loader.norm(kAttentionNorm);
  layer.qkv = loader.matrix({kQuery, kKey, kValue});
  layer.query_norm = loader.norm(kQueryNorm);
  layer.key_norm = loader.norm(kKeyNorm);
  layer.output = loader.matrix({kOutput});
  layer.ffn_norm = loader.norm(kFfnNorm);
  layer.gate_up = loader.matrix({kGate, kUp});
  layer.down = loader.matrix({kDown});
}

}  // namespace

void load_weights(const ModelConfig& config, const Shard& shard, const Checkpoint* checkpoint, Backend& backend,
                  Weights& weights) {
  const Loader outside(config, shard, checkpoint, backend, kNoLayer);
  weights.frequencies = outside.upload(config.rope.frequencies);
  weights.final_norm = outside.norm(kFinalNorm);
  if (shard.first_stage()) weights.embedding = outside.matrix({kEmbedding});
  if (shard.last_stage()) {
    const bool tied = checkpoint != nullptr ? checkpoint->find("lm_head.weight") == nullptr : config.tied_embeddings;
    weights.head = tied && weights.embedding ? weights.embedding : outside.matrix({tied ? kEmbedding : kHead});
  }
  for (int layer = shard.layers.begin; layer < shard.layers.end; ++layer) {
    load_layer(Loader(config, shard, checkpoint, backend, layer), weights.layers.emplace_back());
  }
}

}  // namespace yoke
