#pragma once
#include <deque>
#include <optional>

#include "runtime/backend/cuda/attender.h"
#include "runtime/backend/cuda/cuda_executor.h"
#include "runtime/backend/cuda/delta_mixer.h"
#include "runtime/backend/cuda/expert_mixer.h"
#include "runtime/backend/cuda/sampler.h"
#include "runtime/backend/cuda/step_input.h"

namespace yoke::cuda {

// All of one model's device memory but its KV cache.
struct Workspace {
  Workspace(const DeviceParts& parts, const LocalShape& shape);

  LocalShape shape;
  BufferBytes bytes;
  StepRing steps;
  Projector projector;
  std::unique_ptr<Joiner> joiner;  // Null without joins.
  Attender attender;
  std::optional<Attender> window_attender;  // Where those layers' heads differ.
  DeltaMixer delta_mixer;
  ExpertMixer mixer;
  Sampler sampler;
  DeviceMemory residual, normed, gated, requested_rows;
  std::vector<DeviceMemory> vectors;
  std::deque<DeviceMatrix> matrices;
  std::deque<DeviceExperts> experts;
};

// Queues the kernels of one step.
StepOutput run_operations(const DeviceParts& parts, Workspace& work, const StepView& step, const Forward& forward);

}  // namespace yoke::cuda
