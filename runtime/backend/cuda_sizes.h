#pragma once
// The buffers of a CUDA executor. It allocates by these sizes, and a memory plan adds them up without CUDA.
#include <cstddef>

#include "runtime/backend/local_shape.h"

namespace yoke::cuda {

inline constexpr std::size_t kBlasWorkspaceBytes = std::size_t{32} << 20;

// For all ranks' parts of a join, or of a sum that is added in rank order.
inline constexpr std::size_t kGatheredBytes = std::size_t{32} << 20;

// Whether a row's bits must not depend on the step that it is in.
constexpr bool is_invariant(const LocalShape& shape) { return shape.deterministic != Determinism::run; }

// The queries, the gates or the output of attention.
std::size_t head_bytes(const LocalShape& shape, const HeadLayout& heads);

struct BufferBytes {
  BufferBytes(const LocalShape& shape, int tensor_ranks);

  std::size_t residual, normed, gated;
  std::size_t projected;  // The widest projection that is stored before use.
  std::size_t partial_sums, logits;
  std::size_t per_expert;  // A word for each row and expert.
  std::size_t expert_gated, expert_outputs;
  std::size_t branches;            // The outputs of the routed experts and the shared one.
  std::size_t joined, own_update;  // Under joins.
  std::size_t delta_output, delta_records;
};

}  // namespace yoke::cuda
