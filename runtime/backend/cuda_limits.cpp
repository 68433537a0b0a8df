#include "runtime/backend/cuda_limits.h"

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "kernels/cuda/experts/plan.h"
#include "kernels/cuda/limits.h"
#include "runtime/base/error.h"

namespace yoke::cuda {
namespace {

[[noreturn]] void refuse(const std::string& problem) {
  throw InputError(fmt::format("this model runs only on the CPU (--device cpu): {}", problem));
}

void at_most(int limit, std::string_view key, int value) {
  if (value > limit) refuse(fmt::format("{} is {}, and a GPU takes up to {}", key, value, limit));
}

std::string format_of(const MatrixShape& shape) {
  if (shape.format == WeightFormat::dense) return "dense";
  const char* name = shape.format == WeightFormat::int4 ? "int4" : shape.format == WeightFormat::fp8 ? "FP8" : "MXFP4";
  return shape.group_size > 0 ? fmt::format("{} in groups of {}", name, shape.group_size) : name;
}

bool is_reordered(const MatrixSource& part, bool act_order) {
  const auto* int4 = std::get_if<Int4Source>(&part.values);
  return int4 != nullptr ? !int4->input_of_column.empty() : act_order && part.shape.format == WeightFormat::int4;
}

}  // namespace

void check_limits(const LocalShape& shape) {
  at_most(kMaxHidden, "hidden_size", shape.hidden);
  at_most(kMaxHeadDim, "head_dim", std::max(shape.heads.head_dim, shape.window_heads.head_dim));
  at_most(kMaxDeltaTaps, "linear_conv_kernel_dim", shape.delta.taps);
  for (const auto& [key, size] : {std::pair{"linear_key_head_dim", shape.delta.key_dim},
                                  std::pair{"linear_value_head_dim", shape.delta.value_dim}}) {
    at_most(kMaxDeltaDim, key, size);
    if (size % 8 != 0) refuse(fmt::format("{} is {}, and a GPU takes multiples of 8", key, size));
  }
  at_most(kMaxExperts, "num_experts", shape.experts.count);
  at_most(kMaxExpertsPerToken, "num_experts_per_tok", shape.experts.per_token);
}

// All gate and up matrices become one on the device, and so do all down matrices.
void check_limits(std::span<const ExpertSource> experts, int layer, int first, bool act_order) {
  for (int i = 0; i < std::ssize(experts); ++i) {
    const auto check = [&](const MatrixSource& part, const char* name, const MatrixSource& like, const char* its_name) {
      if (is_reordered(part, act_order)) refuse(fmt::format("layer {} has act-order (desc_act) experts", layer));
      if (part.shape.format == like.shape.format && part.shape.group_size == like.shape.group_size) return;
      refuse(fmt::format("layer {} has experts of mixed formats: {} of expert {} is {}, but {} of expert {} is {}",
                         layer, name, first + i, format_of(part.shape), its_name, first, format_of(like.shape)));
    };
    check(experts[i].gate, "gate", experts[0].gate, "gate");
    check(experts[i].up, "up", experts[0].gate, "gate");
    check(experts[i].down, "down", experts[0].down, "down");
  }
}

}  // namespace yoke::cuda
