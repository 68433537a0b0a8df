#include "runtime/model/weights.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/convert.h"
#include "kernels/noise.h"
#include "runtime/base/strings.h"
#include "runtime/model/int4.h"
#include "runtime/model/slices.h"

namespace yoke {
namespace {

template <class Parts>
Parts& parts_of(WeightSources& sources, std::string_view role) {
  return std::get<Parts>(sources.try_emplace(role, Parts()).first->second);
}

// Finds a rank's slices of the tensors of one layer, or of those outside the layers.
class Slicer {
 public:
  Slicer(const ModelConfig& config, const Shard& shard, const Checkpoint* checkpoint)
      : config_(config), shard_(shard), checkpoint_(checkpoint) {}

  // The order of FFN channels is free as long as gate, up and down agree. Sorted by down's groups, an act-order
  // model needs no gather there, and ranks still split on group edges.
  void order_channels(const std::vector<ModelTensor>& layer) {
    std::vector<int> groups;
    for (const ModelTensor& tensor : layer) {
      if (checkpoint_ == nullptr || (tensor.spec.rows != Axis::ffn && tensor.spec.columns != Axis::ffn)) continue;
      const StoredMatrix matrix = find_matrix(*checkpoint_, config_, tensor);
      if (!matrix.is_int4()) return;
      if (tensor.spec.columns == Axis::ffn) groups = read_groups(matrix);
    }
    if (std::ranges::is_sorted(groups)) return;
    channel_order_ = Selection{{0, config_.ffn}}.indices();
    std::ranges::stable_sort(channel_order_, {}, [&](int channel) { return groups[channel]; });
  }

  void add(const ModelTensor& tensor, std::string_view role, WeightSources& sources) const {
    const std::vector<bool> exempt = said_to_be_dense(tensor);
    const std::vector<Range> runs = slices_of(config_, shard_, tensor.spec.rows, tensor.windowed);
    if (tensor.spec.is_vector()) {
      sources[role] = vector(tensor, runs);
    } else if (tensor.spec.rows == Axis::one) {
      sources[role] = lone_row(tensor);
    } else if (!tensor.spec.is_expert()) {
      for (const Range rows : runs)
        parts_of<std::vector<MatrixSource>>(sources, role).push_back(matrix(tensor, rows, 0, exempt[0]));
    } else {
      auto& experts = parts_of<std::vector<ExpertSource>>(sources, role);
      experts.resize(shard_.experts.size());
      const auto part = tensor.spec.rows == Axis::hidden ? &ExpertSource::down
                        : tensor.spec.stacked_half == 0  ? &ExpertSource::gate
                                                         : &ExpertSource::up;
      for (int expert = shard_.experts.begin; expert < shard_.experts.end; ++expert)
        experts[expert - shard_.experts.begin].*part = matrix(tensor, runs[0], expert, exempt[expert]);
    }
  }

 private:
  // For each of its copies. The config's word counts only where there are no files.
  [[nodiscard]] std::vector<bool> said_to_be_dense(const ModelTensor& tensor) const {
    std::vector<bool> dense(tensor.copies);
    if (checkpoint_ != nullptr || !config_.quantization || !tensor.is_projection()) return dense;
    for (const std::string& name : split(tensor.spec.name, '|')) {
      if (config_.quantization->exempts(tensor.prefix + name)) dense.assign(tensor.copies, true);
      if (!tensor.spec.is_expert()) continue;
      for (const int expert : config_.quantization->exempt_experts(tensor.prefix + name)) {
        if (expert < tensor.copies) dense[expert] = true;
      }
    }
    return dense;
  }

  [[nodiscard]] std::vector<float> vector(const ModelTensor& tensor, const std::vector<Range>& runs) const {
    std::vector<float> values;
    for (const Range rows : runs) {
      const int count = rows.size() * tensor.columns;
      const std::vector<float> run =
          checkpoint_ == nullptr
              ? std::vector<float>(count, 1)
              : checkpoint_->at(tensor.name()).read_floats(0, 1, std::size_t(rows.begin) * tensor.columns, count);
      values.insert(values.end(), run.begin(), run.end());
    }
    if (checkpoint_ == nullptr) return values;
    for (float& value : values) {
      if (tensor.spec.fold == Fold::norm_offset) value += config_.norm_offset;
      if (tensor.spec.fold == Fold::exponential) value = std::exp(value);
      if (tensor.spec.fold == Fold::over_root_of_size) value /= std::sqrt(static_cast<float>(tensor.rows));
    }
    return values;
  }

  // A matrix with one output, which a back end takes as a vector.
  [[nodiscard]] std::vector<float> lone_row(const ModelTensor& tensor) const {
    std::vector<float> values(tensor.columns, 1 / static_cast<float>(tensor.columns));
    if (checkpoint_ == nullptr) return values;
    const auto source = std::get<DenseSource>(dense_matrix(find_matrix(*checkpoint_, config_, tensor)).values);
    std::vector<std::byte> stored(values.size() * size_of(source.dtype));
    source.read_rows(0, 1, stored.data());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = cpu::load_element(stored.data(), source.dtype, i);
    return values;
  }

  [[nodiscard]] Selection select(Axis axis, Range range) const {
    return {range, axis == Axis::ffn ? channel_order_ : std::vector<int>()};
  }

  [[nodiscard]] MatrixSource matrix(const ModelTensor& tensor, Range its_rows, int expert, bool exempt) const {
    const auto columns_of = [&](const Shard& shard) {
      return slices_of(config_, shard, tensor.spec.columns, tensor.windowed)[0];
    };
    if (!shard_.joins() || tensor.spec.rows != Axis::hidden)
      return slice(tensor, its_rows, columns_of(shard_), expert, exempt);
    MatrixSource source = slice(tensor, shard_.outputs, {0, tensor.columns}, expert, exempt);
    if (!tensor.spec.is_expert()) source.input_edges = edges_of(config_, shard_, columns_of);
    return source;
  }

  [[nodiscard]] MatrixSource slice(const ModelTensor& tensor, Range its_rows, Range its_columns, int expert,
                                   bool exempt) const {
    const Selection rows = select(tensor.spec.rows, its_rows);
    const Selection columns = select(tensor.spec.columns, its_columns);
    // Where the ranks' products are summed, one of them adds the bias.
    const bool biased = tensor.has_bias && columns.range.begin == 0;
    if (checkpoint_ == nullptr) {
      MatrixSource source = {exempt ? MatrixShape{rows.range.size(), columns.range.size()}
                                    : expected_shape(tensor, rows.range, columns.range),
                             random_values(tensor, expert, rows.range, columns.range)};
      if (biased) source.bias.assign(rows.range.size(), 0.01F);
      return source;
    }
    const StoredMatrix stored = find_matrix(*checkpoint_, config_, tensor, expert);
    const bool converted = tensor.is_projection() && config_.quantization && config_.quantization->while_loading;
    MatrixSource source = tensor.spec.rows == Axis::experts ? dense_matrix(stored)
                          : stored.is_int4()                ? int4_source(stored, rows, columns)
                          : converted                       ? quantize_slice(stored, rows.range, columns.range)
                                                            : slice_matrix(stored, rows.range, columns.range);
    if (biased) {
      const std::vector<float> all = stored.read_floats(*stored.bias, 1, {0, stored.rows});
      for (const int row : rows.indices()) source.bias.push_back(all[row]);
    }
    return source;
  }

  [[nodiscard]] MatrixShape expected_shape(const ModelTensor& tensor, Range rows, Range columns) const {
    const std::optional<Quantization>& scheme = config_.quantization;
    const MatrixShape dense{rows.size(), columns.size()};
    if (!scheme || !tensor.is_projection()) return dense;
    const WeightFormat format = scheme->weight_format();
    int group_size = aligned_group_size(scheme->group_size, scheme->group_size > 0 ? columns.begin : 0);
    if (format == WeightFormat::int4) group_size = std::max(group_size, 32);
    if (format == WeightFormat::fp8 && scheme->group_size == 0) group_size = 0;
    if (group_size % 32 != 0 || (format == WeightFormat::mxfp4 && columns.size() % 32 != 0)) return dense;
    return {rows.size(), columns.size(), format, group_size};
  }

  // Every projection keeps the size of its input, so the residual grows only as the root of the depth. Attention then
  // makes a sequence's tokens alike, and they would all choose the same experts, unless the embedding outweighs it.
  [[nodiscard]] RandomSource random_values(const ModelTensor& tensor, int expert, Range rows, Range columns) const {
    std::uint64_t seed = random_bits(mix_bits(rows.begin), columns.begin) + expert;
    for (const char letter : tensor.name()) seed = random_bits(seed, static_cast<unsigned char>(letter));
    const bool heavy = &tensor.spec == &kEmbedding && config_.experts.count > 0;
    const double variance = heavy ? config_.layer_count() / std::pow(config_.embedding_scale, 2) : 1.0 / tensor.columns;
    return {seed, static_cast<float>(std::sqrt(variance))};
  }

  const ModelConfig& config_;
  const Shard& shard_;
  const Checkpoint* checkpoint_;
  std::vector<int> channel_order_;  // Of an act-order FFN.
};

}  // namespace

ShardSources find_weights(const ModelConfig& config, const Shard& shard, const Checkpoint* checkpoint) {
  const Slicer outside(config, shard, checkpoint);
  ShardSources sources;
  outside.add({config, kFinalNorm}, kFinalNorm.role, sources.outside);
  for (float& weight : std::get<std::vector<float>>(sources.outside[kFinalNorm.role])) weight *= config.logit_scale;
  if (shard.first_stage()) outside.add({config, kEmbedding}, kEmbedding.role, sources.outside);
  if (shard.last_stage()) {
    // As in transformers, a tied head that differs is used after all.
    const bool stored = checkpoint != nullptr ? checkpoint->has_prefix("lm_head.") : !config.tied_embeddings;
    const bool shared = shard.first_stage() && config.tied_embeddings &&
                        (!stored || checkpoint->head_equals_embedding(shard.vocabulary));
    if (!shared) outside.add({config, stored ? kHead : kEmbedding}, kHead.role, sources.outside);
  }
  for (int layer = shard.layers.begin; layer < shard.layers.end; ++layer) {
    const std::vector<ModelTensor> tensors = layer_tensors(config, layer);
    Slicer slicer(config, shard, checkpoint);
    slicer.order_channels(tensors);
    sources.layers.emplace_back();
    for (const ModelTensor& tensor : tensors) slicer.add(tensor, tensor.spec.role, sources.layers.back());
  }
  return sources;
}

}  // namespace yoke
