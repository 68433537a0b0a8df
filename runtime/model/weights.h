#pragma once
// One rank's weights, on its device.
#include <memory>
#include <vector>

#include "runtime/backend/backend.h"
#include "runtime/model/checkpoint.h"
#include "runtime/model/config.h"
#include "runtime/model/shard_plan.h"

namespace yoke {

// Buffers hold float32.
struct LayerWeights {
  Buffer attention_norm;            // [hidden]
  std::unique_ptr<Matrix> qkv;      // [(query_heads + 2 * kv_heads) * head_dim, hidden]
  Buffer query_norm;                // [head_dim], or null
  Buffer key_norm;                  // [head_dim], or null
  std::unique_ptr<Matrix> output;   // [hidden, query_heads * head_dim]
  Buffer ffn_norm;                  // [hidden]
  std::unique_ptr<Matrix> gate_up;  // [2 * ffn, hidden]
  std::unique_ptr<Matrix> down;     // [hidden, ffn]
};

struct Weights {
  std::shared_ptr<Matrix> embedding;  // [vocabulary, hidden]; first stage only
  std::vector<LayerWeights> layers;
  Buffer final_norm;             // [hidden]
  std::shared_ptr<Matrix> head;  // [vocabulary, hidden]; last stage only; the embedding itself where they are tied
  Buffer frequencies;            // [head_dim / 2]
};

// Starts loading; Backend::finish_loading() ends it. A null `checkpoint` gives random weights. The result is an
// argument so that after an exception the matrices outlive Backend::abort().
void load_weights(const ModelConfig& config, const Shard& shard, const Checkpoint* checkpoint, Backend& backend,
                  Weights& weights);

}  // namespace yoke
