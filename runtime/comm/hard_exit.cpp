#include "runtime/comm/hard_exit.h"

#include <cstdlib>

#include "runtime/base/log.h"

namespace yoke {

HardExit::HardExit(std::optional<Sentinel> sentinel) : sentinel_(sentinel), thread_([this] { count_down(); }) {}

HardExit::~HardExit() {
  {
    const std::lock_guard lock(mutex_);
    dismissed_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void HardExit::arm(std::chrono::duration<double> delay, int status, std::string error) {
  const std::lock_guard lock(mutex_);
  remaining_ = delay;
  status_ = status;
  error_ = std::move(error);
}

void HardExit::forbid_long_stops(const std::string& rank) const {
  if (sentinel_)
    sentinel_->watch(rank.empty() ? "" : rank + " was stopped for longer than step_timeout, and is killed");
}

void HardExit::allow_long_stops() const {
  if (sentinel_) sentinel_->stand_down();
}

void HardExit::count_down() {
  constexpr std::chrono::milliseconds kTick{250};
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, kTick, [this] { return dismissed_; })) {
    if (!remaining_) continue;
    *remaining_ -= kTick;
    if (remaining_->count() >= 0) continue;
    if (!error_.empty()) log::error("{}", error_);
    std::_Exit(status_);
  }
}

}  // namespace yoke
