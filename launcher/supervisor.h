#pragma once
#include <chrono>
#include <csignal>
#include <stdexcept>
#include <string>
#include <vector>

#include "launcher/invocation.h"

namespace yoke::launcher {

// A run of mpirun that came before the job failed or was interrupted. mpirun has said why.
class EarlyExit : public std::exception {
 public:
  explicit EarlyExit(int status) : status_(status) {}
  [[nodiscard]] int status() const { return status_; }

 private:
  int status_;
};

// Runs mpirun as a child, and stands between it and the signals that would make it kill the ranks.
class Supervisor {
 public:
  // Takes over this process's signals, so make it before any thread starts.
  Supervisor();

  // Returns the exit status. After SIGTERM or SIGINT, mpirun relays `stop_signal` and the ranks have `grace`.
  [[nodiscard]] int run_job(const Invocation& mpirun, int stop_signal, std::chrono::duration<double> grace) const;
  // Runs a job without stdin, and returns its lines that start with kAnswerMark, without it. Throws EarlyExit.
  [[nodiscard]] Words collect_answers(const Invocation& mpirun) const;

 private:
  // `output` replaces stdout, unless it is negative.
  [[nodiscard]] static pid_t start(const Invocation& mpirun, int output);
  [[nodiscard]] int wait(pid_t mpirun, int stop_signal, std::chrono::duration<double> grace) const;

  sigset_t handled_{};
};

}  // namespace yoke::launcher
