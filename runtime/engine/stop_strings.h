#pragma once
#include <string>
#include <string_view>
#include <vector>

namespace yoke {

// Cuts a stream of text before its first stop string. It holds back only what may yet turn out to begin one.
class StopStrings {
 public:
  // None is empty.
  explicit StopStrings(std::vector<std::string> stops) : stops_(std::move(stops)) {}

  // The text that is now safe to pass on. Not to be called once found().
  std::string push(std::string_view piece);
  [[nodiscard]] bool found() const { return found_; }
  // What was held back when the stream ended.
  std::string finish() { return std::move(held_); }

 private:
  std::vector<std::string> stops_;
  std::string held_;
  bool found_ = false;
};

}  // namespace yoke
