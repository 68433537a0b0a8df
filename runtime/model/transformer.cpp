#include "runtime/model/transformer.h"

#include <utility>

namespace yoke {
namespace {

const float* floats(const Buffer& buffer) { return static_cast<const float*>(buffer.get()); }

}  // namespace

Transformer::Transformer(ModelConfig config, const Shard& shard, Backend& backend)
    : config_(std::move(config)), shard_(shard), backend_(backend) {}

void Transformer::load(const Checkpoint* checkpoint, DType dtype, const StepLimits& limits) {
  const LocalShape shape = local_shape(config_, shard_, dtype, limits);
  backend_.prepare(shape);
  dtype_ = dtype;
  const DType activation = backend_.activation_dtype();
  const int query_width = shape.heads.query_heads * shape.heads.head_dim;
  residual_ = allocate_activation(DType::float32, limits.rows, shape.hidden);
  normed_ = allocate_activation(activation, limits.rows, shape.hidden);
  queries_ = allocate_activation(activation, limits.rows, query_width);
  attended_ = allocate_activation(activation, limits.rows, query_width);
  gated_ = allocate_activation(activation, limits.rows, shape.ffn);
  load_weights(config_, shard_, checkpoint, backend_, weights_);
  backend_.finish_loading();
}

void Transformer::allocate_kv(int pages) {
  const std::size_t layer_bytes = pages * kv_page_bytes(head_layout(config_, shard_), dtype_);
  const Buffer& cache = memory_.emplace_back(backend_.allocate_zeroed(layer_bytes * weights_.layers.size()));
  for (std::size_t i = 0; i < weights_.layers.size(); ++i) {
    caches_.push_back({static_cast<std::byte*>(cache.get()) + i * layer_bytes});
  }
}

// Each block ends with the norm of the next, so that a back end can fuse it with the sum over ranks.
void Transformer::forward() {
  const std::vector<LayerWeights>& layers = weights_.layers;
  if (weights_.embedding) {
    backend_.embed(*weights_.embedding, norm(layers.front().attention_norm));
  } else {
    backend_.receive_from_previous_stage(norm(layers.front().attention_norm));
  }

  for (std::size_t i = 0; i < layers.size(); ++i) {
    const LayerWeights& layer = layers[i];
    const Buffer& next_norm = i + 1 < layers.size() ? layers[i + 1].attention_norm : weights_.final_norm;
    backend_.project_qkv(*layer.qkv, normed_, rotary(layer), queries_, caches_[i]);
    backend_.attend(queries_, caches_[i], config_.windows[shard_.layers.begin + i], attended_);
    if (weights_.head && i + 1 == layers.size()) backend_.keep_requested_rows(attended_, residual_);
    backend_.project_residual(*layer.output, attended_, norm(layer.ffn_norm));
    backend_.project_gated(*layer.gate_up, normed_, gated_);
    backend_.project_residual(*layer.down, gated_, norm(next_norm));
  }

  if (weights_.head) {
    backend_.sample(*weights_.head, normed_);
  } else {
    backend_.send_to_next_stage(residual_);
  }
}

Tensor Transformer::allocate_activation(DType dtype, int rows, int columns) {
  Tensor tensor{.dtype = dtype, .rows = rows, .columns = columns};
  tensor.data = memory_.emplace_back(backend_.allocate_zeroed(tensor.bytes())).get();
  return tensor;
}

Norm Transformer::norm(const Buffer& weight) const {
  return {.residual = residual_, .weight = floats(weight), .epsilon = config_.norm_epsilon, .normed = normed_};
}

Rotary Transformer::rotary(const LayerWeights& layer) const {
  return {.frequencies = floats(weights_.frequencies),
          .scale = config_.rope.scale,
          .query_norm = floats(layer.query_norm),
          .key_norm = floats(layer.key_norm),
          .epsilon = config_.norm_epsilon};
}

}  // namespace yoke
