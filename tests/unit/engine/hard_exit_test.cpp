#include "runtime/comm/hard_exit.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <functional>

#include "runtime/comm/stop_signal.h"
#include "tests/support/catch.h"

namespace yoke {
namespace {

// Of a process that reaches the end of its teardown, gets SIGTERM, and is then stuck.
int status_after(const std::function<void(HardExit&)>& earlier) {
  const pid_t child = fork();
  if (child == 0) {
    catch_stop_signals();
    HardExit hard_exit;
    earlier(hard_exit);
    hard_exit.end_on_signal(0, "");
    std::raise(SIGTERM);
    std::this_thread::sleep_for(std::chrono::seconds(20));
    std::_Exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  REQUIRE(WIFEXITED(status));
  return WEXITSTATUS(status);
}

TEST_CASE("a signal ends a rank that has no heartbeat, unless a verdict has settled its end") {
  constexpr int kVerdict = 7;
  const HardExit::Seconds delay{1};
  CHECK(status_after([&](HardExit& hard_exit) { hard_exit.arm(delay, kVerdict, ""); }) == 128 + SIGTERM);
  CHECK(status_after([&](HardExit& hard_exit) { hard_exit.settle(delay, kVerdict); }) == kVerdict);
}

}  // namespace
}  // namespace yoke
