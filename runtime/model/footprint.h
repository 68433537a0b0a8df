#pragma once
// A rank's memory, predicted from config.json alone.
#include <cstddef>

#include "runtime/backend/step_plan.h"
#include "runtime/model/config.h"
#include "runtime/model/shard_plan.h"

namespace yoke {

// In bytes.
struct Footprint {
  std::size_t weights;
  // What a step of one token reads of them: of an untied embedding table, next to nothing.
  std::size_t weights_read_per_step;
  // Activations and the back end's own scratch. The CUDA context and NCCL's buffers come on top.
  std::size_t scratch;
  // One page of kPageTokens tokens, over all of this rank's layers.
  std::size_t kv_page;

  [[nodiscard]] std::size_t without_kv() const { return weights + scratch; }
};

// `dtype` is that of dense weights and the KV cache, as in LocalShape.
Footprint footprint(const ModelConfig& config, const Shard& shard, DType dtype, const StepLimits& limits, bool cuda);

}  // namespace yoke
