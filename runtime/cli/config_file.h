#pragma once
#include <cstddef>
#include <string>
#include <vector>

namespace yoke {

inline constexpr std::size_t kMaxConfigBytes = std::size_t{1} << 20;

struct ConfigEntry {
  std::string key;
  int line;
  std::vector<std::string> values;  // None for a null.
  bool is_list = false;
  bool is_blank = false;  // Nothing follows the colon, or only a comment.
};

// Flat YAML: names, each with a value or a list of values. Repeated names are all returned.
// Throws an InputError that starts with `file` and the line.
std::vector<ConfigEntry> parse_config(const std::string& text, const std::string& file);

}  // namespace yoke
