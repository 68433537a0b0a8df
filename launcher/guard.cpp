#include "launcher/guard.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>

#include "launcher/process.h"
#include "launcher/rank_protocol.h"

namespace yoke::launcher {
namespace {

// The same on x86-64 and aarch64. Kernel headers older than 5.3, such as conda's, have no name for it.
constexpr long kPidfdOpen = 434;

constexpr int kPollMilliseconds = 200;

// Tools that look for a rank by its command line or environment must not find its guard.
void shed_identity(char** arguments) {
  const std::size_t room = std::strlen(arguments[0]);
  for (char** list : {arguments, environ}) {
    for (char** text = list; *text != nullptr; ++text) std::memset(*text, 0, std::strlen(*text));
  }
  std::strncpy(arguments[0], kGuardName, room);
  prctl(PR_SET_NAME, kGuardName);
}

// A program written for mpirun may expect its warning as SIGUSR1.
int stop_signal_for(const ProcessStatus& rank) {
  return rank.has_signal("SigCgt", SIGUSR1) && !rank.has_signal("SigCgt", SIGTERM) ? SIGUSR1 : SIGTERM;
}

// Open MPI leaves its shared memory files for mpirun to remove.
void remove_shared_memory(pid_t rank) {
  std::ifstream maps("/proc/" + std::to_string(rank) + "/maps");
  for (std::string word; maps >> word;) {
    const std::string name = word.substr(word.rfind('/') + 1);
    if (name.starts_with("vader_segment.") || name.starts_with("sm_segment.")) unlink(word.c_str());
  }
}

// The parent is polled for: the kernel's death signal follows the thread that forked, which Open MPI may end early.
void watch(const FileDescriptor& status, const FileDescriptor& exit_notice, const std::string& parent) {
  sigset_t all;
  sigfillset(&all);
  const FileDescriptor signals(signalfd(-1, &all, SFD_NONBLOCK));
  std::array<pollfd, 2> events{{{signals.get(), POLLIN, 0}, {exit_notice.get(), POLLIN, 0}}};
  bool stopping = false;
  while (true) {
    poll(events.data(), events.size(), kPollMilliseconds);
    const ProcessStatus rank(status);
    for (signalfd_siginfo signal{}; read(signals.get(), &signal, sizeof signal) > 0;) {
      if (signal.ssi_signo == kKillSignal) kill(0, SIGKILL);
      if (signal.ssi_signo == kStopSignal && !stopping) kill(0, stop_signal_for(rank));
      stopping |= signal.ssi_signo == kStopSignal || signal.ssi_signo == SIGTERM;
    }
    // What a rank leaves running after an ordinary end is its own business, as under mpirun.
    if (rank.has_ended() && !stopping) return;
    if (rank.has_ended()) kill(0, SIGKILL);
    if (rank.field("PPid") != parent) {
      remove_shared_memory(getpgrp());
      kill(0, SIGKILL);
    }
  }
}

}  // namespace

void start_guard(char** arguments) {
  setpgid(0, 0);
  const FileDescriptor status = open_status("self");
  // Only makes the guard leave sooner, so a kernel without it does no harm.
  const FileDescriptor exit_notice(static_cast<int>(syscall(kPidfdOpen, getpid(), 0)));
  const std::string parent = ProcessStatus(status).field("PPid");
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  // Forking twice spares the program a child that it did not make.
  const pid_t middle = fork();
  if (middle == 0) {
    shed_identity(arguments);
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
    if (fork() == 0) watch(status, exit_notice, parent);
    _exit(0);
  }
  if (middle > 0) waitpid(middle, nullptr, 0);
  sigprocmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace yoke::launcher
