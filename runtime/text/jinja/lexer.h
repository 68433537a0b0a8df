#pragma once
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace yoke::jinja {

struct Token {
  enum class Kind : std::uint8_t { text, symbol, name, string, number, end };
  Kind kind;
  std::string text;  // A string's escapes are resolved. Tags open and close with the symbols {{ }} {% %}.
  int line;
};

// With trim_blocks and lstrip_blocks on, as in transformers. The last token is Kind::end.
std::vector<Token> read_tokens(std::string_view source);

}  // namespace yoke::jinja
