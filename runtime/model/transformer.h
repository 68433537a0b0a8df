#pragma once
// One rank's part of a model. Use it in this order:
//
//   Transformer model(config, shard, backend);
//   model.load(&checkpoint, dtype, limits);
//   model.allocate_kv(pages);
//   backend.submit(plan, [&] { model.forward(); });
//
// Destroy it after Backend::close() or abort(), and before the back end.
#include <cstddef>
#include <vector>

#include "runtime/backend/backend.h"
#include "runtime/model/checkpoint.h"
#include "runtime/model/config.h"
#include "runtime/model/shard_plan.h"
#include "runtime/model/weights.h"

namespace yoke {

class Transformer {
 public:
  // Touches no device.
  Transformer(ModelConfig config, const Shard& shard, Backend& backend);

  // Prepares the back end, takes the activations and loads the weights to the end. A null `checkpoint` gives random
  // weights. If it throws, call Backend::abort() before destroying this object.
  void load(const Checkpoint* checkpoint, DType dtype, const StepLimits& limits);
  // Once, after load(). Takes pages * Footprint::kv_page bytes, for page ids [0, pages).
  void allocate_kv(int pages);

  // The function to give to Backend::submit().
  void forward();

 private:
  Tensor allocate_activation(DType dtype, int rows, int columns);
  [[nodiscard]] Norm norm(const Buffer& weight) const;
  [[nodiscard]] Rotary rotary(const LayerWeights& layer) const;

  ModelConfig config_;
  Shard shard_;
  Backend& backend_;
  DType dtype_ = DType::float32;
  Weights weights_;
  std::vector<Buffer> memory_;   // Owns all that follows.
  std::vector<KvCache> caches_;  // [layers]
  Tensor residual_;              // [rows, hidden] float32
  Tensor normed_;                // [rows, hidden]
  Tensor queries_;               // [rows, query_heads * head_dim]
  Tensor attended_;              // [rows, query_heads * head_dim]
  Tensor gated_;                 // [rows, ffn]
};

}  // namespace yoke
