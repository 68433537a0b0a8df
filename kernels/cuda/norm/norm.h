#pragma once
#include <array>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/limits.h"

namespace yoke::cuda {

// residual = (accumulate ? residual : 0) + update_scale * update; normed = rms_norm(residual) * weight.
// All share normed's stride.
struct NormArgs {
  void* update;  // Null for none.
  bool accumulate;
  float* residual;
  const float* weight;  // [hidden]
  int hidden;
  float epsilon;
  Rows normed;
  float update_scale = 1;
  int splits = 1;  // The update is this many Splits. Only one can be sent to other ranks.
  bool rounded_splits = false;

  // Gemma's additions, in the order that they apply. If the first is set, `update` is two matrices end to end, which
  // are each normed with their weights and then added. The others are Norm's.
  std::array<const float*, 2> branch_weights{};
  const float* update_weight = nullptr;
  float residual_scale = 1;

  [[nodiscard]] constexpr Splits update_splits() const {
    return {{update, normed.count, normed.stride}, splits, rounded_splits};
  }
  [[nodiscard]] constexpr int update_rows() const { return normed.count * (branch_weights[0] != nullptr ? 2 : 1); }
  // Whether it has none of those. Only then can another kernel take the norm in.
  [[nodiscard]] constexpr bool is_plain() const {
    return branch_weights[0] == nullptr && update_weight == nullptr && residual_scale == 1;
  }
};

void add_and_normalize(const Launch& launch, const NormArgs& args);

}  // namespace yoke::cuda
