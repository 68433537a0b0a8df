#pragma once
#include "runtime/backend/cuda/cuda_executor.h"
#include "runtime/backend/cuda/projector.h"

namespace yoke::cuda {

// Ends blocks as joins.h has it, and owns the scratch that this takes.
class Joiner {
 public:
  Joiner(Collectives& collectives, Projector& projector, const Joins& joins, const BufferBytes& bytes)
      : collectives_(collectives),
        projector_(projector),
        joins_(joins),
        input_(allocate_device(bytes.joined)),
        own_update_(allocate_device(bytes.own_update)) {}

  // The result lasts until the next call.
  Rows join_input(Rows own, const Edges& edges) {
    const Rows whole{input_.get(), own.count, padded_width(edges.back())};
    collectives_.join(own, edges, whole);
    return whole;
  }
  Rows join_expert_channels(Rows own) { return join_input(own, joins_.expert_ffn); }

  // Room for this rank's columns of an update, which join_update() takes from there.
  [[nodiscard]] Rows own_update(int rows) const { return {own_update_.get(), rows, padded_width(joins_.own_hidden)}; }
  void join_update(Rows update) { collectives_.join(own_update(update.count), joins_.hidden, update); }

  void project(const DeviceMatrix& matrix, Rows input, Rows update) {
    projector_.project(matrix, {join_input(input, matrix.input_edges)}, own_update(input.count), false);
    join_update(update);
  }

 private:
  Collectives& collectives_;
  Projector& projector_;
  Joins joins_;
  DeviceMemory input_, own_update_;
};

}  // namespace yoke::cuda
