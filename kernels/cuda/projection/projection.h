#pragma once
// Projections: output = input * weights^T.
#include <cstddef>
#include <optional>

#include "kernels/activation.h"
#include "kernels/cuda/attention/rope.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/norm/deferred.h"
#include "kernels/cuda/projection/plan.h"

namespace yoke::cuda {

struct Weights : WeightShape {
  const void* values;           // [rows, columns] of the launch's dtype, or of codes as quantized.h orders them
  const std::uint32_t* groups;  // [rows, group_count()] scales of codes
  const void* bias;             // [rows], or null

  [[nodiscard]] Weights slice(int first, int count) const {
    Weights part = *this;
    part.rows = count;
    part.values = static_cast<const std::byte*>(values) + first * row_bytes();
    if (groups != nullptr) part.groups += static_cast<std::size_t>(first) * group_count();
    if (bias != nullptr) part.bias = static_cast<const std::uint16_t*>(bias) + first;
    return part;
  }
};

// Kernels take the weight rows in pairs, so that the gate and RoPE find both of their operands in one thread.
struct Epilogue {
  using Kind = EpilogueKind;
  Kind kind;
  Rows output;
  int pair_mask = 0;  // Pair p is row 2p - (p & pair_mask), and the row pair_distance after it.
  int pair_distance = 1;
  RopeArgs rope{};
  Activation activation{};

  // The first half of the weights' rows is the gate. The activation has no limit and no offset.
  static constexpr Epilogue gated(const Weights& weights, Activation activation, Rows output) {
    return {Kind::gated, output, -1, weights.rows / 2, {}, activation};
  }
  // Needs can_rotate().
  static constexpr Epilogue rotated(const RopeArgs& rope) {
    return {Kind::rotated, {}, rope.heads.head_dim / 2 - 1, rope.heads.head_dim / 2, rope};
  }
  // A thread never sees a whole head, and the heads must lie back to back.
  static constexpr bool can_rotate(const RopeArgs& rope) {
    const int size = rope.heads.head_dim;
    return size >= kWeightRowAlignment && (size & (size - 1)) == 0 && rope.query_norm == nullptr &&
           rope.key_norm == nullptr && !rope.value_norm && rope.rotated == size && rope.gates.data == nullptr &&
           !rope.fp8_cache;
  }
};

// A plan with splits takes a float32 epilogue, and split s stores input row r as row s * input.count + r.
struct Projection {
  ProjectionPlan plan;
  Weights weights;
  Rows input;
  Epilogue epilogue;
  const float* input_scales = nullptr;  // [input.count], where the input is FP8; its stride then counts pairs.

  [[nodiscard]] bool has_parts() const { return weights.has_parts(plan.cut); }
};

// `before` is the norm that the input still awaits. `after`, with a plain epilogue, is the one that the output begins.
void project_skinny(const Launch& launch, const Projection& projection, const DeferredNorm& before,
                    const DeferredNorm& after);
void project_cut_skinny(const Launch& launch, const Projection& projection);
void project_batched(const Launch& launch, const Projection& projection);
void project_large(const Launch& launch, const Projection& projection);
void project_quantized_batched(const Launch& launch, const Projection& projection);
void project_quantized_large(const Launch& launch, const Projection& projection);
void project_int4_tiled(const Launch& launch, const Projection& projection);

// The plain epilogue or, with an activation, the gated one, for `width` columns of output.
void finish_splits(const Launch& launch, const Splits& splits, int width, Rows output,
                   std::optional<Activation> activation = {});

}  // namespace yoke::cuda
