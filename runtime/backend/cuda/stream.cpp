#include "runtime/backend/cuda/stream.h"

#include <fmt/core.h>

#include <chrono>
#include <thread>
#include <utility>

#include "runtime/base/error.h"

namespace yoke::cuda {
namespace {

bool is_ready(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check(status, "running kernels");
  return true;
}

Features require_kernels(const cudaDeviceProp& gpu) {
  Features features{};
  if (const cudaError_t status = read_features(features); status != cudaSuccess) {
    throw RunError(
        fmt::format("the {} cannot load this build's kernels ({}): rebuild with CUDA_ARCHS={}{}, or update the driver",
                    &gpu.name[0], cudaGetErrorString(status), gpu.major, gpu.minor));
  }
  return features;
}

}  // namespace

void poll_until(const std::function<bool()>& done, const std::function<void()>& watch) {
  using namespace std::chrono_literals;
  const auto stop_spinning = std::chrono::steady_clock::now() + 20ms;
  while (!done()) {
    watch();
    std::chrono::steady_clock::now() < stop_spinning ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
  }
}

Stream::Stream(const Device& device, std::function<void()> watch)
    : watch_(std::move(watch)),
      multiprocessors_(device.properties().multiProcessorCount),
      shared_bytes_(static_cast<int>(device.properties().sharedMemPerMultiprocessor)),
      features_(require_kernels(device.properties())) {}

Launch Stream::launch() {
  return {stream_.get(), dtype_, multiprocessors_, std::exchange(follows_kernel_, true) && features_.overlap,
          shared_bytes_};
}

cudaStream_t Stream::handle() {
  follows_kernel_ = false;
  return stream_.get();
}

DeviceMemory Stream::allocate_zeroed(std::size_t bytes) {
  DeviceMemory memory = allocate_device(bytes);
  check(cudaMemsetAsync(memory.get(), 0, bytes, handle()), "clearing memory");
  drain();
  return memory;
}

void Stream::copy(void* to, const void* from, std::size_t bytes) {
  drain();  // A copy of pageable memory would otherwise wait inside CUDA.
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle()), "copying");
  drain();
}

Graph Stream::capture(const std::function<void()>& work) {
  // Relaxed, because NCCL may connect, and so allocate, on the first use of an algorithm.
  check(cudaStreamBeginCapture(handle(), cudaStreamCaptureModeRelaxed), "starting a capture");
  cudaGraph_t recorded = nullptr;
  try {
    work();
    check(cudaGetLastError(), "capturing kernels");
  } catch (...) {
    if (cudaStreamEndCapture(handle(), &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    throw;
  }
  check(cudaStreamEndCapture(handle(), &recorded), "ending a capture");
  const Handle<cudaGraph_t, cudaGraphDestroy> owner(recorded);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, recorded, 0), "instantiating a graph");
  return Graph(graph);
}

double Stream::microseconds(const std::function<void()>& work) {
  const Event begin = make_event(cudaEventDefault);
  const Event end = make_event(cudaEventDefault);
  check(cudaEventRecord(begin.get(), handle()), "timing");
  work();
  check(cudaGetLastError(), "launching kernels");
  check(cudaEventRecord(end.get(), handle()), "timing");
  wait(end);
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, begin.get(), end.get()), "timing");
  return 1e3 * milliseconds;
}

bool Stream::has_passed(const Event& event) const {
  watch_();
  return is_ready(cudaEventQuery(event.get()));
}

void Stream::wait(const Event& event) const {
  poll_until([&] { return is_ready(cudaEventQuery(event.get())); }, watch_);
}

void Stream::drain() {
  poll_until([&] { return is_ready(cudaStreamQuery(handle())); }, watch_);
}

}  // namespace yoke::cuda
