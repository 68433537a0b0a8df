#include "runtime/comm/hard_exit.h"

#include <csignal>
#include <cstdlib>
#include <ctime>

#include "runtime/base/log.h"
#include "runtime/comm/stop_signal.h"

namespace yoke {

void HardExit::arm(Seconds delay, int status, std::string error) {
  const std::lock_guard lock(mutex_);
  deadline_ = {delay, status, std::move(error)};
}

// mpirun kills the ranks a second after its SIGTERM, or as soon as one exits. So only the first to leave is heard.
void HardExit::end_on_signal(int rank, const std::string& error) {
  const std::lock_guard lock(mutex_);
  after_signal_ = {Seconds(rank == 0 ? 0.2 : rank == 1 ? 0.6 : 2), 0, rank < 2 ? error : ""};
  earlier_signals_ = count_stop_signals();
}

void HardExit::leave_signals_alone() {
  const std::lock_guard lock(mutex_);
  after_signal_.reset();
}

void HardExit::settle(Seconds delay, int status) {
  const std::lock_guard lock(mutex_);
  deadline_ = {delay, status, ""};
  settled_ = true;
}

void HardExit::count_down(const std::stop_token& dismissal) {
  constexpr std::chrono::milliseconds kTick{100};
  const auto tick = [&](Deadline& deadline, int status) {
    if ((deadline.remaining -= kTick).count() > 0) return;
    if (!deadline.error.empty()) log::error("{}", deadline.error);
    std::_Exit(status);
  };
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, dismissal, kTick, [&] { return dismissal.stop_requested(); })) {
    if (deadline_) tick(*deadline_, deadline_->status);
    if (after_signal_ && !settled_ && count_stop_signals() > earlier_signals_)
      tick(*after_signal_, 128 + caught_stop_signal());
  }
}

void kill_self_after(std::chrono::duration<double> delay) {
  sigevent event{.sigev_signo = SIGKILL, .sigev_notify = SIGEV_SIGNAL};
  const itimerspec once{.it_value = {.tv_sec = std::chrono::ceil<std::chrono::seconds>(delay).count()}};
  timer_t timer{};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) == 0) timer_settime(timer, 0, &once, nullptr);
}

}  // namespace yoke
