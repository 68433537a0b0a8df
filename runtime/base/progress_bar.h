#pragma once
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace yoke {

// Shows progress on stderr: redrawn in place on a terminal, and as a log line every few seconds elsewhere
// (a launcher's pipe, a batch log). Work that ends within a moment prints nothing. For one thread.
class ProgressBar {
 public:
  static constexpr std::string_view kBytes = "B";

  // `total` is 0 when unknown. `unit` is kBytes or a plural such as "lines". `done` counts earlier, resumed work.
  ProgressBar(std::string label, std::uint64_t total, std::string_view unit, std::uint64_t done = 0);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // Cheap enough to call for every item. `note` is shown after the figures.
  void update(std::uint64_t done, std::string_view note = {});

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] std::string amount(double count) const;
  void draw();

  std::string label_;
  std::string unit_;
  std::string note_;
  std::uint64_t total_;
  std::uint64_t done_at_start_;
  std::uint64_t done_;
  bool on_terminal_;
  bool drawn_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_ = start_ + std::chrono::milliseconds(500);
};

}  // namespace yoke
