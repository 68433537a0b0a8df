#include "runtime/request/field.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "runtime/base/nearest_name.h"
#include "runtime/base/strings.h"
#include "runtime/text/utf8.h"

namespace yoke {
namespace {

const std::string& string_of(const Field& field) {
  if (!field.value.is_string()) field.refuse("a string");
  return field.value.get_ref<const std::string&>();
}

// NaN, which is in no range, for what is no number.
double number_of(const Field& field) {
  if (field.typed) return parse_number<double>(string_of(field)).value_or(NAN);
  if (field.value.is_string()) field.refuse("a number, without quotes");
  return field.value.is_number() ? field.value.get<double>() : NAN;
}

}  // namespace

FieldError::FieldError(std::string_view name, const std::string& message) : InputError(message), field(excerpt(name)) {}

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lower_case(std::string(text));
  if (word == "true" || word == "yes" || word == "on" || word == "y" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "n" || word == "0") return false;
  return std::nullopt;
}

void Field::refuse(std::string_view wanted) const {
  if (!typed) throw FieldError(name, fmt::format("'{}' must be {}", name, wanted));
  const std::string given = value.is_string() ? value.get<std::string>() : dump_json(value);
  throw FieldError(name, fmt::format("{} must be {}, not '{}'", name, wanted, excerpt(given)));
}

bool Field::is_null() const { return value.is_null(); }

bool Field::boolean() const {
  if (value.is_boolean()) return value.get<bool>();
  if (const auto parsed = typed ? parse_boolean(string_of(*this)) : std::nullopt) return *parsed;
  refuse(typed ? "true or false" : "true or false, without quotes");
}

int Field::integer(int least, int most) const {
  const double number = number_of(*this);  // Data frames write whole numbers as 8.0.
  if (number >= least && number <= most && number == std::floor(number)) return static_cast<int>(number);
  refuse(fmt::format("a whole number from {} to {}", least, most));
}

std::uint64_t Field::seed() const {
  if (value.is_number_integer()) return value.get<std::uint64_t>();
  if (typed) {
    if (const auto seed = parse_number<std::uint64_t>(string_of(*this))) return *seed;
    if (const auto seed = parse_number<std::int64_t>(string_of(*this))) return *seed;
  }
  const double seed = number_of(*this);  // From 2^53 on, it may have been rounded.
  if (seed != std::floor(seed) || std::abs(seed) >= 0x1p53) refuse("a whole number of up to 64 bits");
  return static_cast<std::int64_t>(seed);
}

float Field::number(float least, float most) const {
  const auto number = static_cast<float>(number_of(*this));
  if (number >= least && number <= most) return number;
  refuse(fmt::format("a number from {} to {}", least, most));
}

double Field::positive(double most) const {
  const double number = number_of(*this);
  if (number > 0 && number <= most) return number;
  refuse(fmt::format("a number above 0 and at most {}", most));
}

std::size_t Field::bytes() const {
  constexpr std::array<std::pair<std::string_view, double>, 6> kUnits{
      {{"", 1e9}, {"g", 1e9}, {"gb", 1e9}, {"gib", 0x1p30}, {"mb", 1e6}, {"mib", 0x1p20}}};
  std::string text = lower_case(string_of(*this));
  std::erase(text, ' ');
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const double count = parse_number<double>(text.substr(0, digits)).value_or(0);
  for (const auto& [unit, size] : kUnits) {
    if (text.substr(digits) == unit && count * size >= 1 && count < 1e9) return static_cast<std::size_t>(count * size);
  }
  refuse("a size such as 46GB or 80GiB");
}

const std::string& Field::text() const {
  const std::string& text = string_of(*this);
  if (utf8::valid_prefix(text) != text.size()) throw FieldError(name, fmt::format("{} is not UTF-8 text", name));
  return text;
}

const std::string& Field::nonempty_text() const {
  if (string_of(*this).empty()) throw FieldError(name, fmt::format("{} is empty", name));
  return text();
}

std::size_t Field::choice(std::initializer_list<std::string_view> choices) const {
  const auto* found = std::ranges::find(choices, lower_case(string_of(*this)));
  if (found != choices.end()) return found - choices.begin();
  throw FieldError(name,
                   fmt::format("{} must be one of {}, not '{}'{}", name, join({choices.begin(), choices.end()}, ", "),
                               excerpt(text()), did_you_mean(text(), choices)));
}

std::filesystem::path Field::path() const {
  const std::string& text = string_of(*this);
  if (text.empty() || text.find('\0') != std::string::npos) refuse("a path");
  if (const auto home = environment("HOME"); home && text.starts_with("~/")) return *home + text.substr(1);
  return std::filesystem::path(text == "-" ? "" : folder) / text;
}

const Json& Field::object() const {
  if (!value.is_object()) refuse("an object");
  return value;
}

bool Field::has(std::string_view key) const { return find_member(object(), key) != nullptr; }

Field Field::member(std::string_view key) const {
  if (const Json* found = find_member(object(), key)) return {key, *found, typed, folder};
  if (name.empty()) throw FieldError(key, fmt::format("'{}' is required", key));
  throw FieldError(name, fmt::format("'{}' is required in '{}'", key, name));
}

std::vector<Field> Field::members() const {
  std::vector<Field> members;
  for (const auto& [key, member] : object().get_ref<const Json::object_t&>()) {
    if (!member.is_null()) members.push_back({key, member, typed, folder});
  }
  return members;
}

std::vector<Field> Field::items(std::size_t most) const {
  if (!value.is_array()) return {*this};
  if (value.size() > most) refuse(fmt::format("a list of at most {}", most));
  std::vector<Field> items;
  for (const Json& item : value) items.push_back({name, item, typed, folder});
  return items;
}

std::vector<std::int32_t> Field::tokens(std::size_t most) const {
  if (!value.is_array()) refuse("an array of token ids");
  if (value.size() > most) refuse(fmt::format("at most {} token ids", most));
  std::vector<std::int32_t> ids;
  for (const Json& id : value) {
    if (!typed && (!id.is_number() || id < 0)) refuse("an array of token ids");
    ids.push_back(Field{name, id, typed}.integer(0));
  }
  return ids;
}

double printable_logprob(float logprob) {
  std::array<char, 32> digits{};
  const char* end =
      std::to_chars(digits.data(), digits.data() + digits.size(), std::max(logprob, kLeastPrintedLogprob)).ptr;
  double value = 0;
  std::from_chars(digits.data(), end, value);
  return value;
}

}  // namespace yoke
