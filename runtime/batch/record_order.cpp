#include "runtime/batch/record_order.h"

#include <string>
#include <utility>

#include "runtime/base/log.h"

namespace yoke {
namespace {

constexpr std::uint64_t kMaxLoggedErrors = 10;
constexpr std::size_t kPieceBytes = std::size_t{4} << 20;
constexpr std::chrono::seconds kLongestHold{1};  // What a kill of rank 0 can cost.

}  // namespace

RecordOrder::RecordOrder(BatchOutput& output, BatchTally resumed, std::string_view job_identity)
    : output_(output), written_(resumed) {
  if (output.is_stream()) return;
  const std::filesystem::perms permissions = std::filesystem::status(output.path()).permissions();
  ahead_.emplace(output.ahead_path(), permissions, job_identity, resumed.lines);
}

std::vector<bool> RecordOrder::resume(Progress& progress) {
  return ahead_ ? ahead_->load(progress) : std::vector<bool>();
}

void RecordOrder::add(std::vector<FinishedLine> lines) {
  for (FinishedLine& line : lines) {
    const bool is_error = !line.error.empty();
    if (is_error && ++errors_added_ <= kMaxLoggedErrors) log::warning("{}", line.error);
    held_bytes_ += line.records.size();
    held_.emplace(line.index, AheadFile::Entry{line.index, is_error, std::move(line.records)});
  }
  added_ += lines.size();
}

bool RecordOrder::write_some() {
  std::string records;
  while (records.size() < kPieceBytes) {
    const std::optional<AheadFile::Entry> entry = take_next();
    if (!entry) break;
    records += entry->records;
    ++written_.lines;
    written_.errors += entry->is_error ? 1 : 0;
    if (ahead_) ahead_->pop();
  }
  output_.write(records);
  if (held_bytes_ > kPieceBytes || Clock::now() > set_aside_at_ + kLongestHold) set_aside();
  return records.size() >= kPieceBytes;
}

void RecordOrder::close() {
  // After a failure the process has only seconds left, so what is in memory goes first.
  bool more = write_some();
  set_aside();
  while (more) more = write_some();
  output_.flush();
  if (ahead_) ahead_->close();
}

std::optional<AheadFile::Entry> RecordOrder::take_next() {
  auto held = held_.extract(written_.lines);
  if (held.empty()) return ahead_ ? ahead_->front() : std::nullopt;
  held_bytes_ -= held.mapped().records.size();
  return std::move(held.mapped());
}

void RecordOrder::set_aside() {
  if (!ahead_) return;
  held_bytes_ = 0;
  for (const auto& [index, entry] : std::exchange(held_, {})) ahead_->add(entry);
  set_aside_at_ = Clock::now();
}

}  // namespace yoke
