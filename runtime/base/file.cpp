#include "runtime/base/file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "runtime/base/error.h"

namespace yoke {

FileDescriptor& FileDescriptor::operator=(FileDescriptor&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

bool FileDescriptor::write_all(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

bool FileDescriptor::is_at(const std::filesystem::path& path) const {
  struct stat opened {};
  struct stat named {};
  return ::fstat(descriptor_, &opened) == 0 && ::stat(path.c_str(), &named) == 0 && opened.st_dev == named.st_dev &&
         opened.st_ino == named.st_ino;
}

void reserve_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

std::string errno_text() { return std::generic_category().message(errno); }

std::string read_file(const std::filesystem::path& file, std::size_t max_bytes) {
  const auto refusal = [&](std::string_view cause) {
    return InputError(fmt::format("cannot read {}: {}", file.string(), cause));
  };
  const auto check_size = [&](std::size_t size) {
    if (size > max_bytes) throw refusal(fmt::format("it is larger than the limit of {} bytes", max_bytes));
  };
  const FileDescriptor input(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  if (!input) throw refusal(errno_text());
  std::string contents;
  std::error_code has_no_size;
  if (const auto size = std::filesystem::file_size(file, has_no_size); !has_no_size) {
    check_size(size);
    contents.reserve(size);
  }
  std::array<char, 1 << 16> block{};
  while (const ssize_t count = ::read(input.get(), block.data(), block.size())) {
    if (count < 0 && errno != EINTR) throw refusal(errno_text());
    if (count > 0) contents.append(block.data(), count);
    check_size(contents.size());
  }
  return contents;
}

void refuse_lfs_pointer(std::string_view start, std::string_view file) {
  if (!start.starts_with("version https://git-lfs")) return;
  throw InputError(fmt::format("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", file));
}

void replace_file(const std::filesystem::path& file, std::string_view contents) {
  const std::string temporary = fmt::format("{}.{:x}.tmp", file.string(), std::random_device()());
  const FileDescriptor output(::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (output && output.write_all(contents) && ::fsync(output.get()) == 0 &&
      ::rename(temporary.c_str(), file.c_str()) == 0) {
    return;
  }
  const std::string cause = errno_text();
  if (output) ::unlink(temporary.c_str());
  throw RunError(fmt::format("cannot write {}: {}", file.string(), cause));
}

}  // namespace yoke
