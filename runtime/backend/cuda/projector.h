#pragma once
#include <future>

#include "runtime/backend/cuda/blas.h"
#include "runtime/backend/cuda/device_matrix.h"
#include "runtime/backend/cuda/stream.h"
#include "runtime/backend/cuda_sizes.h"

namespace yoke::cuda {

struct ProjectionInput {
  Rows rows;
  DeferredNorm norm{};  // That the rows still await.
};

// Carries out what plan_projection() decides, and owns the scratch that it takes.
class Projector {
 public:
  Projector(const Device& device, Stream& stream, const LocalShape& shape, const BufferBytes& bytes);

  // Takes the scratch that this matrix will need, and reorders its codes if its plans have cuts. Call it once, after
  // the upload, and drain the stream before the first use.
  void admit(const DeviceMatrix& matrix);
  // cuBLASLt starts in the background, unless the plans are invariant and so never name it.
  void await_blas() const {
    if (blas_.valid()) blas_.wait();
  }

  // The result is `output`, or partial sums that last until the next call.
  Splits project(const DeviceMatrix& matrix, const ProjectionInput& input, Rows output, bool may_split);
  // For a matrix of one block, and up to kMaxDeferredRows rows.
  void project_into_norm(const DeviceMatrix& matrix, Rows input, const DeferredNorm& norm, Rows normed);
  void project_qkv(const DeviceMatrix& matrix, const ProjectionInput& input, const RopeArgs& rope);
  void project_gated(const DeviceMatrix& matrix, const ProjectionInput& input, Activation activation, Rows output);
  void project_float32(const DeviceMatrix& matrix, const ProjectionInput& input, Rows output);

  // Without the bias, and always in float32: in `output`, or as partial sums that last until the next call.
  Splits project_router(WeightBlock block, const ProjectionInput& input, Rows output);

  // Room for an update or for any projection but the head. The fused projections above may overwrite it.
  [[nodiscard]] void* scratch() const { return projected_.get(); }

 private:
  [[nodiscard]] ProjectionPlan plan(const WeightBlock& block, int rows, EpilogueKind kind) const;
  Splits start(const ProjectionPlan& plan, const WeightBlock& block, const ProjectionInput& input,
               const Epilogue& epilogue, const DeferredNorm& after = {});
  void project_in_slabs(Projection projection, const DeferredNorm& before, const DeferredNorm& after);
  void project_with_blas(const Projection& projection);

  Stream& stream_;
  Card card_;
  bool invariant_;
  int max_rows_;
  DeviceMemory projected_, dequantized_, partial_sums_, input_scales_;
  DeviceMemory prepared_;  // An input that is gathered or quantized.
  std::size_t prepared_row_bytes_ = 0;
  std::shared_future<std::unique_ptr<Blas>> blas_;
};

}  // namespace yoke::cuda
