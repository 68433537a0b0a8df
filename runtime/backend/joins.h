#pragma once
// Under Determinism::ranks, no sum is divided among ranks. A matrix that ends a block is split by its outputs instead
// of its inputs: the ranks join their columns of its input, each computes some columns of the update, and they join
// those.
#include <vector>

namespace yoke {

// [tensor ranks + 1]: rank r has the columns from edges[r] to edges[r + 1].
using Edges = std::vector<int>;

struct Joins {
  Edges hidden, expert_ffn;
  int own_hidden;
  int widest;  // Of the updates and of any Matrix's joined input.
};

}  // namespace yoke
