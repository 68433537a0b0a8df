#pragma once
#include <string>

#include "runtime/base/error.h"

namespace yoke {

// Why a job failed, as all of its ranks are told.
struct Verdict {
  int status = 1;  // The exit status.
  std::string message;
  bool needs_abort = false;  // Some rank may be unable to exit by itself.
};

// What every wait throws once the job has a verdict. Under run_job() it has been printed already.
class JobError : public RunError {
 public:
  explicit JobError(const Verdict& verdict) : RunError(verdict.message) {}
};

}  // namespace yoke
