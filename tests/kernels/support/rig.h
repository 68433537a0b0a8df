#pragma once
#include <any>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/backend/device.h"
#include "runtime/comm/solo_group.h"
#include "tests/kernels/support/weights.h"

namespace yoke::testing {

// Around each edge where a back end is likely to change kernels. The first comes twice, to replay its graph.
inline constexpr int kRowCounts[] = {1, 1, 2, 4, 7, 8, 9, 16, 17, 33, 64, 65, 130, 256, 300};
inline constexpr int kMaxRows = 300;
inline constexpr int kLongPrompt = 2100;
inline constexpr int kMaxSequences = 72;

// A small model's shape, for a test to change.
LocalShape default_shape();
// One row for each of `rows` new sequences, or one prompt where those would be too many.
StepPlan plan_of_rows(int rows);

inline Tensor first_rows(const Tensor& tensor, int rows) { return {tensor.data, tensor.dtype, rows, tensor.columns}; }
inline Residual first_rows(const Residual& residual, int rows) {
  return {first_rows(residual.values, rows), first_rows(residual.normed, rows), residual.norm};
}

struct Target {
  std::string name;
  DType dtype;
  std::optional<CudaOptions> cuda;
  Determinism deterministic = Determinism::run;  // At least.
};

// A fresh one-rank back end with the memory that a test takes from it. A failed check prints one line.
class Rig {
 public:
  Rig(const Target& target, LocalShape shape, std::string description);

  Device& device() { return *device_; }
  Executor& executor() { return *executor_; }
  const Matrix& load(const std::vector<MatrixSource>& parts);
  const Matrix& load(const Weights& weights) { return load(weights.parts); }
  // Null if there are no values.
  const float* floats(const std::vector<float>& values);
  // Zeros, in as many rows as a step may have.
  Tensor activations(int columns) { return tensor(activation_dtype(), columns); }
  Residual residual(int hidden) { return {tensor(DType::float32, hidden), activations(hidden)}; }
  // Every byte set, which is NaN in each type.
  void* poisoned(std::size_t bytes);
  KvCache poisoned_cache(const HeadLayout& heads, int pages, int window);

  void write(const Tensor& tensor, const Table& values);
  // Also checks that the values are finite and the padding zero.
  Table read(const Tensor& tensor, int rows, const std::string& what);
  // A back end may pad a step, so `forward` is told how many rows to give its inputs.
  std::vector<Sample> step(const StepPlan& plan, const std::function<StepOutput(Operations&, int rows)>& forward,
                           const StepMasks& masks = {});
  // For operations that sample nothing: returns their result, which a replayed graph leaves in the same place.
  template <class Run>
  auto result_of(const StepPlan& plan, const Run& run) {
    using Result = std::invoke_result_t<Run, Operations&, int>;
    step(plan, [&](Operations& operations, int rows) {
      results_[rows] = run(operations, rows);
      return StepOutput::sent;
    });
    return std::any_cast<Result>(results_.lower_bound(static_cast<int>(plan.tokens.size()))->second);
  }

  // The relative error of one rounding. Float32's is that of a sum of 2^14 terms.
  static double unit(DType dtype);
  [[nodiscard]] DType dtype() const { return target_.dtype; }
  [[nodiscard]] double activation_unit() const { return unit(activation_dtype()); }
  [[nodiscard]] double cache_unit() const { return unit(target_.dtype); }

  // Compares the rows of `actual` with the first of `expected`.
  void check_close(const Table& actual, const Expected& expected, double roundoff, const std::string& what);
  void check(const Tensor& tensor, int rows, const Expected& expected, const std::string& what);
  void check(const Residual& residual, int rows, const Expected& values, const Expected& normed);
  void fail(const std::string& message);
  [[nodiscard]] int failures() const { return failures_; }

 private:
  [[nodiscard]] DType activation_dtype() const { return target_.cuda ? target_.dtype : DType::float32; }
  Tensor tensor(DType dtype, int columns);
  void* allocate(std::size_t bytes);

  Target target_;
  std::string description_;
  int max_rows_;
  int failures_ = 0;
  SoloGroup group_;
  Unwatched progress_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Executor> executor_;
  std::vector<Buffer> buffers_;
  const Matrix* table_;
  Norm table_norm_{};
  std::map<int, std::any> results_;  // By padded rows.
};

// Runs `test` on each back end and type, and returns how many checks failed. YOKE_TEST_BACKEND keeps only the targets
// with that text in their names, such as "cuda" or "bfloat16-portable".
int failures_on_backends(const LocalShape& shape, const std::string& description,
                         const std::function<void(Rig&)>& test);

}  // namespace yoke::testing
