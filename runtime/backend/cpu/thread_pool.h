#pragma once
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/base/progress.h"

namespace yoke::cpu {

// Runs loops on the calling thread and its helpers. A loop ends when its tasks do, so a helper that the system has not
// scheduled delays nobody. Waiting threads poll briefly, yielding their core, and then sleep.
class ThreadPool {
 public:
  // threads counts the caller; 0 is one for each core that the caller may run on. Each task is reported to `progress`.
  ThreadPool(int threads, Progress& progress);
  ~ThreadPool();

  [[nodiscard]] int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`. The first exception skips the rest and is rethrown here.
  template <class Task>
  void for_each(int count, const Task& task) {
    run({count, &task,
         [](const void* state, int index, int thread) { (*static_cast<const Task*>(state))(index, thread); }});
  }

 private:
  struct Loop {
    int count;
    const void* state;
    void (*call)(const void* state, int index, int thread);
  };

  void run(const Loop& loop);
  void take_tasks(int thread);
  void stop();
  template <class Condition>
  void wait_until(const Condition& ready);
  void wake_sleepers();

  Progress& progress_;
  Loop loop_{};  // Read only by a thread that holds a task, which keeps the loop from ending.
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> helpers_;
};

}  // namespace yoke::cpu
