#pragma once
#include <poll.h>

#include <chrono>
#include <deque>
#include <string>
#include <vector>

#include "runtime/base/file.h"

namespace yoke::launcher {

// A pipe from mpirun to this process's stdout or stderr, for output that yokerun must see. It holds what its reader has
// not taken yet, so that a reader that stalls does not keep mpirun from ending.
class OutputRelay {
 public:
  // `marks` are texts to look out for.
  explicit OutputRelay(int stream, std::vector<std::string> marks = {});

  [[nodiscard]] int inlet() const { return inlet_.get(); }
  [[nodiscard]] int stream() const { return stream_; }
  // What copy() is waiting for.
  [[nodiscard]] std::vector<pollfd> events() const;
  [[nodiscard]] bool has_more() const;
  // Whether mpirun has to wait for a reader that is slow, but still reading.
  [[nodiscard]] bool is_backed_up() const;
  // For how long the reader has left output waiting, and taken none.
  [[nodiscard]] std::chrono::duration<double> stall() const;
  // Copies what it can without blocking, and reports the first failure on stdout.
  void copy();

  [[nodiscard]] bool lost_output() const { return lost_output_; }
  [[nodiscard]] bool saw_mark() const { return saw_mark_; }

 private:
  void take_in();
  void pass_on();
  void look_for_marks(std::string_view bytes);

  int stream_;
  std::vector<std::string> marks_;
  FileDescriptor inlet_;
  FileDescriptor outlet_;
  std::deque<char> held_;
  std::chrono::steady_clock::time_point moved_at_;
  std::string recent_ = "\n";  // A mark may come in two pieces.
  bool lost_output_ = false;
  bool saw_mark_ = false;
};

bool is_ready(pollfd event);
// Waiting for a reader of stderr would keep yokerun from ending the job.
void print_unless_blocked(std::string_view text);
bool is_pipe_or_socket(int stream);
// Whether stdout is something other than a terminal, pipe or socket.
bool stdout_is_file();
// Whether stderr goes to the same place, as after `2>&1`.
bool stderr_follows_stdout();

}  // namespace yoke::launcher
