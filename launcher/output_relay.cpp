#include "launcher/output_relay.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "launcher/process.h"
#include "runtime/base/error.h"

namespace yoke::launcher {

OutputRelay::OutputRelay() {
  struct stat out {};
  struct stat err {};
  if (fstat(STDOUT_FILENO, &out) != 0 || S_ISFIFO(out.st_mode) || S_ISSOCK(out.st_mode)) return;
  if (isatty(STDOUT_FILENO) != 0) return;
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw RunError("cannot start mpirun: " + errno_text());
  outlet_ = FileDescriptor(ends[0]);
  inlet_ = FileDescriptor(ends[1]);
  carries_stderr_ =
      S_ISREG(out.st_mode) && fstat(STDERR_FILENO, &err) == 0 && err.st_dev == out.st_dev && err.st_ino == out.st_ino;
}

void OutputRelay::copy() {
  int waiting = 0;
  if (!outlet_ || ioctl(outlet_.get(), FIONREAD, &waiting) != 0 || waiting == 0) return;
  std::string bytes(waiting, '\0');
  const bool copied = read(outlet_.get(), bytes.data(), bytes.size()) == waiting &&
                      std::fwrite(bytes.data(), 1, bytes.size(), stdout) == bytes.size() && std::fflush(stdout) == 0;
  if (!copied && !lost_output_) print_message("error: cannot write to stdout: " + errno_text());
  lost_output_ |= !copied;
}

}  // namespace yoke::launcher
