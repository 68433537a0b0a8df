#pragma once
#include "runtime/backend/cuda/cuda_executor.h"
#include "runtime/backend/cuda/projector.h"

namespace yoke::cuda {

// Ends blocks as joins.h has it, and owns the scratch that this takes.
class Joiner {
 public:
  Joiner(const DeviceParts& parts, Projector& projector, const Joins& joins, const BufferBytes& bytes);

  // The result lasts until the next call.
  Rows join_expert_channels(Rows own) { return join_input(own, joins_.expert_ffn); }

  // Room for this rank's columns of an update.
  [[nodiscard]] Rows own_update(int rows) const { return {own_update_.get(), rows, padded_width(joins_.own_hidden)}; }
  // Those columns, there or as partial sums.
  Splits project(const DeviceMatrix& matrix, Rows input);

  void join_update(const Splits& own, Rows update);
  // norm.update is room for the joined update.
  void join_and_normalize(const Splits& own, const NormArgs& norm);

 private:
  Rows join_input(Rows own, const Edges& edges);

  Stream& stream_;
  Collectives& collectives_;
  Projector& projector_;
  Joins joins_;
  DeviceMemory input_, own_update_;
};

}  // namespace yoke::cuda
