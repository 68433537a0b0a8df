#pragma once
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "runtime/comm/sentinel.h"

namespace yoke {

// Ends the process if a library call never returns. Its thread calls neither MPI nor CUDA, so nothing can block it.
class HardExit {
 public:
  // A `sentinel` stands in for the thread while the process is stopped.
  explicit HardExit(std::optional<Sentinel> sentinel);
  HardExit(const HardExit&) = delete;
  HardExit& operator=(const HardExit&) = delete;
  ~HardExit();

  // Replaces the last deadline. Time that the process spends suspended does not count. `error` is logged unless empty.
  void arm(std::chrono::duration<double> delay, int status, std::string error);
  // For the times without a heartbeat. `rank` describes this one, or is empty where the job has its error already.
  void forbid_long_stops(const std::string& rank) const;
  void allow_long_stops() const;

 private:
  void count_down();

  const std::optional<Sentinel> sentinel_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::optional<std::chrono::duration<double>> remaining_;
  int status_ = 1;
  std::string error_;
  bool dismissed_ = false;
  std::thread thread_;
};

}  // namespace yoke
