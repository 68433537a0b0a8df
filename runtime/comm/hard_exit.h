#pragma once
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace yoke {

// Ends the process if a library call never returns. Its thread calls neither MPI nor CUDA, so nothing can block it.
class HardExit {
 public:
  using Seconds = std::chrono::duration<double>;

  // Replaces the last deadline. Time that the process spends suspended does not count. `error` is logged unless empty.
  void arm(Seconds delay, int status, std::string error);
  // For the times without a heartbeat, when the launcher's SIGTERM is the only sign that another rank has died: from
  // now on a stop signal ends the process. Rank 0 logs `error`, or else rank 1.
  void end_on_signal(int rank, const std::string& error);
  void leave_signals_alone();
  // For a failure that has been reported: a silent deadline, which no signal cuts short from now on.
  void settle(Seconds delay, int status);

 private:
  struct Deadline {
    Seconds remaining;
    int status;
    std::string error;
  };

  void count_down(const std::stop_token& dismissal);

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::optional<Deadline> deadline_;
  std::optional<Deadline> after_signal_;
  int earlier_signals_ = 0;
  bool settled_ = false;
  std::jthread thread_{[this](const std::stop_token& dismissal) { count_down(dismissal); }};
};

// Has the kernel kill this process, even if it is stopped by then. For its last moments, when no other rank would
// notice.
void kill_self_after(std::chrono::duration<double> delay);

}  // namespace yoke
