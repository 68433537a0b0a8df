#pragma once
// What the model and the engine need from a device. The operations are cut where fusion happens.
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/step.h"
#include "runtime/backend/matrix_source.h"
#include "runtime/backend/step_plan.h"
#include "runtime/base/progress.h"
#include "runtime/base/tensor.h"
#include "runtime/comm/mesh.h"

namespace yoke {

// Weights [outputs, inputs] and their bias, in a layout that only the back end that loaded them knows.
class Matrix {
 public:
  virtual ~Matrix() = default;
};

// This rank's sizes. They fix the back end's own scratch memory.
struct LocalShape {
  // Of dense weights and the KV cache. On the CPU, weights keep a 16-bit source's type under float32, which is exact.
  DType dtype;
  int hidden;
  HeadLayout heads;
  int ffn;
  int vocabulary;  // The whole of it. Rank r owns ids from r * vocabulary_shard(); the last ranks may own fewer, or
                   // none.
  StepLimits limits;
};

constexpr int vocabulary_shard(int vocabulary, int ranks) { return ceil_div(vocabulary, ranks); }

// The end of every block: normed = rms_norm(residual) * weight.
struct Norm {
  Tensor residual;      // [rows, hidden] float32, the same on every tensor rank
  const float* weight;  // [hidden]
  float epsilon;
  Tensor normed;  // [rows, hidden]. Within a step only the operations below may read it: they may do part of the norm.
};

// RoPE turns elements i and i + head_dim / 2 by position * frequencies[i], and multiplies both by `scale`.
struct Rotary {
  const float* frequencies;  // [head_dim / 2]
  float scale = 1;
  const float* query_norm = nullptr;  // [head_dim]: RMSNorm of each head before RoPE, where the model has it
  const float* key_norm = nullptr;
  float epsilon = 0;
};

// One layer's keys and values: pages * kv_page_bytes(), in the back end's own layout. Slots that no step has written
// may hold anything, NaN included.
struct KvCache {
  void* data;
};

constexpr std::size_t kv_page_bytes(const HeadLayout& heads, DType dtype) {
  return std::size_t{2} * heads.kv_heads * kPageTokens * heads.head_dim * size_of(dtype);
}

struct AllReduceTiming {
  std::string path;  // "mpi", "nccl" or "peer"
  bool captured;
  double microseconds;
};

// Calls come from one thread, and leave its current CUDA device as it was. Every rank makes the same calls.
class Backend {
 public:
  // Releases what close() or abort() left. Never waits for another rank.
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string device_name() const = 0;
  [[nodiscard]] virtual std::size_t free_memory() const = 0;
  // Bytes a second, measured now. Unlike the rest, one rank may call it alone.
  virtual double measure_read_bandwidth() = 0;
  // Runs `rounds` all-reduces on each path in use, checks their values and times them. Throws RunError on a wrong sum.
  virtual std::vector<AllReduceTiming> check_all_reduce(int rounds) = 0;

  // Takes the scratch memory for a model. Once, before any weights are loaded.
  virtual void prepare(const LocalShape& shape) = 0;
  // Of the activations other than the residual.
  [[nodiscard]] virtual DType activation_dtype() const = 0;
  virtual Buffer allocate_zeroed(std::size_t bytes) = 0;
  // Blocking copies, outside any step.
  virtual void write(void* device, std::span<const std::byte> host) = 0;
  virtual void read(std::span<std::byte> host, const void* device) = 0;

  // Stacks the rows of `parts`, which have equal columns. `bias` is empty or has one value a row.
  // The values may arrive in the background until finish_loading(), so the matrix must live until then or abort().
  virtual std::unique_ptr<Matrix> load_matrix(std::vector<MatrixSource> parts, std::span<const float> bias) = 0;
  virtual void finish_loading() = 0;

  // Starts a step. `forward` calls the operations below, which act on the plan's rows. It must make the same calls
  // for every plan, because a back end may record it once and replay it.
  virtual void submit(const StepPlan& plan, const std::function<void()>& forward) = 0;
  // Whether collect() would return at once.
  [[nodiscard]] virtual bool step_finished() = 0;
  // Waits for the oldest uncollected step. One sample a request, or none if the step did not call sample().
  virtual std::vector<Sample> collect() = 0;

  // residual = the tokens' rows of the table, which is this rank's vocabulary shard; then the norm.
  virtual void embed(const Matrix& table, const Norm& norm) = 0;
  // residual = what the previous stage sent; then the norm.
  virtual void receive_from_previous_stage(const Norm& norm) = 0;
  // weights: three parts, for queries, keys and values. Rotates, writes queries [rows, query_heads * head_dim] and
  // caches the rest.
  virtual void project_qkv(const Matrix& weights, Tensor input, const Rotary& rotary, Tensor queries,
                           KvCache cache) = 0;
  // Causal attention, scaled by head_dim^-0.5. A token sees its last `window` positions, itself included; 0 is all.
  virtual void attend(Tensor queries, KvCache cache, int window, Tensor output) = 0;
  // After the last attention only the requests' rows matter. The back end may move them within these tensors, and
  // leave the others out of the operations that follow.
  virtual void keep_requested_rows(Tensor attended, Tensor residual) = 0;
  // weights: two parts, gate and up. output = silu(gate) * up.
  virtual void project_gated(const Matrix& weights, Tensor input, Tensor output) = 0;
  // residual += the sum over tensor ranks of the projection and each rank's bias; then the norm.
  virtual void project_residual(const Matrix& weights, Tensor input, const Norm& norm) = 0;
  virtual void send_to_next_stage(Tensor residual) = 0;
  // head: this rank's vocabulary shard. Answers the plan's requests, with the same result on every tensor rank.
  virtual void sample(const Matrix& head, Tensor normed) = 0;

  // The orderly end, which all ranks reach together.
  virtual void close() = 0;
  // The end after a failure, when peers may be dead and the device stuck. Call it before any buffer is freed.
  virtual void abort() noexcept = 0;
};

struct CudaOptions {
  int device = 0;  // CUDA's ordinal.
  bool graphs = true;
  bool peer_all_reduce = false;
  // Bounds a kernel's wait for a peer.
  std::chrono::milliseconds peer_timeout{60'000};
};

// What this build's CUDA back end has really loaded. Needs no GPU.
struct CudaLibraries {
  bool built = false;       // False in a CPU-only build, where the rest is empty.
  int runtime_version = 0;  // 1000 * major + 10 * minor
  int driver_version = 0;   // Likewise; 0 without a driver.
  int nccl_version = 0;     // 10000 * major + 100 * minor + patch
  std::string nccl_path;
};

CudaLibraries cuda_libraries();

// `mesh`'s groups and `progress` must outlive the back end. threads = 0 uses the cores that this rank may run on.
std::unique_ptr<Backend> make_cpu_backend(const Mesh& mesh, Progress& progress, int threads);
// Collective: starts NCCL. Throws InputError in a CPU-only build.
std::unique_ptr<Backend> make_cuda_backend(const Mesh& mesh, Progress& progress, const CudaOptions& options);

}  // namespace yoke
