#pragma once
// What a forward pass is made of. The operations are cut where fusion happens, and share nothing but the values that
// they pass. A result lies in the executor's memory, and lasts until the next operation of its kind.
#include <cstdint>

#include "kernels/activation.h"
#include "kernels/step.h"
#include "runtime/backend/joins.h"
#include "runtime/base/tensor.h"

namespace yoke {

// Weights [outputs, inputs] and their bias, in a layout that only the back end that loaded them knows.
class Matrix {
 public:
  virtual ~Matrix() = default;

  Edges input_edges;  // Of a matrix that ends a block, under LocalShape::joins.
};

// The gate, up and down matrices of a rank's experts of one layer, likewise.
class Experts {
 public:
  virtual ~Experts() = default;
};

// The end of every block: residual = (residual + update_scale * update) * residual_scale, and then
// normed = rms_norm(residual) * weight.
struct Norm {
  const float* weight;  // [hidden]
  float epsilon;
  float update_scale = 1;
  const float* update_weight = nullptr;  // [hidden]: the update, summed over ranks, is first rms_norm(update) * this.
  float residual_scale = 1;
};

// The residual stream between two blocks, and its norm.
struct Residual {
  Tensor values;  // [rows, hidden] float32, the same on every tensor rank
  Tensor normed;  // [rows, hidden]
  Norm norm;
  // If set, `normed` lacks the division by each row's RMS, which its reader applies. These are the sums of squares.
  void* deferred_squares = nullptr;
  bool requested_rows_only = false;  // Row i belongs to the plan's request i.
};

// RoPE turns elements i and i + rotated / 2 by position * frequencies[i], and multiplies both by `scale`.
struct Rotary {
  const float* frequencies;  // [rotated / 2]
  int rotated;               // A head's first elements. The rest pass unchanged.
  float scale = 1;
  const float* query_norm = nullptr;  // [head_dim]: RMSNorm of each head before RoPE, where the model has it
  const float* key_norm = nullptr;
  float epsilon = 0;
  bool value_norm = false;  // RMSNorm of each value head, with no weight
  bool gated = false;       // In the weights, each query head's rows are followed by as many for its gates.
};

struct Queries {
  Tensor values;  // [rows, query_heads * head_dim]
  Tensor gates;   // Likewise, or no data: attention's output is multiplied by their sigmoid.
};

// One layer's keys and values: pages * kv_page_bytes(), in the back end's own layout. Slots that no step has written
// may hold anything, NaN included.
struct KvCache {
  void* data;
  int window = 0;    // A token sees its last `window` positions, itself included; 0 is all.
  HeadLayout heads;  // LocalShape's `heads` or, with a window, its `window_heads`.
};

struct Softmax {
  float scale;                   // Of query . key
  const float* sinks = nullptr;  // [query_heads]: a logit that joins each head's softmax, and has no value
};

// A token goes to the experts of its ExpertShape::per_token largest logits; the lowest index wins a tie.
struct Routing {
  const Matrix* router;  // [experts, hidden], dense, whole on every rank
  bool renormalize;      // Whether their weights are the softmax over them alone, rather than over all experts.
  // [hidden], both or neither: the router and the experts read rms_norm(residual.values) times these, with the epsilon
  // of residual.norm, in place of residual.normed.
  const float* router_norm = nullptr;
  const float* experts_norm = nullptr;
  const float* expert_scales = nullptr;  // [experts]: multiplies a chosen expert's weight.
};

// A dense block beside the experts, LocalShape::ffn wide, with their activation. It reads residual.normed.
struct SharedExpert {
  const Matrix* gate_up = nullptr;  // Null where there is none.
  const Matrix* down = nullptr;
  const float* gate = nullptr;  // [hidden]: its output is multiplied by sigmoid(gate . normed).
  // [hidden], both or neither: its output and that of the experts are each summed over ranks and RMS-normed with these,
  // before they are added.
  const float* output_norm = nullptr;
  const float* experts_output_norm = nullptr;
};

// Gated DeltaNet. Queries, keys and values pass a causal convolution and SiLU. Each head's query and key are divided by
// sqrt(sum of squares + 1e-6), and the query by sqrt(key_dim) too. Then, for each value head's state [key_dim,
// value_dim]:
//   state *= exp(-decay_rate * softplus(a + decay_bias))
//   state += key^T (value - key state) * sigmoid(b)
//   output = rms_norm(query state) * output_norm * silu(z)
struct DeltaRule {
  const float* convolution;  // [query, key and value channels, taps]; the last tap takes the token's own input.
  const float* decay_rate;   // [value_heads]
  const float* decay_bias;   // [value_heads]
  const float* output_norm;  // [value_dim]
  float epsilon;             // Of that norm.
};

struct RequestedRows {
  Residual residual;
  Tensor attended;
};

enum class StepOutput : std::uint8_t { sent, sampled };

// The operations of one step. They act on the rows of their arguments.
class Operations {
 public:
  virtual ~Operations() = default;

  // The update is the tokens' rows of the table, which is this rank's vocabulary shard.
  virtual Residual embed(const Matrix& table, const Norm& norm) = 0;
  // There is no update: the residual is what the previous stage sent.
  virtual Residual receive_from_previous_stage(const Norm& norm) = 0;

  // weights: three parts, for queries, keys and values. Rotates, caches the keys and values, and returns the queries.
  virtual Queries project_qkv(const Matrix& weights, const Residual& input, const Rotary& rotary, KvCache cache) = 0;
  // Causal attention. Returns [rows, query_heads * head_dim].
  virtual Tensor attend(const Queries& queries, KvCache cache, const Softmax& softmax) = 0;
  // weights: six parts, for queries, keys, values, z, b and a. states: the layer's slots, of delta_state_bytes() each
  // and in the back end's own layout. Returns [rows, value_heads * value_dim].
  virtual Tensor mix_delta(const Matrix& weights, const Residual& input, const DeltaRule& rule, void* states) = 0;
  // After the last attend() or mix_delta(), only the requests' rows matter. Returns those alone where that pays, or
  // else all.
  virtual RequestedRows keep_requested_rows(const Residual& residual, Tensor attended) = 0;
  // weights: two parts, gate and up. Returns [rows, ffn].
  virtual Tensor project_gated(const Matrix& weights, const Residual& input, Activation activation) = 0;
  // The update is the sum over tensor ranks of the projection and each rank's bias, or see joins.h.
  virtual Residual project_residual(const Matrix& weights, Tensor input, const Residual& residual,
                                    const Norm& norm) = 0;
  // The update is the sum over tensor ranks of each token's weighted experts, added from its largest logit down, and
  // then of the shared expert.
  virtual Residual mix_experts(const Experts& experts, const Routing& routing, const SharedExpert& shared,
                               Activation activation, const Residual& residual, const Norm& norm) = 0;

  virtual StepOutput send_to_next_stage(const Residual& residual) = 0;
  // head: this rank's vocabulary shard. Answers the plan's requests, with the same result on every tensor rank.
  // Unless `logit_cap` is 0, each logit x is first cap * tanh(x / cap).
  virtual StepOutput sample(const Matrix& head, const Residual& residual, float logit_cap) = 0;
};

}  // namespace yoke
