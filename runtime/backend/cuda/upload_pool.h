#pragma once
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/cuda/launch.h"
#include "runtime/backend/cuda/device.h"
#include "runtime/base/progress.h"

namespace yoke::cuda {

// Threads that bring weights to the device, each through a pinned buffer and a stream of its own. While some read
// files, others copy.
class UploadPool {
 public:
  static constexpr std::size_t kStagingBytes = std::size_t{4} << 20;

  struct Lane {
    Launch launch;
    std::byte* staging;  // Pinned.
    std::byte* scratch;  // As large, on the device.
    // Call it before the staging buffer is filled again.
    void wait() const;
  };
  using Task = std::function<void(const Lane&)>;

  UploadPool(const Device& device, DType dtype, Progress& progress);
  // Drops the tasks that have not begun.
  ~UploadPool();
  UploadPool(const UploadPool&) = delete;
  UploadPool& operator=(const UploadPool&) = delete;

  // `host_bytes` is what the task allocates while it runs. Tasks wait their turn to keep the total bounded.
  void add(Task task, std::size_t host_bytes = 0);
  // Waits for all tasks, and throws what the first to fail threw.
  void finish();

 private:
  struct Queued {
    Task task;
    std::size_t host_bytes;
  };

  void work();
  void run_tasks();

  const Device& device_;
  DType dtype_;
  Progress& progress_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Queued> queue_;
  int added_ = 0, running_ = 0;
  std::size_t host_bytes_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::jthread> threads_;
};

}  // namespace yoke::cuda
