#pragma once
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace yoke {

// The whole file, which may be a pipe. Throws an InputError that names the file and the cause.
std::string read_file(const std::filesystem::path& file, std::size_t max_bytes);

// `start` is the beginning of `file`. Throws InputError if a clone has left only a stand-in for it.
void refuse_lfs_pointer(std::string_view start, std::string_view file);

// Readers, and a crash at any moment, see the old contents or the new, never a part. Throws RunError.
void replace_file(const std::filesystem::path& file, std::string_view contents);

// Owns a file descriptor. A negative one stands for none.
class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor = -1) : descriptor_(descriptor) {}
  FileDescriptor(FileDescriptor&& other) noexcept : descriptor_(other.descriptor_) { other.descriptor_ = -1; }
  FileDescriptor& operator=(FileDescriptor&& other) noexcept;
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor();

  [[nodiscard]] int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

  // False, with errno set, unless every byte was written.
  [[nodiscard]] bool write_all(std::string_view bytes) const;
  // Whether `path` still leads to this file.
  [[nodiscard]] bool is_at(const std::filesystem::path& path) const;

 private:
  int descriptor_;
};

// Keeps a closed stdin, stdout or stderr from becoming the next file that is opened. Writing to it still fails.
void reserve_standard_streams();

// What errno says now, in words.
std::string errno_text();

}  // namespace yoke
