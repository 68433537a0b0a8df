#pragma once
#include <chrono>
#include <string_view>

namespace yoke {

// A child process, "yoke-sentinel", which kills this one should it stay stopped while no heartbeat would tell.
// It shares this process's group, so a launcher that suspends the job suspends it too. It ends with this process.
class Sentinel {
 public:
  // Forks, so make it before any thread starts. Throws RunError.
  explicit Sentinel(std::chrono::duration<double> longest_stop);

  // From now on, until stand_down() or this process's exit. `error` is logged before the kill, unless it is empty.
  void watch(std::string_view error) const;
  void stand_down() const;

 private:
  // Never closed: the sentinel must outlast every destructor and exit handler.
  int channel_;
};

}  // namespace yoke
