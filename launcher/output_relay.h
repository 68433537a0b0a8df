#pragma once
#include <poll.h>

#include <string>
#include <vector>

#include "runtime/base/file.h"

namespace yoke::launcher {

// A pipe from mpirun to this process's stdout or stderr, for output that yokerun must see.
class OutputRelay {
 public:
  // `marks` are texts to look out for.
  explicit OutputRelay(int stream, std::vector<std::string> marks = {});

  [[nodiscard]] int inlet() const { return inlet_.get(); }
  // What copy() is waiting for.
  [[nodiscard]] pollfd event() const;
  [[nodiscard]] bool has_more() const;
  // Copies what it can without blocking, and reports the first failure on stdout.
  void copy();

  [[nodiscard]] bool lost_output() const { return lost_output_; }
  [[nodiscard]] bool saw_mark() const { return saw_mark_; }

 private:
  void look_for_marks(std::string_view bytes);

  int stream_;
  std::vector<std::string> marks_;
  FileDescriptor inlet_;
  FileDescriptor outlet_;
  std::string recent_ = "\n";  // A mark may come in two pieces.
  bool lost_output_ = false;
  bool saw_mark_ = false;
};

bool is_ready(pollfd event);
// Whether stdout is something other than a terminal, pipe or socket.
bool stdout_is_file();
// Whether stderr goes to the same place, as after `2>&1`.
bool stderr_follows_stdout();

}  // namespace yoke::launcher
