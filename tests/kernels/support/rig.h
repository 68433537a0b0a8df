#pragma once
#include <functional>
#include <string>
#include <vector>

#include "runtime/backend/backend.h"
#include "runtime/comm/solo_group.h"
#include "tests/kernels/support/weights.h"

namespace yoke::testing {

// Around each edge where a back end is likely to change kernels. The first comes twice, to replay its graph.
inline constexpr int kRowCounts[] = {1, 1, 2, 7, 8, 9, 16, 17, 33, 64, 65, 130, 256, 300};
inline constexpr int kMaxRows = 300;
inline constexpr int kMaxSequences = 72;

// A small model's shape, for a test to change.
LocalShape default_shape();
// One row for each of `rows` new sequences, or one prompt where those would be too many.
StepPlan plan_of_rows(int rows);

struct Target {
  std::string name;
  DType dtype;
  bool cuda;
  bool graphs;
};

// A fresh one-rank back end with the memory that a test takes from it. A failed check prints one line.
class Rig {
 public:
  Rig(const Target& target, LocalShape shape, std::string description);

  Backend& backend() { return *backend_; }
  const Matrix& load(const std::vector<MatrixSource>& parts, std::span<const float> bias = {});
  const Matrix& load(const Weights& weights) { return load(weights.parts, weights.bias); }
  // Null if there are no values.
  const float* floats(const std::vector<float>& values);
  // Zeros, in kMaxRows rows.
  Tensor activations(int columns) { return tensor(backend_->activation_dtype(), columns); }
  Norm norm(const std::vector<float>& weight, float epsilon);
  // Every byte set, which is NaN in each type.
  KvCache poisoned_cache(const HeadLayout& heads, int pages);

  void write(const Tensor& tensor, const Table& values);
  void clear(const Tensor& tensor);
  // Also checks that the values are finite and the padding zero.
  Table read(const Tensor& tensor, int rows, const std::string& what);
  std::vector<Sample> step(const StepPlan& plan, const std::function<void()>& forward);

  // The relative error of one rounding. Float32's is that of a sum of 2^14 terms.
  static double unit(DType dtype);
  [[nodiscard]] double activation_unit() const { return unit(backend_->activation_dtype()); }
  [[nodiscard]] double cache_unit() const { return unit(target_.dtype); }

  // Compares the rows of `actual` with the first of `expected`.
  void check_close(const Table& actual, const Expected& expected, double roundoff, const std::string& what);
  void check(const Tensor& tensor, int rows, const Expected& expected, const std::string& what);
  void fail(const std::string& message);
  [[nodiscard]] int failures() const { return failures_; }

 private:
  Tensor tensor(DType dtype, int columns);
  void* allocate(std::size_t bytes);

  Target target_;
  std::string description_;
  int failures_ = 0;
  bool loading_ = true;
  SoloGroup group_;
  Unwatched progress_;
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
};

// Runs `test` on each back end and type, and returns how many checks failed. YOKE_TEST_BACKEND keeps only the targets
// with that text in their names, such as "cuda" or "bfloat16-graphs".
int failures_on_backends(const LocalShape& shape, const std::string& description,
                         const std::function<void(Rig&)>& test);

}  // namespace yoke::testing
