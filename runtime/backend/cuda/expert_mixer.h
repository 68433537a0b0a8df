#pragma once
#include "runtime/backend/cuda/cuda_executor.h"
#include "runtime/backend/cuda/joiner.h"

namespace yoke::cuda {

struct ExpertLayer {
  const DeviceExperts& experts;
  const Routing& routing;
  const SharedExpert& shared;
  Activation activation;
  Rows shared_gated;  // The input of the shared expert's last projection.
};

// Runs layers of experts, and owns the scratch that they take.
class ExpertMixer {
 public:
  ExpertMixer(const DeviceParts& parts, Projector& projector, Joiner* joiner, const LocalShape& shape,
              const BufferBytes& bytes);

  // Adds each token's experts, on all ranks, into `norm`. Without a shared expert it can begin `deferred` in its place.
  void mix(const ExpertLayer& layer, ProjectionInput input, const RowInfo* rows, NormArgs norm,
           const DeferredNorm& deferred);
  [[nodiscard]] std::uint64_t experts_read() const;

 private:
  void end_block(const NormArgs& norm);
  // Leaves the sum in norm.update, unless it returns true: then it has gone into the norm.
  bool run_routed(const ExpertLayer& layer, ProjectionInput input, const RowInfo* rows, const NormArgs& norm,
                  const DeferredNorm& deferred);

  Stream& stream_;
  Collectives& collectives_;
  bool is_only_rank_;
  bool invariant_;
  Projector& projector_;
  Joiner* joiner_;  // Null without joins.
  ExpertShape shape_;
  int max_rows_;
  DeviceMemory logits_, counts_, assignments_, weights_, gated_, outputs_, branches_, experts_read_;
};

}  // namespace yoke::cuda
