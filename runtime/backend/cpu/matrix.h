#pragma once
#include <cstddef>
#include <deque>
#include <vector>

#include "kernels/cpu/quantized.h"
#include "runtime/backend/cpu/thread_pool.h"
#include "runtime/backend/matrix_source.h"
#include "runtime/backend/operations.h"

namespace yoke::cpu {

// Float32 rows in host memory.
struct Rows {
  float* data;
  std::ptrdiff_t stride;

  [[nodiscard]] float* operator[](std::ptrdiff_t row) const { return data + row * stride; }
  [[nodiscard]] Rows from(std::ptrdiff_t row) const { return {(*this)[row], stride}; }
};

// Stacked weights as a list of panels, each dense or quantized.
class PanelMatrix final : public Matrix {
 public:
  // Reads every part now. `dtype` is LocalShape's.
  PanelMatrix(const std::vector<MatrixSource>& parts, DType dtype, ThreadPool& pool);
  static std::size_t bytes(const MatrixShape& shape, DType dtype);

  [[nodiscard]] int outputs() const { return outputs_; }
  // output[rows, outputs] = input[rows, inputs] * weights^T + bias
  void multiply(Rows input, int rows, Rows output, ThreadPool& pool) const;
  // Of dense weights only. It looks up embeddings, so a tied head and table are stored once.
  void copy_row(int row, float* output) const;

 private:
  struct Panel {
    int first_output;
    int outputs;
    std::variant<DensePanel, QuantizedPanel> weights;
  };

  template <class T>
  T* reserve(std::size_t count);
  void add_dense(const MatrixShape& shape, const DenseSource& source, DType dtype, ThreadPool& pool);
  void add_quantized(const MatrixSource& source, ThreadPool& pool);
  void multiply_panel(const Panel& panel, Rows input, int rows, Rows output) const;

  int outputs_ = 0;
  std::vector<Panel> panels_;
  std::vector<float> bias_;
  std::vector<Buffer> storage_;
};

struct PanelExperts final : Experts {
  std::deque<PanelMatrix> gate_up;
  std::deque<PanelMatrix> down;
};

}  // namespace yoke::cpu
