#include "runtime/comm/sentinel.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/base/log.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr const char* kName = "yoke-sentinel";
constexpr int kTickMilliseconds = 100;
constexpr Seconds kLongestTick{0.5};  // A longer gap means that the sentinel was suspended too.

// The first byte of an order.
constexpr char kWatch = 'w';
constexpr char kStandDown = 's';

// Tools that look for a rank by its name, command line or environment must not find its sentinel.
void shed_identity() {
  std::ifstream file("/proc/self/cmdline");
  const std::string arguments(std::istreambuf_iterator<char>(file), {});
  const std::size_t start = arguments.find(program_invocation_name);  // A loader's own arguments may come first.
  if (start != std::string::npos && !arguments.empty()) {
    std::strncpy(program_invocation_name, kName, arguments.size() - start - 1);
  }
  for (char** entry = environ; *entry != nullptr; ++entry) std::memset(*entry, 0, std::strlen(*entry));
  prctl(PR_SET_NAME, kName);
}

void heed_only_job_control() {
  sigset_t blocked;
  sigfillset(&blocked);
  for (const int signal : {SIGTSTP, SIGTTIN, SIGTTOU}) sigdelset(&blocked, signal);
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
}

// A debugger's hold is another state, and does not count.
bool is_stopped(const FileDescriptor& status) {
  std::array<char, 512> text{};
  return pread(status.get(), text.data(), text.size() - 1, 0) > 0 && std::strstr(text.data(), "\nState:\tT") != nullptr;
}

void keep_watch(int channel, pid_t rank, const FileDescriptor& status, Seconds longest_stop) {
  std::string order(1, kStandDown);
  Seconds stopped_for{0};
  while (stopped_for <= longest_stop) {
    const Clock::time_point before = Clock::now();
    pollfd event{channel, POLLIN, 0};
    if (poll(&event, 1, order[0] == kWatch ? kTickMilliseconds : -1) > 0) {
      std::array<char, 1024> bytes{};
      const ssize_t size = read(channel, bytes.data(), bytes.size());
      if (size <= 0) return;
      order.assign(bytes.data(), size);
    }
    const Seconds tick = std::min<Seconds>(Clock::now() - before, kLongestTick);
    stopped_for = order[0] == kWatch && is_stopped(status) ? stopped_for + tick : Seconds{0};
  }
  pollfd log_has_room{STDERR_FILENO, POLLOUT, 0};
  if (order.size() > 1 && poll(&log_has_room, 1, 0) > 0) log::error("{}", order.substr(1));
  if (getppid() == rank) kill(rank, SIGKILL);
}

void give_order(int channel, char kind, std::string_view error) {
  const std::string order = kind + std::string(error);
  // A job goes on without a sentinel that someone has killed.
  send(channel, order.data(), order.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

int start_sentinel(Seconds longest_stop) {
  const pid_t rank = getpid();
  const FileDescriptor status(open("/proc/self/status", O_RDONLY | O_CLOEXEC));
  std::array<int, 2> ends{};
  const pid_t child = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0 ? fork() : -1;
  if (child < 0) throw RunError("cannot start the rank's sentinel: " + errno_text());
  if (child > 0) {
    close(ends[1]);
    return ends[0];
  }
  heed_only_job_control();
  for (const int unused : {ends[0], STDIN_FILENO, STDOUT_FILENO}) close(unused);
  shed_identity();
  keep_watch(ends[1], rank, status, longest_stop);
  _exit(0);
}

}  // namespace

Sentinel::Sentinel(Seconds longest_stop) : channel_(start_sentinel(longest_stop)) {}

void Sentinel::watch(std::string_view error) const { give_order(channel_, kWatch, error); }

void Sentinel::stand_down() const { give_order(channel_, kStandDown, ""); }

}  // namespace yoke
