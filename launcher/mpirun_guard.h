#pragma once
// Ends mpirun when it cannot end itself: it may be stopped, or blocked on output that nobody reads.
#include <sys/types.h>

#include <chrono>

namespace yoke::launcher {

// How long mpirun gets to end a job and remove its files, before it is killed.
constexpr std::chrono::seconds kTimeToCleanUp{3};

// Also kills its remote shells. The ranks are left to their guards.
void kill_mpirun(pid_t mpirun);

// Owns a child process, "yoke-guard", which sleeps until yokerun is killed, and then sees to it that mpirun ends.
class MpirunGuard {
 public:
  explicit MpirunGuard(pid_t mpirun);
  MpirunGuard(const MpirunGuard&) = delete;
  MpirunGuard& operator=(const MpirunGuard&) = delete;
  ~MpirunGuard();

 private:
  pid_t process_;
};

// The work of that process, in the role kGuardMpirun.
void guard_mpirun(pid_t yokerun, pid_t mpirun);

}  // namespace yoke::launcher
