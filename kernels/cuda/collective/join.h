#pragma once
// Joining a matrix of 16-bit elements, of which each rank has some columns. Rank r's begin at edges[r], and the whole
// matrix is padded with zeros from the last edge to its stride.
#include <span>

#include "kernels/cuda/collective/peer.h"

namespace yoke::cuda {

// Some columns of a matrix.
struct Columns {
  Rows rows;
  int first;
  int count;
};

// Where `rank`'s columns go. Those of the last include the padding.
constexpr Columns joined_columns(Rows whole, const int* edges, int ranks, int rank) {
  return {whole, edges[rank], (rank + 1 == ranks ? whole.stride : edges[rank + 1]) - edges[rank]};
}

// Of one row of the widest part, in 16 bytes.
int part_vectors(Rows whole, std::span<const int> edges);

// The first `width` columns of `from`, and then zeros.
void copy_columns(const Launch& launch, Rows from, int width, const Columns& to);

// For up to kMaxPeerBytes, if every part were the widest.
void peer_join(const Launch& launch, const Peers& peers, Rows own, std::span<const int> edges, Rows whole);

bool can_join_and_normalize(const Peers& peers, std::span<const int> edges, const NormArgs& args);
// add_and_normalize() of the joined update, which is not stored.
void peer_join_and_normalize(const Launch& launch, const Peers& peers, const Splits& own, std::span<const int> edges,
                             const NormArgs& args);

}  // namespace yoke::cuda
