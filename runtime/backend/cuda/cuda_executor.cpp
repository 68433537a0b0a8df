#include "runtime/backend/cuda/cuda_executor.h"

#include <map>
#include <tuple>

#include "runtime/backend/cuda/matrix_loader.h"
#include "runtime/backend/cuda/phase.h"
#include "runtime/backend/cuda/step_operations.h"

#include "runtime/base/error.h"
#include "runtime/base/log.h"

namespace yoke::cuda {
namespace {

class Loader final : public WeightLoader {
 public:
  Loader(const DeviceParts& parts, Workspace& work)
      : stream_(parts.stream), work_(work), pool_(parts.device, work.shape.dtype, parts.progress) {}

  const float* load_vector(std::span<const float> values) override {
    const std::size_t bytes = sizeof(float) * padded_width(static_cast<int>(values.size()));
    void* vector = work_.vectors.emplace_back(stream_.allocate_zeroed(bytes)).get();
    stream_.copy(vector, values.data(), values.size_bytes());
    return static_cast<const float*>(vector);
  }

  const Matrix& load_matrix(std::vector<MatrixSource> parts) override {
    DeviceMatrix& matrix = work_.matrices.emplace_back();
    fill_matrix(matrix, std::move(parts), stream_, pool_);
    matrices_.push_back(&matrix);
    return matrix;
  }

  const Experts& load_experts(std::vector<ExpertSource> sources) override {
    DeviceExperts& experts = work_.experts.emplace_back();
    fill_experts(experts, std::move(sources), work_.shape, stream_, pool_);
    return experts;
  }

  void finish() {
    pool_.finish();
    for (const DeviceMatrix* matrix : matrices_) work_.projector.admit(*matrix);
    stream_.drain();
  }

 private:
  Stream& stream_;
  Workspace& work_;
  UploadPool pool_;
  std::vector<const DeviceMatrix*> matrices_;
};

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const DeviceParts& parts, const LocalShape& shape)
      : parts_(parts), work_(std::make_unique<Workspace>(parts, shape)) {}

  ~CudaExecutor() override {
    const Device::Scope scope(parts_.device);
    work_.reset();
  }

  void load_weights(const std::function<void(WeightLoader&)>& load) override {
    const Phase phase(parts_.device, "load");
    Loader loader(parts_, *work_);
    load(loader);
    loader.finish();
    work_->projector.await_blas();
  }

  void submit(const StepPlan& plan, const Forward& forward) override {
    const Phase phase(parts_.device, plan.tokens.size() == plan.sequences.size() ? "decode" : "prefill");
    const StepView step = work_->steps.begin(plan);
    const auto run = [&] { return run_operations(parts_, *work_, step, forward); };
    const StepOutput output = step.is_decode && parts_.graphs != nullptr ? replay(step, run) : run();
    if (output == StepOutput::sampled && step.masked) {
      masked_step_ = step;
    } else {
      work_->steps.finish(output == StepOutput::sampled ? static_cast<int>(plan.requests.size()) : 0);
    }
  }

  // The sampler is queued behind the forward pass, so the device never waits for the host inside a graph.
  void supply_masks(const StepMasks& masks) override {
    const Phase phase(parts_.device, "sample");
    work_->sampler.sample(masked_step_, work_->steps.upload_masks(masks));
    work_->steps.finish(static_cast<int>(masks.of_request.size()));
  }

  bool step_finished() override {
    const Device::Scope scope(parts_.device);
    return work_->steps.oldest_finished();
  }

  std::vector<Sample> collect() override {
    const Phase phase(parts_.device, "collect");
    std::vector<Sample> samples = work_->steps.collect();
    parts_.collectives.throw_if_failed();
    parts_.progress.advance();
    return samples;
  }

  std::uint64_t experts_read() override {
    const Device::Scope scope(parts_.device);
    return work_->mixer.experts_read();
  }

 private:
  struct Recording {
    cudaGraphExec_t graph = nullptr;
    StepOutput output{};
  };

  StepOutput replay(const StepView& step, const std::function<StepOutput()>& run) {
    const bool gathers_logits = !step.masked && step.gathers_logits && parts_.tensor_ranks.size() > 1;
    Recording& recording = recordings_[{step.rows, step.masked, gathers_logits, step.whole.decodes.count > 0,
                                        step.whole.shorts.count > 0}];
    if (recording.graph == nullptr) {
      const Phase phase(parts_.device, "capture");
      recording.graph = parts_.graphs->emplace_back(parts_.stream.capture([&] { recording.output = run(); })).get();
      log::debug("captured the decode graph for batches of {}", step.rows);
    }
    check(cudaGraphLaunch(recording.graph, parts_.stream.handle()), "launching a graph");
    return recording.output;
  }

  DeviceParts parts_;
  std::unique_ptr<Workspace> work_;  // By pointer, so that it can be freed with the device current.
  std::map<std::tuple<int, bool, bool, bool, bool>, Recording> recordings_;
  StepView masked_step_{};
};

}  // namespace

std::unique_ptr<Executor> make_executor(const DeviceParts& parts, const LocalShape& shape) {
  if (shape.dtype == DType::float32) throw InputError("float32 runs on the CPU only: use --dtype bfloat16 or float16");
  const Phase phase(parts.device, "prepare");
  return std::make_unique<CudaExecutor>(parts, shape);
}

}  // namespace yoke::cuda
