#pragma once
#include <functional>

#include "kernels/cuda/fill.h"
#include "runtime/backend/cuda/device.h"

namespace yoke::cuda {

// Polls until done() holds. `watch` runs between polls and ends the wait by throwing.
void poll_until(const std::function<bool()>& done, const std::function<void()>& watch);

// The one stream that steps run on. No wait blocks inside CUDA, where a dead peer would hold it for ever.
class Stream {
 public:
  Stream(const Device& device, std::function<void()> watch);

  void set_dtype(DType dtype) { dtype_ = dtype; }
  // Before any work is planned.
  void set_multiprocessors(int multiprocessors) { multiprocessors_ = multiprocessors; }
  void set_features(Features features) { features_ = features; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  [[nodiscard]] Features features() const { return features_; }

  // For the next of our own kernels.
  Launch launch();
  // For a copy or a collective. The kernel after it starts only when it has ended.
  cudaStream_t handle();

  DeviceMemory allocate_zeroed(std::size_t bytes);
  // Either way, and finished on return.
  void copy(void* to, const void* from, std::size_t bytes);
  Graph capture(const std::function<void()>& work);
  // Runs the work, and returns how long the device took.
  double microseconds(const std::function<void()>& work);

  [[nodiscard]] bool has_passed(const Event& event) const;
  void wait(const Event& event) const;
  void drain();

 private:
  StreamHandle stream_ = make_stream();
  std::function<void()> watch_;
  DType dtype_ = DType::bfloat16;
  int multiprocessors_;
  int shared_bytes_;
  Features features_;
  bool follows_kernel_ = false;
};

}  // namespace yoke::cuda
