#pragma once
// Kernel launchers queue work and return. Launch errors are left for cudaGetLastError().
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace yoke::cuda {

struct Launch {
  cudaStream_t stream;
  DType dtype;  // Of every `void*` of weights, activations or KV: bfloat16 or float16.
  int multiprocessors;
  bool overlap;          // The kernel may start while the kernel before it runs: programmatic dependent launch.
  int shared_bytes = 0;  // Of a multiprocessor.
};

// One row of the ragged batch, as the kernels see it.
struct RowInfo {
  std::int32_t token;
  std::int32_t position;
  std::int32_t page;        // Where its key and value go; -1 in a row that only fills the batch bucket.
  std::int32_t first_page;  // Of its sequence, in the step's page tables.
};

// A matrix of activations; rows lie `stride` elements apart.
struct Rows {
  void* data;
  int count;
  int stride;

  // Of 16-bit elements.
  [[nodiscard]] Rows slice(int first, int rows) const {
    return {static_cast<std::uint16_t*>(data) + static_cast<std::ptrdiff_t>(first) * stride, rows, stride};
  }
};

// A projection as the sum of `count` matrices that lie end to end, as when its columns were divided among blocks.
// One alone has the launch's dtype. Several are float32, so that the sum is rounded once.
struct Splits {
  Rows first;
  int count;
  bool rounded = false;  // Their reader rounds the sum to that dtype, and so gets the bits of one alone.
};

}  // namespace yoke::cuda
