#pragma once
// Projections of a few rows, where reading the weights is the whole cost.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/rope.h"

namespace yoke::cuda {

inline constexpr int kWeightRowAlignment = 16;

struct Weights {
  const void* values;  // [rows, columns] of the launch's dtype, or of int4 codes as kernels/cuda/int4.h orders them
  const std::uint32_t* groups;  // [rows, group_count()] scales and zero points; null for dense weights
  const void* bias;             // [rows], or null
  int rows;                     // A multiple of kWeightRowAlignment.
  int columns;                  // A multiple of kRowAlignment.
  int group_shift;              // Column c is in group c >> group_shift.

  [[nodiscard]] constexpr bool is_int4() const { return groups != nullptr; }
  [[nodiscard]] constexpr int group_count() const { return ((columns - 1) >> group_shift) + 1; }
};

// The most input rows that the functions below take.
inline int max_skinny_rows(const Weights& weights) { static int dense = knob("K_SKINNY", 16); return weights.is_int4() ? 8 : dense; }

// output[row, 0 .. weights.rows)
void project_skinny(const Launch& launch, const Weights& weights, Rows input, Rows output);
// The same in float32.
void project_skinny_logits(const Launch& launch, const Weights& weights, Rows input, float* output, int stride);
// The first half of the weights' rows is the gate: output = silu(gate) * up.
void project_skinny_gated(const Launch& launch, const Weights& weights, Rows input, Rows output);
// Needs can_fuse_rope().
void project_skinny_qkv(const Launch& launch, const Weights& weights, Rows input, const RopeArgs& rope);

// A block holds eight rotated pairs, never a whole head.
constexpr bool can_fuse_rope(const RopeArgs& rope) {
  return rope.heads.head_dim % 16 == 0 && rope.query_norm == nullptr && rope.key_norm == nullptr;
}

// What project_skinny_gated fuses, for projections made elsewhere. projected: [rows, 2 * width]
void apply_gate(const Launch& launch, Rows projected, int width, Rows output);

}  // namespace yoke::cuda
