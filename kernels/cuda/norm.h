#pragma once
#include "kernels/cuda/launch.h"

namespace yoke::cuda {

inline constexpr int kMaxHidden = 16384;

// residual = (accumulate ? residual : 0) + update; normed = rms_norm(residual) * weight. All share normed's stride.
struct NormArgs {
  void* update;  // Null for none.
  bool accumulate;
  float* residual;
  const float* weight;  // [hidden]
  int hidden;
  float epsilon;
  Rows normed;
  Splits splits{};  // Are added too, but never sent to other ranks.
};

void add_and_normalize(const Launch& launch, const NormArgs& args);

}  // namespace yoke::cuda
