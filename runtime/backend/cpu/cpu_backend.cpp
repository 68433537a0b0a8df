// The back end for hosts without a GPU. A step runs inside submit(), with float32 activations.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/norm.h"
#include "kernels/cpu/rope.h"
#include "kernels/cpu/sample.h"
#include "runtime/backend/backend.h"
#include "runtime/backend/cpu/matrix.h"
#include "runtime/backend/cpu/memory.h"
#include "runtime/backend/cpu/thread_pool.h"
#include "runtime/base/error.h"

namespace yoke {
namespace cpu {
namespace {

// Requests answered in one pass over the head. It bounds the memory for logits.
constexpr int kSampleBatch = 8 * kTileRows;

Rows rows_of(const Tensor& tensor) { return {static_cast<float*>(tensor.data), tensor.stride()}; }

const PanelMatrix& panels_of(const Matrix& matrix) { return static_cast<const PanelMatrix&>(matrix); }

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Mesh& mesh, Progress& progress, int threads)
      : mesh_(mesh), progress_(progress), pool_(threads, progress) {}

  [[nodiscard]] std::string device_name() const override {
    return fmt::format("CPU ({} thread{})", pool_.size(), pool_.size() == 1 ? "" : "s");
  }
  [[nodiscard]] std::size_t free_memory() const override { return available_memory(); }
  double measure_read_bandwidth() override { return read_bandwidth(pool_); }

  std::vector<AllReduceTiming> check_all_reduce(int rounds) override {
    const int ranks = mesh_.tensor.size();
    std::vector<float> values(4096);
    std::chrono::duration<double, std::micro> time{};
    for (int round = 0; round < rounds; ++round) {
      // Small integers, so every order of summation is exact.
      const auto term = [round](int i, int weight) { return static_cast<float>((i + round) % 61 * weight); };
      for (int i = 0; i < std::ssize(values); ++i) values[i] = term(i, mesh_.tensor.rank() + 1);
      const auto start = std::chrono::steady_clock::now();
      mesh_.tensor.all_reduce_sum(values);
      time += std::chrono::steady_clock::now() - start;
      for (int i = 0; i < std::ssize(values); ++i) {
        const float expected = term(i, ranks * (ranks + 1) / 2);
        if (values[i] != expected) {
          throw RunError(fmt::format("an MPI all-reduce gave {} where the sum is {}", values[i], expected));
        }
      }
      progress_.advance();
    }
    return {{"mpi", false, time.count() / std::max(rounds, 1)}};
  }

  void prepare(const LocalShape& shape) override {
    shape_ = shape;
    const HeadLayout& heads = shape.heads;
    const int widest =
        std::max({shape.hidden, (heads.query_heads + 2 * heads.kv_heads) * heads.head_dim, 2 * shape.ffn});
    const std::size_t padded_vocabulary = static_cast<std::size_t>(shard()) * mesh_.tensor.size();
    products_ = reserve(static_cast<std::size_t>(shape.limits.rows) * widest + kRowAlignment);
    sampled_rows_ = reserve(std::size_t{kSampleBatch} * shape.hidden);
    shard_logits_ = reserve(std::size_t{kSampleBatch} * shard());
    gathered_logits_ = reserve(kSampleBatch * padded_vocabulary);
    const auto per_thread = static_cast<std::ptrdiff_t>(3 * padded_vocabulary);
    sample_scratch_ = {reserve(pool_.size() * per_thread), per_thread};
    tokens_.reserve(shape.limits.rows);

    // Whole groups share the reading of their KV head. Single heads keep all threads busy when rows are few.
    for (int h = 0; h < heads.query_heads; ++h) {
      const int kv_head = (h + heads.group_offset) / heads.group_size;
      single_heads_.push_back({h, 1, kv_head});
      if (h > 0 && head_runs_.back().kv_head == kv_head && head_runs_.back().count < kMaxAttentionHeads) {
        ++head_runs_.back().count;
      } else {
        head_runs_.push_back(single_heads_.back());
      }
    }
  }

  [[nodiscard]] DType activation_dtype() const override { return DType::float32; }
  Buffer allocate_zeroed(std::size_t bytes) override { return allocate(bytes); }
  void write(void* device, std::span<const std::byte> host) override {
    std::ranges::copy(host, static_cast<std::byte*>(device));
  }
  void read(std::span<std::byte> host, const void* device) override {
    std::copy_n(static_cast<const std::byte*>(device), host.size(), host.begin());
  }

  std::unique_ptr<Matrix> load_matrix(std::vector<MatrixSource> parts, std::span<const float> bias) override {
    return std::make_unique<PanelMatrix>(parts, bias, shape_.dtype, pool_);
  }
  void finish_loading() override {}

  void submit(const StepPlan& plan, const std::function<void()>& forward) override {
    plan_ = &plan;
    tokens_.clear();
    rows_follow_requests_ = false;
    for (const SequenceSpan& sequence : plan.sequences) {
      for (int i = 0; i < sequence.rows; ++i) {
        tokens_.push_back({sequence.context - sequence.rows + i, &plan.pages[sequence.first_page]});
      }
    }
    previous_samples_.swap(samples_);
    samples_.clear();
    forward();
    uncollected_.push_back(samples_);
  }
  [[nodiscard]] bool step_finished() override { return true; }
  std::vector<Sample> collect() override {
    std::vector<Sample> samples = std::move(uncollected_.at(0));
    uncollected_.pop_front();
    return samples;
  }

  void embed(const Matrix& table, const Norm& norm) override {
    const Rows rows{products_, shape_.hidden};
    for_each_row([&](int row) {
      int token = plan_->tokens[row];
      if (token < 0) token = previous_samples_.at(pending_token(token)).chosen.token;
      token -= mesh_.tensor.rank() * shard();
      if (token >= 0 && token < panels_of(table).outputs()) {
        panels_of(table).copy_row(token, rows[row]);
      } else {
        std::fill_n(rows[row], shape_.hidden, 0.0F);
      }
      std::fill_n(rows_of(norm.residual)[row], shape_.hidden, 0.0F);
    });
    reduce_into_residual(norm);
  }

  void receive_from_previous_stage(const Norm& norm) override {
    mesh_.pipeline.receive(step_bytes(norm.residual), mesh_.pipeline.rank() - 1);
    for_each_row([&](int row) { normalize(norm, row); });
  }

  void project_qkv(const Matrix& weights, Tensor input, const Rotary& rotary, Tensor queries, KvCache cache) override {
    const Rows qkv = project(weights, input);
    for_each_row([&](int row) {
      rotate_and_cache({qkv[row], tokens_[row].position, rotary.frequencies, rotary.scale, rotary.query_norm,
                        rotary.key_norm, rotary.epsilon, rows_of(queries)[row], pages_of(cache, row)});
    });
  }

  void attend(Tensor queries, KvCache cache, int window, Tensor output) override {
    const auto& runs = rows() * std::ssize(head_runs_) >= pool_.size() ? head_runs_ : single_heads_;
    // Head by head, so that neighbouring tasks find the same keys in cache.
    pool_.for_each(static_cast<int>(runs.size()) * rows(), [&](int task, int /*thread*/) {
      const HeadRun& run = runs[task / rows()];
      const int row = task % rows();
      const int end = tokens_[row].position + 1;
      const int offset = run.first * shape_.heads.head_dim;
      attend_heads({rows_of(queries)[row] + offset, run.count, run.kv_head, window > 0 ? std::max(end - window, 0) : 0,
                    end, pages_of(cache, row), rows_of(output)[row] + offset});
    });
  }

  void keep_requested_rows(Tensor attended, Tensor residual) override {
    const std::vector<SampleRequest>& requests = plan_->requests;
    if (std::ssize(requests) >= rows()) return;
    tokens_.resize(std::max<std::size_t>(requests.size(), 1));
    for (const Tensor& tensor : {attended, residual}) {
      const Rows kept{products_, tensor.columns};
      for (int i = 0; i < std::ssize(requests); ++i)
        std::copy_n(rows_of(tensor)[requests[i].row], tensor.columns, kept[i]);
      for (int i = 0; i < std::ssize(requests); ++i) std::copy_n(kept[i], tensor.columns, rows_of(tensor)[i]);
    }
    rows_follow_requests_ = true;
  }

  void project_gated(const Matrix& weights, Tensor input, Tensor output) override {
    const Rows both = project(weights, input);
    const int width = panels_of(weights).outputs() / 2;
    for_each_row([&](int row) { apply_gate(both[row], both[row] + width, width, rows_of(output)[row]); });
  }

  void project_residual(const Matrix& weights, Tensor input, const Norm& norm) override {
    project(weights, input);
    reduce_into_residual(norm);
  }

  void send_to_next_stage(Tensor residual) override {
    mesh_.pipeline.send(step_bytes(residual), mesh_.pipeline.rank() + 1);
  }

  void sample(const Matrix& head, Tensor normed) override {
    const auto requests = static_cast<int>(plan_->requests.size());
    if (requests == 0) return;
    samples_.resize(requests);
    for (int first = 0; first < requests; first += kSampleBatch) {
      sample_batch(panels_of(head), rows_of(normed), first, std::min(kSampleBatch, requests - first));
    }
    // One rank draws: unlike CPUs round differently, and a near tie could part them.
    if (mesh_.tensor.size() > 1) mesh_.tensor.broadcast(std::as_writable_bytes(std::span(samples_)), 0);
  }

  void close() override {}
  void abort() noexcept override {}

 private:
  struct Token {
    int position;
    const std::int32_t* page_table;
  };

  struct HeadRun {
    int first;
    int count;
    int kv_head;
  };

  [[nodiscard]] int rows() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] int shard() const { return vocabulary_shard(shape_.vocabulary, mesh_.tensor.size()); }
  [[nodiscard]] KvPages pages_of(KvCache cache, int row) const {
    return {cache.data, shape_.dtype, shape_.heads, tokens_[row].page_table};
  }
  [[nodiscard]] std::span<std::byte> step_bytes(Tensor tensor) const {
    tensor.rows = rows();
    return {static_cast<std::byte*>(tensor.data), tensor.bytes()};
  }

  float* reserve(std::size_t floats) {
    return static_cast<float*>(scratch_.emplace_back(allocate(floats * sizeof(float))).get());
  }

  template <class Work>
  void for_each_row(const Work& work) {
    constexpr int kRowsPerTask = 4;
    pool_.for_each(ceil_div(rows(), kRowsPerTask), [&](int task, int /*thread*/) {
      for (int row = task * kRowsPerTask; row < std::min(rows(), (task + 1) * kRowsPerTask); ++row) work(row);
    });
  }

  Rows project(const Matrix& weights, const Tensor& input) {
    const Rows output{products_, panels_of(weights).outputs()};
    panels_of(weights).multiply(rows_of(input), rows(), output, pool_);
    return output;
  }

  void normalize(const Norm& norm, int row) const {
    rms_norm(rows_of(norm.residual)[row], norm.weight, norm.epsilon, shape_.hidden, rows_of(norm.normed)[row]);
  }

  // Adds every tensor rank's products [rows, hidden] to the residual; then the norm.
  void reduce_into_residual(const Norm& norm) {
    const Rows sums{products_, shape_.hidden};
    if (mesh_.tensor.size() > 1) mesh_.tensor.all_reduce_sum({sums[0], sums[rows()]});
    for_each_row([&](int row) {
      float* residual = rows_of(norm.residual)[row];
      std::transform(residual, residual + shape_.hidden, sums[row], residual, std::plus());
      normalize(norm, row);
    });
  }

  void sample_batch(const PanelMatrix& head, Rows normed, int first, int count) {
    const SampleRequest* requests = &plan_->requests[first];
    const Rows inputs{sampled_rows_, shape_.hidden};
    for (int i = 0; i < count; ++i) {
      std::copy_n(normed[rows_follow_requests_ ? first + i : requests[i].row], shape_.hidden, inputs[i]);
    }
    const Rows mine{shard_logits_, shard()};
    head.multiply(inputs, count, mine, pool_);

    const int ranks = mesh_.tensor.size();
    const Rows all = ranks > 1 ? Rows{gathered_logits_, shard()} : mine;  // [ranks, count, shard]
    if (ranks > 1) {
      mesh_.tensor.all_gather(std::as_bytes(std::span(mine[0], mine[count])),
                              std::as_writable_bytes(std::span(all[0], all[std::ptrdiff_t{ranks} * count])));
    }
    if (mesh_.tensor.rank() != 0) return;
    pool_.for_each(count, [&](int i, int thread) {
      float* const logits = sample_scratch_[thread];
      float* end = logits;
      for (int rank = 0; rank < ranks; ++rank) end = std::copy_n(all[rank * count + i], shard(), end);
      samples_[first + i] = sample_token({{logits, logits + shape_.vocabulary}, requests[i], plan_->edits.data(), end});
    });
  }

  Mesh mesh_;
  Progress& progress_;
  ThreadPool pool_;
  LocalShape shape_{};
  std::vector<HeadRun> head_runs_;
  std::vector<HeadRun> single_heads_;

  std::vector<Buffer> scratch_;
  float* products_ = nullptr;         // [rows, the last projection's outputs]
  float* sampled_rows_ = nullptr;     // [kSampleBatch, hidden]
  float* shard_logits_ = nullptr;     // [kSampleBatch, shard]
  float* gathered_logits_ = nullptr;  // [ranks, kSampleBatch, shard]
  Rows sample_scratch_{};             // [threads, 3 * vocabulary]

  const StepPlan* plan_ = nullptr;  // Valid inside submit().
  std::vector<Token> tokens_;       // [rows]
  bool rows_follow_requests_ = false;
  std::vector<Sample> samples_;
  std::vector<Sample> previous_samples_;
  std::deque<std::vector<Sample>> uncollected_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const Mesh& mesh, Progress& progress, int threads) {
  return std::make_unique<cpu::CpuBackend>(mesh, progress, threads);
}

}  // namespace yoke
