#include "launcher/mpirun_guard.h"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "launcher/process.h"
#include "launcher/rank_protocol.h"
#include "runtime/base/error.h"

namespace yoke::launcher {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};

sigset_t all_signals() {
  sigset_t all;
  sigfillset(&all);
  return all;
}

}  // namespace

// A remote shell to a lost host would hold our output open. While mpirun is stopped, its children's ids stay theirs.
void kill_mpirun(pid_t mpirun) {
  kill(mpirun, SIGSTOP);
  std::ifstream children(fmt::format("/proc/{0}/task/{0}/children", mpirun));
  for (pid_t child = 0; children >> child;) {
    std::ifstream command(fmt::format("/proc/{}/cmdline", child));
    for (std::string word; std::getline(command, word, '\0');) {
      // Only the command that starts a daemon has this parameter.
      if (word.find("ess_base_vpid") != std::string::npos) kill(child, SIGKILL);
    }
  }
  kill(mpirun, SIGKILL);
}

MpirunGuard::MpirunGuard(pid_t mpirun) {
  const pid_t yokerun = getpid();
  process_ = fork();
  if (process_ < 0) throw RunError("cannot start mpirun's guard: " + errno_text());
  if (process_ > 0) return;
  const sigset_t all = all_signals();
  sigprocmask(SIG_SETMASK, &all, nullptr);
  // With a group and a command line of its own, it escapes what is aimed at yokerun.
  setpgid(0, 0);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
  become("/proc/self/exe", {kGuardName, std::string(kGuardMpirun), std::to_string(yokerun), std::to_string(mpirun)});
}

MpirunGuard::~MpirunGuard() {
  // Once it has been collected, its id may be another's.
  if (waitpid(process_, nullptr, WNOHANG) != 0) return;
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

void guard_mpirun(pid_t yokerun, pid_t mpirun) {
  prctl(PR_SET_NAME, kGuardName);
  // Unlike the id, this file never comes to mean another process.
  const FileDescriptor status = open_status(std::to_string(mpirun));
  // This signal wakes even a guard that was stopped along with the job.
  prctl(PR_SET_PDEATHSIG, SIGCONT);
  const sigset_t all = all_signals();
  while (getppid() == yokerun) sigwaitinfo(&all, nullptr);

  // The kernel has told mpirun to abort, which it can do only while it runs.
  if (!ProcessStatus(status).has_ended()) kill(mpirun, SIGCONT);
  const auto deadline = std::chrono::steady_clock::now() + kTimeToCleanUp;
  while (!ProcessStatus(status).has_ended()) {
    if (std::chrono::steady_clock::now() > deadline) return kill_mpirun(mpirun);
    std::this_thread::sleep_for(kPollInterval);
  }
}

}  // namespace yoke::launcher
