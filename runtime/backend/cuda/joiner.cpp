#include "runtime/backend/cuda/joiner.h"

namespace yoke::cuda {

Joiner::Joiner(const DeviceParts& parts, Projector& projector, const Joins& joins, const BufferBytes& bytes)
    : stream_(parts.stream),
      collectives_(parts.collectives),
      projector_(projector),
      joins_(joins),
      input_(allocate_device(bytes.joined)),
      own_update_(allocate_device(bytes.own_update)) {}

Rows Joiner::join_input(Rows own, const Edges& edges) {
  const Rows whole{input_.get(), own.count, padded_width(edges.back())};
  collectives_.join(own, edges, whole);
  return whole;
}

Splits Joiner::project(const DeviceMatrix& matrix, Rows input) {
  return projector_.project(matrix, {join_input(input, matrix.input_edges)}, own_update(input.count), true);
}

void Joiner::join_update(const Splits& own, Rows update) {
  const Rows columns = own_update(update.count);
  if (own.count > 1) finish_splits(stream_.launch(), own, round_up(joins_.own_hidden, kWeightRowAlignment), columns);
  collectives_.join(columns, joins_.hidden, update);
}

void Joiner::join_and_normalize(const Splits& own, const NormArgs& norm) {
  if (collectives_.try_join_and_normalize(own, joins_.hidden, norm)) return;
  join_update(own, {norm.update, norm.normed.count, norm.normed.stride});
  add_and_normalize(stream_.launch(), norm);
}

}  // namespace yoke::cuda
