#pragma once
#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "runtime/engine/engine.h"

namespace yoke {

// What the server counts beside the engine's own figures.
class Metrics {
 public:
  void count_response(int status) { ++responses_[status]; }
  void count_cancellation() { ++cancellations_; }
  void observe_first_token(double seconds);

  // Prometheus's text format.
  [[nodiscard]] std::string text(const EngineStats& stats, int kv_pages) const;

 private:
  static constexpr std::array kFirstTokenBounds{0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0};

  std::map<int, std::uint64_t> responses_;
  std::uint64_t cancellations_ = 0;
  std::array<std::uint64_t, kFirstTokenBounds.size()> first_tokens_within_{};
  std::uint64_t first_tokens_ = 0;
  double first_token_seconds_ = 0;
};

}  // namespace yoke
