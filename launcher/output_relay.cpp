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

using Clock = std::chrono::steady_clock;

constexpr std::size_t kLongestMark = 64;
// As much as a pipe holds. The limit keeps a flood of output from delaying a signal.
constexpr int kPiecesAtOnce = 16;
// Beyond this, a reader sets the pace of the job, for as long as it reads without a longer pause.
constexpr std::size_t kEnoughHeldBytes = std::size_t{64} << 20;
constexpr std::chrono::seconds kLongestPause{1};

}  // namespace

bool is_ready(pollfd event) { return poll(&event, 1, 0) > 0; }

void print_unless_blocked(std::string_view text) {
  if (is_ready({STDERR_FILENO, POLLOUT, 0})) print_message(text);
}

OutputRelay::OutputRelay(int stream, std::vector<std::string> marks) : stream_(stream), marks_(std::move(marks)) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw RunError("cannot start mpirun: " + errno_text());
  outlet_ = FileDescriptor(ends[0]);
  inlet_ = FileDescriptor(ends[1]);
}

std::vector<pollfd> OutputRelay::events() const {
  std::vector<pollfd> awaited;
  if (!is_backed_up()) awaited.push_back({outlet_.get(), POLLIN, 0});
  if (!held_.empty()) awaited.push_back({stream_, POLLOUT, 0});
  return awaited;
}

bool OutputRelay::has_more() const { return !held_.empty() || is_ready({outlet_.get(), POLLIN, 0}); }

bool OutputRelay::is_backed_up() const { return held_.size() >= kEnoughHeldBytes && stall() < kLongestPause; }

std::chrono::duration<double> OutputRelay::stall() const {
  return held_.empty() ? Clock::duration::zero() : Clock::now() - moved_at_;
}

void OutputRelay::copy() {
  take_in();
  pass_on();
}

void OutputRelay::take_in() {
  if (held_.empty()) moved_at_ = Clock::now();
  std::array<char, PIPE_BUF> piece{};
  for (int i = 0; i < kPiecesAtOnce && !is_backed_up() && is_ready({outlet_.get(), POLLIN, 0}); ++i) {
    const std::size_t size = std::max<ssize_t>(read(outlet_.get(), piece.data(), piece.size()), 0);
    look_for_marks({piece.data(), size});
    held_.insert(held_.end(), piece.data(), piece.data() + size);
  }
}

void OutputRelay::pass_on() {
  std::FILE* file = stream_ == STDOUT_FILENO ? stdout : stderr;
  std::array<char, PIPE_BUF> piece{};
  for (int i = 0; i < kPiecesAtOnce && !held_.empty() && is_ready({stream_, POLLOUT, 0}); ++i) {
    const auto end = held_.begin() + std::min(std::ssize(held_), std::ssize(piece));
    const std::size_t size = std::copy(held_.begin(), end, piece.data()) - piece.data();
    held_.erase(held_.begin(), end);
    moved_at_ = Clock::now();
    const bool copied = std::fwrite(piece.data(), 1, size, file) == size && std::fflush(file) == 0;
    if (copied || lost_output_ || file != stdout) continue;
    print_unless_blocked("error: cannot write to stdout: " + errno_text());
    lost_output_ = true;
  }
}

void OutputRelay::look_for_marks(std::string_view bytes) {
  recent_ += bytes;
  for (const std::string& mark : marks_) saw_mark_ |= recent_.find(mark) != std::string::npos;
  recent_.erase(0, recent_.size() - std::min(recent_.size(), kLongestMark));
}

bool is_pipe_or_socket(int stream) {
  struct stat status {};
  return fstat(stream, &status) == 0 && (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode));
}

bool stdout_is_file() { return !is_pipe_or_socket(STDOUT_FILENO) && isatty(STDOUT_FILENO) == 0; }

bool stderr_follows_stdout() {
  struct stat out {};
  struct stat err {};
  return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 && err.st_dev == out.st_dev &&
         err.st_ino == out.st_ino;
}

}  // namespace yoke::launcher
