#pragma once
#include "runtime/backend/cuda/cuda_executor.h"
#include "runtime/backend/cuda/step_input.h"
#include "runtime/backend/cuda_sizes.h"

namespace yoke::cuda {

// Turns the tensor ranks' logits into a step's samples. The logits travel only in a step where a request truncates, or
// in every step if their sums must not depend on that.
class Sampler {
 public:
  Sampler(const DeviceParts& parts, const LocalShape& shape, const BufferBytes& bytes);

  // Where this rank's logits go: [step.requests, its vocabulary shard] float32.
  [[nodiscard]] Rows own_logits(const StepView& step) const;
  void sample(const StepView& step, MaskView masks = {});
  // [requests] of the last step.
  [[nodiscard]] std::int32_t* drawn_tokens() const { return static_cast<std::int32_t*>(drawn_tokens_.get()); }

 private:
  DeviceParts parts_;
  int vocabulary_;
  int shard_;
  bool invariant_;
  Edges edges_;  // Of the logits, in 16-bit halves, where the ranks join them into rows as one rank would have.
  DeviceMemory logits_, scratch_, shard_samples_, unedited_logits_, drawn_tokens_;
};

}  // namespace yoke::cuda
