#pragma once

namespace yoke {

// How long-running code talks to the watchdog. Both calls are cheap and safe from any thread.
class Progress {
 public:
  virtual ~Progress() = default;
  // Work was done: restarts the deadline.
  virtual void advance() = 0;
  // Every polling loop calls this. Throws RunError once any rank has failed or the deadline has passed.
  virtual void throw_if_failed() = 0;
};

// For work outside a job, such as a test of one operation.
class Unwatched final : public Progress {
 public:
  void advance() override {}
  void throw_if_failed() override {}
};

}  // namespace yoke
