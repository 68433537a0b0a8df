#pragma once
#include <functional>
#include <memory>
#include <string_view>

namespace yoke::tokenizing {

// A split pattern of tokenizer.json. Those are written for Oniguruma; what PCRE2 would read otherwise is refused.
class Pattern {
 public:
  enum class Kind : bool { literal, regex };
  Pattern(std::string_view source, Kind kind);

  // Visits the matches and the stretches between them in order, leaving out empty ones. `text` must be UTF-8.
  void split(std::string_view text, const std::function<void(std::string_view part, bool is_match)>& visit) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace yoke::tokenizing
