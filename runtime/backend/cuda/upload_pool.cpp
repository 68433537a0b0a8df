#include "runtime/backend/cuda/upload_pool.h"

#include <algorithm>
#include <chrono>

#include "runtime/base/cores.h"

namespace yoke::cuda {
namespace {

constexpr std::size_t kMaxHostBytes = std::size_t{1} << 30;
// A thread's pinned buffer and stream take as long to make as several small tasks do to run.
constexpr int kTasksForAThread = 8;

std::size_t thread_limit() { return std::clamp<std::size_t>(allowed_cores().size(), 4, 16); }

}  // namespace

void UploadPool::Lane::wait() const {
  check(cudaGetLastError(), "uploading weights");
  check(cudaStreamSynchronize(launch.stream), "uploading weights");
}

UploadPool::UploadPool(const Device& device, DType dtype, Progress& progress)
    : device_(device), dtype_(dtype), progress_(progress) {}

UploadPool::~UploadPool() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void UploadPool::add(Task task, std::size_t host_bytes) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back({std::move(task), host_bytes});
  if (added_++ % kTasksForAThread == 0 && threads_.size() < thread_limit()) threads_.emplace_back([this] { work(); });
  changed_.notify_one();
}

void UploadPool::finish() {
  std::unique_lock lock(mutex_);
  const auto done = [&] { return failure_ || (queue_.empty() && running_ == 0); };
  while (!changed_.wait_for(lock, std::chrono::milliseconds(20), done)) progress_.throw_if_failed();
  if (failure_) std::rethrow_exception(failure_);
}

void UploadPool::work() {
  const Device::Scope scope(device_);
  try {
    run_tasks();
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    stopping_ = true;
    changed_.notify_all();
  }
}

void UploadPool::run_tasks() {
  const PinnedMemory staging = allocate_pinned(kStagingBytes);
  const DeviceMemory scratch = allocate_device(kStagingBytes);
  const StreamHandle stream = make_stream();
  const Lane lane{
      {stream.get(), dtype_, 0, false}, static_cast<std::byte*>(staging.get()), static_cast<std::byte*>(scratch.get())};
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] {
      return stopping_ ||
             (!queue_.empty() && (host_bytes_ == 0 || host_bytes_ + queue_.front().host_bytes <= kMaxHostBytes));
    });
    if (stopping_) return;
    const Queued next = std::move(queue_.front());
    queue_.pop_front();
    ++running_;
    host_bytes_ += next.host_bytes;
    lock.unlock();
    next.task(lane);
    lane.wait();
    progress_.advance();
    lock.lock();
    --running_;
    host_bytes_ -= next.host_bytes;
    if (next.host_bytes > 0 || queue_.empty()) changed_.notify_all();
  }
}

}  // namespace yoke::cuda
