#pragma once
#include "runtime/base/file.h"

namespace yoke::launcher {

// mpirun drops what it cannot write, and still exits with 0. So output that is bound for a file goes through yokerun,
// which notices a full disk. A terminal, pipe or socket is left to mpirun.
class OutputRelay {
 public:
  OutputRelay();

  // What mpirun is to write to, and what to poll. Both are negative where nothing is relayed.
  [[nodiscard]] int inlet() const { return inlet_.get(); }
  [[nodiscard]] int outlet() const { return outlet_.get(); }
  // True after `2>&1`, where both streams take the same way to keep their order.
  [[nodiscard]] bool carries_stderr() const { return carries_stderr_; }

  // Copies all that is waiting to stdout, and reports the first failure.
  void copy();
  [[nodiscard]] bool lost_output() const { return lost_output_; }

 private:
  FileDescriptor inlet_;
  FileDescriptor outlet_;
  bool carries_stderr_ = false;
  bool lost_output_ = false;
};

}  // namespace yoke::launcher
