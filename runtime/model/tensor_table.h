#pragma once
// The one table of a model's tensors. Checking, sharding, loading and the memory footprint all read it.
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/model/config.h"
#include "runtime/model/shard_plan.h"

namespace yoke {

// What a dimension runs over. The first three are never split.
enum class Axis : std::uint8_t { one, hidden, head_dim, queries, keys, ffn, vocabulary };

// A weight [rows, columns], or a norm's vector [rows].
struct TensorSpec {
  std::string_view module;
  Axis rows;
  Axis columns = Axis::one;
  bool ModelConfig::*bias = nullptr;     // Says whether it has a bias [rows].
  bool ModelConfig::*only_if = nullptr;  // Says whether it exists.

  [[nodiscard]] bool is_vector() const { return columns == Axis::one; }
  [[nodiscard]] bool has_bias(const ModelConfig& config) const { return bias != nullptr && config.*bias; }
  [[nodiscard]] bool present_in(const ModelConfig& config) const { return only_if == nullptr || config.*only_if; }
  [[nodiscard]] bool is_int4(const ModelConfig& config) const {
    return config.quantization && !is_vector() && rows != Axis::vocabulary;
  }
};

inline constexpr TensorSpec kEmbedding{"model.embed_tokens", Axis::vocabulary, Axis::hidden};
inline constexpr TensorSpec kFinalNorm{"model.norm", Axis::hidden};
inline constexpr TensorSpec kHead{"lm_head", Axis::vocabulary, Axis::hidden};

inline constexpr TensorSpec kAttentionNorm{"input_layernorm", Axis::hidden};
inline constexpr TensorSpec kQuery{"self_attn.q_proj", Axis::queries, Axis::hidden, &ModelConfig::qkv_bias};
inline constexpr TensorSpec kKey{"self_attn.k_proj", Axis::keys, Axis::hidden, &ModelConfig::qkv_bias};
inline constexpr TensorSpec kValue{"self_attn.v_proj", Axis::keys, Axis::hidden, &ModelConfig::qkv_bias};
inline constexpr TensorSpec kQueryNorm{"self_attn.q_norm", Axis::head_dim, Axis::one, nullptr, &ModelConfig::qk_norm};
inline constexpr TensorSpec kKeyNorm{"self_attn.k_norm", Axis::head_dim, Axis::one, nullptr, &ModelConfig::qk_norm};
inline constexpr TensorSpec kOutput{"self_attn.o_proj", Axis::hidden, Axis::queries, &ModelConfig::output_bias};
inline constexpr TensorSpec kFfnNorm{"post_attention_layernorm", Axis::hidden};
inline constexpr TensorSpec kGate{"mlp.gate_proj", Axis::ffn, Axis::hidden, &ModelConfig::ffn_bias};
inline constexpr TensorSpec kUp{"mlp.up_proj", Axis::ffn, Axis::hidden, &ModelConfig::ffn_bias};
inline constexpr TensorSpec kDown{"mlp.down_proj", Axis::hidden, Axis::ffn, &ModelConfig::ffn_bias};

inline constexpr std::array kLayerTensors = {kAttentionNorm, kQuery,   kKey,  kValue, kQueryNorm, kKeyNorm,
                                             kOutput,        kFfnNorm, kGate, kUp,    kDown};

// Stands for a layer number where a tensor is in no layer.
inline constexpr int kNoLayer = -1;

// The name in a checkpoint, without its ".weight".
std::string module_name(const TensorSpec& spec, int layer);

int whole_size(const ModelConfig& config, Axis axis);
// The elements of an axis that a rank holds.
Range slice_of(const ModelConfig& config, const Shard& shard, Axis axis);

}  // namespace yoke
