// The back end for hosts without a GPU.
#include "runtime/backend/device.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "runtime/backend/cpu/executor.h"
#include "runtime/backend/cpu/matrix.h"
#include "runtime/backend/cpu/workspace.h"
#include "runtime/backend/sizes.h"
#include "runtime/base/error.h"

namespace yoke {
namespace cpu {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(const Mesh& mesh, Progress& progress, int threads)
      : mesh_(mesh), progress_(progress), pool_(threads, progress) {}

  [[nodiscard]] std::string name() const override {
    return fmt::format("CPU ({} thread{})", pool_.size(), pool_.size() == 1 ? "" : "s");
  }
  [[nodiscard]] std::size_t free_memory() const override { return available_memory(); }
  double measure_read_bandwidth() override { return read_bandwidth(pool_); }

  std::vector<AllReduceTiming> check_collectives(int rounds) override {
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
    return {{"mpi", false, values.size() * sizeof(float), rounds, time.count() / std::max(rounds, 1)}};
  }

  Buffer allocate_zeroed(std::size_t bytes) override { return allocate(bytes); }
  void write(void* device, std::span<const std::byte> host) override {
    std::ranges::copy(host, static_cast<std::byte*>(device));
  }
  void read(std::span<std::byte> host, const void* device) override {
    std::copy_n(static_cast<const std::byte*>(device), host.size(), host.begin());
  }

  std::unique_ptr<Executor> make_executor(const LocalShape& shape) override {
    return cpu::make_executor(shape, mesh_, pool_);
  }

  void close() override {}
  void abort() noexcept override {}

 private:
  Mesh mesh_;
  Progress& progress_;
  ThreadPool pool_;
};

std::size_t workspace_bytes(const LocalShape& shape, int tensor_ranks) {
  return Workspace{.shape = shape, .tensor_ranks = tensor_ranks, .allocates = false}.bytes;
}

}  // namespace
}  // namespace cpu

BackendSizes cpu_sizes() {
  return {.matrix = cpu::PanelMatrix::bytes,
          .expert_gate = cpu::PanelMatrix::bytes,
          .expert_down = cpu::PanelMatrix::bytes,
          .input_copy = [](const MatrixSource&, const LocalShape&) { return std::size_t{0}; },
          .executor = cpu::workspace_bytes};
}

std::unique_ptr<Device> make_cpu_device(const Mesh& mesh, Progress& progress, int threads) {
  return std::make_unique<cpu::CpuDevice>(mesh, progress, threads);
}

}  // namespace yoke
