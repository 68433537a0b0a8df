#pragma once
// What a back end would take of its device's memory. It needs no device, so that a plan can be made anywhere.
#include <cstddef>

#include "runtime/backend/local_shape.h"
#include "runtime/backend/matrix_source.h"

namespace yoke {

struct BackendSizes {
  // One part of a matrix, with its scales and padding. `dtype` is that of its dense values on the device.
  std::size_t (*matrix)(const MatrixShape& shape, DType dtype);
  // The same for the gate or the up matrix of one expert, and for its down matrix.
  std::size_t (*expert_gate)(const MatrixShape& shape, DType dtype);
  std::size_t (*expert_down)(const MatrixShape& shape, DType dtype);
  // The copy of its input that a product with this part needs, if any. All matrices share one.
  std::size_t (*input_copy)(const MatrixSource& part, const LocalShape& shape);
  // Activations and all other scratch memory.
  std::size_t (*executor)(const LocalShape& shape, int tensor_ranks);
};

BackendSizes cpu_sizes();
BackendSizes cuda_sizes();

}  // namespace yoke
