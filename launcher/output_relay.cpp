#include "launcher/output_relay.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>

#include "launcher/process.h"
#include "runtime/base/error.h"

namespace yoke::launcher {
namespace {

constexpr std::size_t kLongestMark = 64;
// As much as a pipe holds. The limit keeps a flood of output from delaying a signal.
constexpr int kPiecesAtOnce = 16;

}  // namespace

bool is_ready(pollfd event) { return poll(&event, 1, 0) > 0; }

OutputRelay::OutputRelay(int stream, std::vector<std::string> marks) : stream_(stream), marks_(std::move(marks)) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw RunError("cannot start mpirun: " + errno_text());
  outlet_ = FileDescriptor(ends[0]);
  inlet_ = FileDescriptor(ends[1]);
}

bool OutputRelay::has_more() const { return is_ready({outlet_.get(), POLLIN, 0}); }

pollfd OutputRelay::event() const {
  return has_more() ? pollfd{stream_, POLLOUT, 0} : pollfd{outlet_.get(), POLLIN, 0};
}

void OutputRelay::copy() {
  std::FILE* file = stream_ == STDOUT_FILENO ? stdout : stderr;
  std::array<char, PIPE_BUF> piece{};
  for (int i = 0; i < kPiecesAtOnce && has_more() && is_ready({stream_, POLLOUT, 0}); ++i) {
    const std::size_t size = std::max<ssize_t>(read(outlet_.get(), piece.data(), piece.size()), 0);
    look_for_marks({piece.data(), size});
    const bool copied = std::fwrite(piece.data(), 1, size, file) == size && std::fflush(file) == 0;
    if (copied || lost_output_ || file != stdout) continue;
    print_message("error: cannot write to stdout: " + errno_text());
    lost_output_ = true;
  }
}

void OutputRelay::look_for_marks(std::string_view bytes) {
  recent_ += bytes;
  for (const std::string& mark : marks_) saw_mark_ |= recent_.find(mark) != std::string::npos;
  recent_.erase(0, recent_.size() - std::min(recent_.size(), kLongestMark));
}

bool stdout_is_file() {
  struct stat out {};
  return fstat(STDOUT_FILENO, &out) == 0 && !S_ISFIFO(out.st_mode) && !S_ISSOCK(out.st_mode) &&
         isatty(STDOUT_FILENO) == 0;
}

bool stderr_follows_stdout() {
  struct stat out {};
  struct stat err {};
  return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 && err.st_dev == out.st_dev &&
         err.st_ino == out.st_ino;
}

}  // namespace yoke::launcher
