#pragma once
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace yoke {

// Keeps empty pieces. Empty text has none.
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);
// ASCII only.
std::string lower_case(std::string text);
// The value of text that is all decimal digits and fits an int.
std::optional<int> to_count(std::string_view text);
// Nothing where the variable is unset.
std::optional<std::string> environment(const char* name);

}  // namespace yoke
