#include "launcher/supervisor.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <iterator>

#include "launcher/mpirun_guard.h"
#include "launcher/process.h"
#include "launcher/rank_protocol.h"
#include "runtime/base/error.h"
#include "runtime/base/strings.h"

namespace yoke::launcher {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// mpirun ends its job on this signal too, and unlike SIGTERM and SIGINT we leave it unblocked.
constexpr int kAbortSignal = SIGHUP;
constexpr int kTickMilliseconds = 200;
// After a failure, mpirun waits without limit for the daemon of a host that is down.
constexpr auto kTimeToAbort = 7s;
// How long a failed job's reader may take nothing.
constexpr auto kLongestStall = 5s;
// yoke's status for bad input. A batch job that has it may have run to its end.
constexpr int kBadInputStatus = 2;
// A rank that has not started yet misses the stop signal, so a young job gets it again.
constexpr auto kStartUpTime = 10s;
constexpr auto kRepeatInterval = 1s;
constexpr std::size_t kMostAnswerBytes = std::size_t{1} << 28;

constexpr int status_after(int signal) { return 128 + signal; }

constexpr bool asks_to_stop(int signal) { return signal == SIGTERM || signal == SIGINT || signal == SIGQUIT; }

sigset_t set_of(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

// Nobody is left to read the output.
constexpr bool is_hangup(int signal) { return signal == SIGHUP || signal == SIGPIPE; }

// Collects every child that has ended, as PID 1 must. Returns mpirun's exit status once it has one.
std::optional<int> reap(pid_t mpirun) {
  std::optional<int> result;
  int status = 0;
  for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (child == mpirun) result = WIFEXITED(status) ? WEXITSTATUS(status) : status_after(WTERMSIG(status));
  }
  return result;
}

// A slow reader of the output is a good reason for mpirun to linger.
bool reader_delays_mpirun(const std::vector<OutputRelay>& relays) {
  if (std::ranges::any_of(relays, &OutputRelay::is_backed_up)) return true;
  return std::ranges::count(relays, STDOUT_FILENO, &OutputRelay::stream) == 0 && !is_ready({STDOUT_FILENO, POLLOUT, 0});
}

// The steps from the first stop signal, or a failure, to the end of mpirun.
class Ending {
 public:
  Ending(pid_t mpirun, int stop_signal, std::chrono::duration<double> grace)
      : mpirun_(mpirun), stop_signal_(stop_signal), grace_(grace) {}

  void on_signal(int signal) {
    if (signal == SIGQUIT || (signal == SIGINT && cause_ != 0)) kill_ranks();
    if (cause_ != 0) return;
    cause_ = signal;
    stopped_at_ = Clock::now();
    send_stop();
  }

  void on_hangup(int signal) {
    if (cause_ == 0) cause_ = signal;
    kill_ranks(kAbortSignal);
  }

  void on_failure() { failed_ = true; }

  void on_tick(bool excused) {
    const Clock::time_point now = Clock::now();
    if (abandoned_) return;
    if (!failed_ || excused) excused_at_ = now;
    if (now - excused_at_ > kTimeToAbort) {
      abandoned_ = true;
      kill_mpirun(mpirun_);
      print_unless_blocked("the job has failed, and mpirun was still waiting for a host that does not answer");
    } else if (killed_) {
      if (now - killed_at_ > kTimeToCleanUp) kill_mpirun(mpirun_);
    } else if (cause_ != 0 && now - stopped_at_ >= grace_) {
      if (stop_signal_ != kAbortSignal) {
        print_unless_blocked(fmt::format("killing the ranks that still run after --grace {:g}", grace_.count()));
      }
      kill_ranks();
    } else if (cause_ != 0 && stop_signal_ == kStopSignal && sent_at_ - started_at_ < kStartUpTime &&
               now - sent_at_ > kRepeatInterval) {
      send_stop();
    }
  }

  // The first signal, or 0.
  [[nodiscard]] int cause() const { return cause_; }

  // A job that was told to stop waits for its reader no longer than for its ranks.
  [[nodiscard]] Clock::time_point output_deadline() const {
    if (killed_) return Clock::now() + kTimeToCleanUp;
    return cause_ == 0 ? Clock::time_point::max() : stopped_at_ + std::chrono::duration_cast<Clock::duration>(grace_);
  }

  // The ranks' own status stands, unless it only tells how we ended them.
  [[nodiscard]] int exit_status(int status) const {
    if (abandoned_) return cause_ != 0 ? status_after(cause_) : 1;
    const bool our_doing = killed_ || status == status_after(SIGTERM) || status == status_after(SIGUSR1);
    return cause_ != 0 && (our_doing || stop_signal_ == kAbortSignal) ? status_after(cause_) : status;
  }

 private:
  void send_stop() {
    sent_at_ = Clock::now();
    kill(mpirun_, stop_signal_);
  }

  void kill_ranks(int signal = kKillSignal) {
    if (killed_) return;
    killed_ = true;
    killed_at_ = Clock::now();
    kill(mpirun_, signal);
  }

  pid_t mpirun_;
  int stop_signal_;
  std::chrono::duration<double> grace_;
  int cause_ = 0;
  bool killed_ = false;
  bool failed_ = false;
  bool abandoned_ = false;
  Clock::time_point excused_at_;
  Clock::time_point started_at_ = Clock::now();
  Clock::time_point stopped_at_;
  Clock::time_point sent_at_;
  Clock::time_point killed_at_;
};

}  // namespace

Supervisor::Supervisor() {
  const sigset_t handled = set_of({SIGCHLD, SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2, SIGALRM});
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &handled, nullptr);
  signals_ = FileDescriptor(signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!signals_) throw RunError("cannot start mpirun: " + errno_text());
  // The guards are orphans from birth, and a container's first process may never collect them.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

pid_t Supervisor::start(const Invocation& mpirun, const Streams& streams) {
  const sigset_t stops = set_of({SIGTERM, SIGINT});
  const timespec no_time{};
  if (const int signal = sigtimedwait(&stops, nullptr, &no_time); signal > 0) throw EarlyExit(status_after(signal));
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw RunError("cannot start mpirun: " + errno_text());
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, kAbortSignal);
  if (getppid() != parent) _exit(1);
  // mpirun stays in our process group, where it can read the terminal, but is deaf to what is sent to all of it.
  sigprocmask(SIG_SETMASK, &stops, nullptr);
  for (int stream = 0; stream < std::ssize(streams); ++stream) {
    if (streams.at(stream) >= 0) dup2(streams.at(stream), stream);
  }
  mpirun.execute();
}

int Supervisor::next_signal(Relays& relays) const {
  std::vector<pollfd> events{{signals_.get(), POLLIN, 0}};
  for (const OutputRelay& relay : relays) std::ranges::copy(relay.events(), std::back_inserter(events));
  poll(events.data(), events.size(), kTickMilliseconds);
  for (OutputRelay& relay : relays) relay.copy();
  signalfd_siginfo signal{};
  return read(signals_.get(), &signal, sizeof signal) > 0 ? static_cast<int>(signal.ssi_signo) : 0;
}

int Supervisor::wait(pid_t mpirun, int stop_signal, std::chrono::duration<double> grace, Relays& relays,
                     bool yoke_status) const {
  const FileDescriptor mpirun_status = open_status(std::to_string(mpirun));
  const MpirunGuard guard(mpirun);
  Ending ending(mpirun, stop_signal, grace);
  std::optional<int> status;
  while (!status) {
    const int signal = next_signal(relays);
    if (asks_to_stop(signal)) {
      ending.on_signal(signal);
    } else if (is_hangup(signal)) {
      ending.on_hangup(signal);
    } else if (signal > 0 && signal != SIGCHLD) {
      kill(mpirun, signal);
    } else if (ending.cause() == 0 && ProcessStatus(mpirun_status).has_signal("ShdPnd", SIGTERM)) {
      ending.on_signal(SIGTERM);  // Someone sent it to mpirun alone.
    }
    if (std::ranges::any_of(relays, &OutputRelay::saw_mark)) ending.on_failure();
    status = reap(mpirun);
    if (!status) ending.on_tick(reader_delays_mpirun(relays));
  }
  const int result = ending.exit_status(*status);
  const bool failed = yoke_status && ending.cause() == 0 && result != 0 && result != kBadInputStatus;
  return drain(relays, result, failed, ending.output_deadline());
}

int Supervisor::drain(Relays& relays, int status, bool failed, Clock::time_point deadline) const {
  const auto is_awaited = [&](const OutputRelay& relay) {
    return relay.has_more() && !(failed && relay.stall() > kLongestStall);
  };
  int signal = 0;
  // Time that yokerun spent suspended looks like a stall until the reader has been tried again.
  for (OutputRelay& relay : relays) relay.copy();
  while (!asks_to_stop(signal) && !is_hangup(signal) && std::ranges::any_of(relays, is_awaited)) {
    signal = next_signal(relays);
    if (Clock::now() > deadline) break;
  }
  if (std::ranges::none_of(relays, &OutputRelay::has_more)) return status;
  if (signal != SIGPIPE) print_unless_blocked("the rest of the output is dropped, because it was not read in time");
  if (status != 0) return status;
  return asks_to_stop(signal) || is_hangup(signal) ? status_after(signal) : 1;
}

int Supervisor::run_job(const Invocation& mpirun, int stop_signal, std::chrono::duration<double> grace,
                        const FailureSigns& signs) const {
  Relays relays;
  Streams streams{-1, -1, -1};
  // mpirun would wait for ever on a pipe that nobody reads, without a word of how the job ended.
  const auto may_stall = [&](int stream) { return signs.yoke_status && is_pipe_or_socket(stream); };
  // mpirun drops what it cannot write to a full disk, and still exits with 0.
  if (stdout_is_file() || may_stall(STDOUT_FILENO)) {
    streams[STDOUT_FILENO] = relays.emplace_back(STDOUT_FILENO).inlet();
    if (stderr_follows_stdout()) streams[STDERR_FILENO] = streams[STDOUT_FILENO];
  }
  if (!signs.marks.empty() || (streams[STDERR_FILENO] < 0 && may_stall(STDERR_FILENO))) {
    streams[STDERR_FILENO] = relays.emplace_back(STDERR_FILENO, signs.marks).inlet();
  }
  const int status = wait(start(mpirun, streams), stop_signal, grace, relays, signs.yoke_status);
  return status == 0 && std::ranges::any_of(relays, &OutputRelay::lost_output) ? 1 : status;
}

Words Supervisor::collect_answers(const Invocation& mpirun) const {
  const FileDescriptor output = memory_file("");
  Relays none;
  const FileDescriptor no_input(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const pid_t child = start(mpirun, {no_input.get(), output.get(), -1});
  if (const int status = wait(child, kAbortSignal, kTimeToCleanUp, none); status != 0) throw EarlyExit(status);
  Words answers;
  for (const std::string& line : split(read_file(path_of(output), kMostAnswerBytes), '\n')) {
    const std::size_t mark = line.find(kAnswerMark);
    if (mark != std::string::npos) answers.push_back(line.substr(mark + kAnswerMark.size()));
  }
  return answers;
}

}  // namespace yoke::launcher
