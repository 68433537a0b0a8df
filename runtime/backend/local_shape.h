#pragma once
#include <cstddef>
#include <optional>

#include "kernels/determinism.h"
#include "kernels/dtype.h"
#include "kernels/step.h"
#include "runtime/backend/joins.h"
#include "runtime/backend/step_plan.h"

namespace yoke {

// A rank holds experts [first, first + held), and `ffn` channels of each: either some experts whole, or part of all.
struct ExpertShape {
  int count = 0;  // In the model; 0 where it has none.
  int per_token = 0;
  int first = 0;
  int held = 0;
  int ffn = 0;
};

// This rank's sizes. They fix an executor's memory.
struct LocalShape {
  // Of dense weights and, on a GPU, of activations. The CPU computes in float32, and under float32 its weights keep a
  // 16-bit source's type, which is exact.
  DType dtype;
  DType kv_dtype;
  int hidden;
  HeadLayout heads;
  HeadLayout window_heads = heads;  // Of layers with a window.
  bool gated_queries = false;       // As in Rotary.
  DeltaHeads delta{};               // Zeros where the model has none. Otherwise every rank has some.
  int ffn;                          // Of the dense feed-forward blocks and shared experts; 0 where there are none.
  ExpertShape experts;
  int vocabulary;  // All of it. Rank r owns ids from r * vocabulary_shard(); the last ranks may own fewer, or none.
  StepLimits limits;
  bool quantized = false;  // Whether any matrix is.
  Determinism deterministic = Determinism::run;
  std::optional<Joins> joins{};  // Under Determinism::ranks, if there are several.

  // The sizes of an expert's last matrix.
  [[nodiscard]] int expert_down_inputs() const { return joins ? joins->expert_ffn.back() : experts.ffn; }
  [[nodiscard]] int update_columns() const { return joins ? joins->own_hidden : hidden; }
};

constexpr int vocabulary_shard(int vocabulary, int ranks) { return ceil_div(vocabulary, ranks); }

constexpr std::size_t kv_page_bytes(const HeadLayout& heads, DType dtype) {
  return std::size_t{2} * heads.kv_heads * kPageTokens * heads.head_dim * size_of(dtype);
}

// The outputs of project_qkv's weights.
constexpr int qkv_width(const HeadLayout& heads, bool gated) {
  return ((gated ? 2 : 1) * heads.query_heads + 2 * heads.kv_heads) * heads.head_dim;
}

// The outputs of mix_delta's weights.
constexpr int delta_width(const DeltaHeads& heads) {
  return 2 * (heads.key_heads * heads.key_dim + heads.value_heads * (heads.value_dim + 1));
}

// One slot of one layer, in float32. Each value head has its matrix and its own copy of the convolution's last inputs,
// so that it can update both in place.
constexpr std::size_t delta_state_bytes(const DeltaHeads& heads) {
  return sizeof(float) * heads.value_heads *
         (heads.key_dim * heads.value_dim + (heads.taps - 1) * (2 * heads.key_dim + heads.value_dim));
}

}  // namespace yoke
