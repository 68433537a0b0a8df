#pragma once
#include <span>

#include "kernels/step.h"

namespace yoke::cpu {

struct SampleArguments {
  std::span<const float> logits;  // The whole vocabulary's.
  SampleRequest request;
  const LogitEdit* edits;  // The step's.
  float* scratch;          // [2, vocabulary]
};

Sample sample_token(const SampleArguments& arguments);

}  // namespace yoke::cpu
