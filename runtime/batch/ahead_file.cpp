#include "runtime/batch/ahead_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <utility>

#include "runtime/base/error.h"

namespace yoke {
namespace {

// The file is rewritten without the entries that have had their turn, whenever it has doubled and grown by this much.
constexpr std::int64_t kSlackBytes = std::int64_t{64} << 20;

struct Header {
  std::uint64_t checksum;
  std::uint64_t index;
  std::uint64_t is_error;
  std::uint64_t size;  // Of the records, which follow.
};

Header header_of(const AheadFile::Entry& entry, std::uint64_t seed) {
  Header header{XXH3_64bits_withSeed(entry.records.data(), entry.records.size(), seed), entry.index,
                entry.is_error ? 1U : 0U, entry.records.size()};
  header.checksum = XXH3_64bits(&header, sizeof header);
  return header;
}

std::int64_t bytes_of(const AheadFile::Entry& entry) {
  return std::int64_t{sizeof(Header)} + std::ssize(entry.records);
}

}  // namespace

AheadFile::AheadFile(std::filesystem::path path, std::filesystem::perms permissions, std::string_view job_identity,
                     std::uint64_t first)
    : path_(std::move(path)),
      permissions_(permissions),
      seed_(XXH3_64bits(job_identity.data(), job_identity.size())),
      first_(first) {}

std::vector<bool> AheadFile::load(Progress& progress) {
  file_ = FileDescriptor(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file_) return {};
  size_ = ::lseek(file_.get(), 0, SEEK_END);
  std::int64_t offset = std::ssize(kAheadStart);
  while (const std::optional<Entry> entry = read(offset)) {
    if (!entry->is_error) note(*entry, offset);
    offset += bytes_of(*entry);
    progress.advance();
  }
  std::vector<bool> lines;
  for (const std::int64_t place : offsets_) lines.push_back(place != 0);
  return lines;
}

void AheadFile::add(const Entry& entry) {
  if (rewritten_size_ == 0 || size_ > 2 * rewritten_size_ + kSlackBytes) rewrite();
  if (!file_.write_all(encode(entry))) fail_to_write();
  note(entry, std::exchange(size_, size_ + bytes_of(entry)));
}

std::optional<AheadFile::Entry> AheadFile::front() const {
  if (offsets_.empty() || offsets_.front() == 0) return std::nullopt;
  return read_own(offsets_.front());
}

void AheadFile::pop() {
  ++first_;
  if (!offsets_.empty()) offsets_.pop_front();
}

void AheadFile::close() {
  if (!offsets_.empty() && ::fdatasync(file_.get()) != 0) fail_to_write();
  if (offsets_.empty() && file_ && file_.is_at(path_)) ::unlink(path_.c_str());
}

std::optional<AheadFile::Entry> AheadFile::read(std::int64_t offset) const {
  Header header{};
  constexpr std::int64_t kHeaderBytes = sizeof header;
  if (::pread(file_.get(), &header, kHeaderBytes, offset) != kHeaderBytes) return std::nullopt;
  if (std::cmp_greater(header.size, size_ - offset)) return std::nullopt;
  Entry entry{header.index, header.is_error != 0, std::string(header.size, '\0')};
  const bool whole =
      ::pread(file_.get(), entry.records.data(), header.size, offset + kHeaderBytes) == std::ssize(entry.records);
  if (!whole || header_of(entry, seed_).checksum != header.checksum) return std::nullopt;
  return entry;
}

AheadFile::Entry AheadFile::read_own(std::int64_t offset) const {
  if (std::optional<Entry> entry = read(offset)) return std::move(*entry);
  throw RunError(fmt::format("{} was changed by something else while this job ran", path_.string()));
}

std::string AheadFile::encode(const Entry& entry) const {
  const Header header = header_of(entry, seed_);
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + entry.records;
}

void AheadFile::note(const Entry& entry, std::int64_t offset) {
  if (entry.index < first_) return;
  offsets_.resize(std::max<std::size_t>(offsets_.size(), entry.index - first_ + 1));
  offsets_[entry.index - first_] = offset;
}

void AheadFile::rewrite() {
  const std::string draft = draft_of_ahead_file(path_);
  const auto require = [&](bool done) {
    if (done) return;
    const int cause = errno;
    ::unlink(draft.c_str());  // It may be what fills the disk.
    errno = cause;
    fail_to_write();
  };
  FileDescriptor fresh(::open(draft.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, static_cast<mode_t>(permissions_)));
  require(fresh && fresh.write_all(kAheadStart));
  std::int64_t size = std::ssize(kAheadStart);
  for (std::int64_t& offset : offsets_) {
    if (offset == 0) continue;
    const std::string bytes = encode(read_own(offset));
    require(fresh.write_all(bytes));
    offset = std::exchange(size, size + std::ssize(bytes));
  }
  require(::fdatasync(fresh.get()) == 0 && std::rename(draft.c_str(), path_.c_str()) == 0);
  file_ = std::move(fresh);
  size_ = rewritten_size_ = size;
}

void AheadFile::fail_to_write() const {
  throw RunError(fmt::format("cannot write {}: {}", path_.string(), errno_text()));
}

}  // namespace yoke
