#include "runtime/backend/cpu/memory.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "runtime/base/error.h"

namespace yoke::cpu {
namespace {

namespace fs = std::filesystem;

// Where a version of cgroups keeps the memory controller's figures.
struct CgroupVersion {
  std::string_view line;  // What precedes the group's path in /proc/self/cgroup.
  const char* mount;
  const char* limit_file;
  const char* used_field;  // In memory.stat. It leaves out the page cache, which gives way.
};

constexpr std::array kCgroupVersions{
    CgroupVersion{":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"},
    CgroupVersion{"0::/", "sys/fs/cgroup", "memory.max", "anon"}};

// The number after `name` in a file with a line for each name.
std::optional<std::size_t> read_field(const fs::path& path, std::string_view name) {
  std::ifstream file(path);
  std::string key;
  for (std::size_t value = 0; file >> key >> value; file.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (key == name) return value;
  }
  return std::nullopt;
}

// The least that `group` and its ancestors leave. Slurm limits a job several levels above its tasks.
std::size_t cgroup_room(const fs::path& root, const CgroupVersion& version, const fs::path& group) {
  std::size_t room = std::numeric_limits<std::size_t>::max();
  fs::path folder = root;
  for (const fs::path& level : version.mount / group) {
    folder /= level;
    if (std::size_t limit = 0; std::ifstream(folder / version.limit_file) >> limit) {
      const std::size_t used = read_field(folder / "memory.stat", version.used_field).value_or(0);
      room = std::min(room, limit - std::min(limit, used));
    }
  }
  return room;
}

}  // namespace

Buffer allocate(std::size_t bytes) {
  void* block = ::mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) {
    throw RunError(fmt::format("out of host memory: cannot allocate {} MiB", (bytes + (1 << 20) - 1) >> 20));
  }
  // Grammars are compiled in a child process, and steps would stand still while fork() copied these page tables.
  ::madvise(block, bytes + 1, MADV_DONTFORK);
  return {block, [bytes](void* start) { ::munmap(start, bytes + 1); }};
}

std::size_t available_memory(const fs::path& root) {
  const std::optional<std::size_t> host_kib = read_field(root / "proc/meminfo", "MemAvailable:");
  if (!host_kib) throw RunError("cannot read MemAvailable in /proc/meminfo");
  std::size_t room = *host_kib * 1024;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const CgroupVersion& version : kCgroupVersions) {
      if (const std::size_t at = line.find(version.line); at != std::string::npos) {
        room = std::min(room, cgroup_room(root, version, line.substr(at + version.line.size())));
      }
    }
  }
  return room;
}

double read_bandwidth(ThreadPool& pool) {
  constexpr std::size_t kPiece = std::size_t{4} << 20;
  constexpr int kPieces = 256;  // Far more than the caches hold.
  const Buffer buffer = allocate(kPiece * kPieces);
  const auto piece = [&](int index) { return static_cast<char*>(buffer.get()) + index * kPiece; };
  pool.for_each(kPieces, [&](int index, int /*thread*/) { std::memset(piece(index), 1, kPiece); });
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(kPieces, [&](int index, int /*thread*/) {
      if (std::memchr(piece(index), 0, kPiece) != nullptr) throw RunError("host memory lost what was written to it");
    });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, kPiece * kPieces / time.count());
  }
  return best;
}

}  // namespace yoke::cpu
