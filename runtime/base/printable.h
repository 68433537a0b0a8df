#pragma once
#include <fmt/core.h>
#include <utf8proc.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace yoke {

// The controls, the line separators, and what reorders text. Tabs are harmless.
constexpr bool steers_display(std::int32_t code) {
  return (code < 0x20 && code != '\t') || (code >= 0x7F && code <= 0x9F) || code == 0x61C || code == 0x200E ||
         code == 0x200F || (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
}

// For a terminal or a log: such characters become \uXXXX, and bytes that are not UTF-8 \xXX. With `keep_lines` a line
// break stays, and what follows it is indented so that it cannot pass for a message of its own.
inline std::string printable(std::string_view text, bool keep_lines = false) {
  std::string shown;
  while (!text.empty()) {
    std::int32_t code = -1;
    const auto size = utf8proc_iterate(reinterpret_cast<const std::uint8_t*>(text.data()), std::ssize(text), &code);
    if (size < 0) {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    } else if (code == '\n' && keep_lines) {
      shown += text.size() == 1 || text[1] == '\n' ? "\n" : "\n  ";
    } else {
      shown += steers_display(code) ? fmt::format("\\u{:04x}", code) : std::string(text.substr(0, size));
    }
    text.remove_prefix(size < 0 ? 1 : size);
  }
  return shown;
}

}  // namespace yoke
