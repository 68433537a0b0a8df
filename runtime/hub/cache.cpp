#include "runtime/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/base/log.h"
#include "runtime/base/progress_bar.h"
#include "runtime/hub/environment.h"

namespace yoke::hub {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto kMaxIdleWait = 10min;
// Flushing this often keeps the last flush short, so that it does not look like a stall.
constexpr std::uint64_t kFlushBytes = 256 << 20;

std::string folder_name(std::string repository) {
  if (const std::size_t slash = repository.find('/'); slash != std::string::npos) repository.replace(slash, 1, "--");
  return "models--" + repository;
}

[[noreturn]] void fail_to_write(const fs::path& file) {
  throw RunError(fmt::format("cannot write {}: {}; HF_HOME chooses the cache's place", file.string(), errno_text()));
}

FileDescriptor create(const fs::path& file) {
  fs::create_directories(file.parent_path());
  FileDescriptor descriptor(::open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!descriptor) fail_to_write(file);
  return descriptor;
}

bool has_size(const fs::path& file, std::uint64_t size) {
  std::error_code missing;
  return fs::file_size(file, missing) == size;
}

// huggingface_hub gives its partial files a random infix.
std::uint64_t bytes_arrived(const fs::path& blob) {
  std::uint64_t most = 0;
  for (const auto& entry : fs::directory_iterator(blob.parent_path())) {
    if (!entry.path().filename().string().starts_with(blob.filename().string())) continue;
    std::error_code gone;
    if (const std::uint64_t size = entry.file_size(gone); !gone) most = std::max(most, size);
  }
  return most;
}

// Only a holder whose download grows counts as progress. Where the file system has no locks, this returns at once.
void wait_for_lock(const FileDescriptor& lock, const RemoteFile& file, const fs::path& blob, Progress& progress) {
  std::uint64_t arrived = bytes_arrived(blob);
  ProgressBar bar(file.name, file.size, ProgressBar::kBytes, arrived);
  auto deadline = std::chrono::steady_clock::now() + kMaxIdleWait;
  while (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
    progress.throw_if_failed();
    std::this_thread::sleep_for(50ms);
    const auto now = std::chrono::steady_clock::now();
    if (const std::uint64_t size = bytes_arrived(blob); size != arrived) {
      arrived = size;
      deadline = now + kMaxIdleWait;
      progress.advance();
    }
    if (now > deadline) throw RunError(fmt::format("another process is stuck downloading {}", blob.string()));
    bar.update(arrived);
  }
}

// Bytes are written at their own position and never appended, so even two writers on a file system whose locks
// do nothing write the same file.
void download(const RemoteFile& file, const fs::path& blob, Remote& remote) {
  const fs::path partial = blob.string() + ".incomplete";
  const FileDescriptor output = create(partial);
  std::uint64_t start = ::lseek(output.get(), 0, SEEK_END);
  if (start > file.size) {
    if (::ftruncate(output.get(), 0) != 0) fail_to_write(partial);
    start = 0;
  }
  // Some network file systems report no capacity at all.
  if (const auto space = fs::space(blob.parent_path()); space.capacity > 0 && space.available < file.size - start) {
    throw RunError(fmt::format("{} needs {} MB, but {} has {} MB free; HF_HOME chooses the cache's place", file.name,
                               (file.size - start) / 1'000'000, blob.parent_path().string(),
                               space.available / 1'000'000));
  }
  ProgressBar bar(file.name, file.size, ProgressBar::kBytes, start);
  remote.download(file, start, [&](std::uint64_t at, std::string_view bytes) {
    const std::uint64_t end = at + bytes.size();
    if (::lseek(output.get(), static_cast<off_t>(at), SEEK_SET) < 0 || !output.write_all(bytes) ||
        (end / kFlushBytes != at / kFlushBytes && ::fdatasync(output.get()) != 0)) {
      fail_to_write(partial);
    }
    bar.update(end);
  });
  if (::fdatasync(output.get()) != 0) fail_to_write(partial);
  if (::rename(partial.c_str(), blob.c_str()) != 0 && !has_size(blob, file.size)) fail_to_write(blob);
}

}  // namespace

Cache::Cache(const fs::path& root, const std::string& repository)
    : folder_(root / folder_name(repository)), locks_(root / ".locks" / folder_name(repository)) {}

std::optional<std::string> Cache::commit_of(const std::string& revision) const {
  if (is_commit_hash(revision)) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  if (!fs::is_regular_file(ref)) return std::nullopt;
  const std::string commit(trimmed(read_file(ref, 4096)));
  return is_commit_hash(commit) ? std::optional(commit) : std::nullopt;
}

void Cache::remember_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  fs::create_directories(ref.parent_path());
  replace_file(ref, commit);
}

fs::path Cache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

bool Cache::is_known_absent(const std::string& commit, const std::string& name) const {
  return fs::exists(folder_ / ".no_exist" / commit / name);
}

void Cache::remember_absent(const std::string& commit, const std::string& name) const {
  try {
    create(folder_ / ".no_exist" / commit / name);
  } catch (const std::runtime_error& error) {
    log::debug("{}", error.what());  // A read-only cache still serves; it just asks again next time.
  }
}

void Cache::fetch(const RemoteFile& file, Remote& remote, Progress& progress) const {
  const fs::path blob = folder_ / "blobs" / file.etag;
  const fs::path link = snapshot(file.commit) / file.name;
  fs::create_directories(blob.parent_path());
  fs::create_directories(link.parent_path());
  const FileDescriptor lock = create(locks_ / (file.etag + ".lock"));
  wait_for_lock(lock, file, blob, progress);
  if (fs::exists(link)) return;
  if (!has_size(blob, file.size)) download(file, blob, remote);
  if (fs::exists(link)) return;  // The link was there all along, and only its blob had been deleted.
  fs::remove(link);
  std::error_code has_no_links;
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, has_no_links);
  if (has_no_links && !fs::exists(link)) fs::rename(blob, link);
}

}  // namespace yoke::hub
