#pragma once
#include <algorithm>
#include <chrono>
#include <thread>

namespace yoke {

// Paces a polling loop. It spins, then yields the core, then sleeps for a small share of the time waited so far:
// short waits end promptly, and long ones cost next to nothing.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Backoff(Clock::duration stay_awake = std::chrono::milliseconds(1)) : stay_awake_(stay_awake) {}

  void pause() const {
    const Clock::duration waited = Clock::now() - start_;
    if (waited < kSpin) return;
    if (waited < stay_awake_) return std::this_thread::yield();
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, kLongestSleep));
  }

 private:
  static constexpr std::chrono::microseconds kSpin{20};
  static constexpr std::chrono::milliseconds kLongestSleep{5};

  Clock::duration stay_awake_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace yoke
