#pragma once
// What the CUDA kernels cannot run, though the CPU can. It needs no device, so a model is refused before it takes one's
// memory. An executor relies on these checks, which throw InputError.
#include <span>

#include "runtime/backend/local_shape.h"
#include "runtime/backend/matrix_source.h"

namespace yoke::cuda {

// Large projections take rows in tiles of this many.
inline constexpr int kRowMultiple = 256;

void check_limits(const LocalShape& shape);
// A rank's experts of one layer, the first of which is the layer's number `first`. `act_order` stands in for the column
// maps that random weights lack.
void check_limits(std::span<const ExpertSource> experts, int layer, int first, bool act_order);

}  // namespace yoke::cuda
