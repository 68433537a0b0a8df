#include "runtime/cli/setting_value.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "runtime/base/error.h"
#include "runtime/base/nearest_name.h"
#include "runtime/base/strings.h"
#include "runtime/text/utf8.h"

namespace yoke {
namespace {

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

}  // namespace

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lower_case(std::string(text));
  if (word == "true" || word == "yes" || word == "on" || word == "y" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "n" || word == "0") return false;
  return std::nullopt;
}

void SettingValue::refuse(std::string_view wanted) const {
  throw InputError(fmt::format("{} must be {}, not '{}'", origin, wanted, excerpt(typed)));
}

std::string SettingValue::text() const {
  if (utf8::valid_prefix(typed) != typed.size()) {
    throw InputError(fmt::format("{} is not UTF-8 text", origin));
  }
  return typed;
}

std::string SettingValue::nonempty_text() const {
  if (typed.empty()) throw InputError(fmt::format("{} is empty", origin));
  return text();
}

bool SettingValue::boolean() const {
  const auto value = parse_boolean(typed);
  if (!value) refuse("true or false");
  return *value;
}

int SettingValue::integer(int least, int most) const {
  const auto value = parse_number<int>(typed);
  if (!value || *value < least || *value > most) refuse(fmt::format("a whole number from {} to {}", least, most));
  return *value;
}

std::uint64_t SettingValue::seed() const {
  if (const auto value = parse_number<std::uint64_t>(typed)) return *value;
  if (const auto value = parse_number<std::int64_t>(typed)) return static_cast<std::uint64_t>(*value);
  refuse("a whole number of at most 64 bits");
}

double SettingValue::number(double least, double most) const {
  const double value = parse_number<double>(typed).value_or(NAN);
  if (value >= least && value <= most) return value;
  refuse(most == std::numeric_limits<float>::max() ? fmt::format("a number, {} or more", least)
                                                   : fmt::format("a number from {} to {}", least, most));
}

double SettingValue::positive(double most) const {
  const double value = parse_number<double>(typed).value_or(NAN);
  if (value > 0 && value <= most) return value;
  refuse(fmt::format("a number above 0 and at most {}", most));
}

std::size_t SettingValue::bytes() const {
  constexpr std::array<std::pair<std::string_view, double>, 6> kUnits{
      {{"", 1e9}, {"g", 1e9}, {"gb", 1e9}, {"gib", 0x1p30}, {"mb", 1e6}, {"mib", 0x1p20}}};
  std::string text = lower_case(typed);
  std::erase(text, ' ');
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const double count = parse_number<double>(text.substr(0, digits)).value_or(0);
  for (const auto& [unit, size] : kUnits) {
    if (text.substr(digits) == unit && count * size >= 1 && count < 1e9) return static_cast<std::size_t>(count * size);
  }
  refuse("a size such as 46GB or 80GiB");
}

std::size_t SettingValue::choice(std::initializer_list<std::string_view> choices) const {
  const auto* found = std::ranges::find(choices, lower_case(typed));
  if (found != choices.end()) return found - choices.begin();
  std::string all;
  for (const std::string_view name : choices) all += fmt::format("{}{}", all.empty() ? "" : ", ", name);
  throw InputError(fmt::format("{} must be one of {}, not '{}'; did you mean {}?", origin, all, excerpt(typed),
                               nearest_name(typed, choices)));
}

std::filesystem::path SettingValue::path() const {
  if (typed.empty() || typed.find('\0') != std::string::npos) refuse("a path");
  if (typed == "-") return typed;
  const char* home = std::getenv("HOME");
  if (typed.starts_with("~/") && home != nullptr) return home + typed.substr(1);
  return folder / typed;
}

}  // namespace yoke
