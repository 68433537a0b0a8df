#pragma once
// OUTPUT.ahead holds the records that are finished while an earlier line is not. They then take no memory, and a
// resumed job need not make them again. Each entry has a checksum that is seeded by the job's identity, so neither a
// torn write nor another job's file can put a wrong record in the output.
#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/file.h"
#include "runtime/base/progress.h"

namespace yoke {

inline constexpr std::string_view kAheadStart = "Records that yoke finished ahead of their turn, for --resume\n";

inline std::string draft_of_ahead_file(const std::filesystem::path& path) { return path.string() + ".new"; }

// Its methods throw RunError where the file cannot be written, or has changed.
class AheadFile {
 public:
  struct Entry {
    std::uint64_t index;
    bool is_error;
    std::string records;
  };

  // `first` is the line whose turn it is. The file is made only once there is something to keep.
  AheadFile(std::filesystem::path path, std::filesystem::perms permissions, std::string_view job_identity,
            std::uint64_t first);

  // Finds the whole entries that an earlier run of this job left, and says which lines those are, from `first` on.
  // It leaves out errors, whose cause may be gone, and changes nothing on disk.
  std::vector<bool> load(Progress& progress);
  void add(const Entry& entry);
  // The records of the line whose turn it is, if they are here.
  [[nodiscard]] std::optional<Entry> front() const;
  // Moves on to the next line.
  void pop();
  // Leaves what is still needed on disk, and no file where nothing is.
  void close();

 private:
  // Empty unless a whole entry of this job starts there.
  [[nodiscard]] std::optional<Entry> read(std::int64_t offset) const;
  [[nodiscard]] Entry read_own(std::int64_t offset) const;
  [[nodiscard]] std::string encode(const Entry& entry) const;
  void note(const Entry& entry, std::int64_t offset);
  void rewrite();
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::filesystem::perms permissions_;
  std::uint64_t seed_;
  FileDescriptor file_;
  std::int64_t size_ = 0;
  std::int64_t rewritten_size_ = 0;
  std::uint64_t first_;
  std::deque<std::int64_t> offsets_;  // Of the lines from first_ to the last that is here. 0 for one that is not.
};

}  // namespace yoke
