#pragma once
#include <cstddef>
#include <functional>
#include <memory>

#include "kernels/dtype.h"

namespace yoke {

// Owns memory on a back end's device. It must not outlive that back end.
using Buffer = std::unique_ptr<void, std::function<void(void*)>>;

// A view of [rows, columns] on a back end's device. Rows lie stride() elements apart, and the padding stays zero.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::float32;
  int rows = 0;
  int columns = 0;

  [[nodiscard]] int stride() const { return padded_width(columns); }
  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(rows) * stride() * size_of(dtype); }
};

}  // namespace yoke
