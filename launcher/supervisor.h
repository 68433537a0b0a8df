#pragma once
#include <array>
#include <chrono>
#include <csignal>
#include <stdexcept>
#include <string>
#include <vector>

#include "launcher/invocation.h"
#include "launcher/output_relay.h"

namespace yoke::launcher {

// A run of mpirun that came before the job failed or was interrupted. mpirun has said why.
class EarlyExit : public std::exception {
 public:
  explicit EarlyExit(int status) : status_(status) {}
  [[nodiscard]] int status() const { return status_; }

 private:
  int status_;
};

// How to tell that a job has failed, where mpirun may not end by itself.
struct FailureSigns {
  Words marks;  // mpirun must end soon after one of these appears on its stderr.
  // The job is yoke's, so its status tells whether it failed, and a failed one does not wait for a stalled reader.
  bool yoke_status = false;
};

// Runs mpirun as a child, and stands between it and the signals that would make it kill the ranks.
class Supervisor {
 public:
  // Takes over this process's signals, so make it before any thread starts.
  Supervisor();

  // Returns the exit status. After SIGTERM or SIGINT, mpirun relays `stop_signal` and the ranks have `grace`.
  [[nodiscard]] int run_job(const Invocation& mpirun, int stop_signal, std::chrono::duration<double> grace,
                            const FailureSigns& signs = {}) const;
  // Runs a job without stdin, and returns its lines that start with kAnswerMark, without it. Throws EarlyExit.
  [[nodiscard]] Words collect_answers(const Invocation& mpirun) const;

 private:
  // What replaces mpirun's stdin, stdout and stderr, unless it is negative.
  using Streams = std::array<int, 3>;
  using Relays = std::vector<OutputRelay>;

  [[nodiscard]] static pid_t start(const Invocation& mpirun, const Streams& streams);
  [[nodiscard]] int wait(pid_t mpirun, int stop_signal, std::chrono::duration<double> grace, Relays& relays,
                         bool yoke_status = false) const;
  // Passes on the output that is left once mpirun has ended with `status`, and returns yokerun's.
  [[nodiscard]] int drain(Relays& relays, int status, bool failed,
                          std::chrono::steady_clock::time_point deadline) const;
  // Waits a moment for a signal or for output, which it copies. Returns the signal, or 0.
  [[nodiscard]] int next_signal(Relays& relays) const;

  FileDescriptor signals_;
};

}  // namespace yoke::launcher
