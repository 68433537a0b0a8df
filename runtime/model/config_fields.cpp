#include "runtime/model/config_fields.h"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"

namespace yoke {

ConfigFields::ConfigFields(std::string_view text, const std::string& origin)
    : object_(std::make_shared<const Json>(parse_json_object(text, origin))), prefix_(origin + ": ") {}

bool ConfigFields::has(std::string_view key) const { return find_member(*object_, key) != nullptr; }

bool ConfigFields::is_null(std::string_view key) const { return !has(key) && object_->contains(key); }

bool ConfigFields::is_on(std::string_view key) const {
  const Json* value = find_member(*object_, key);
  if (value == nullptr) return false;
  if (value->is_boolean()) return value->get<bool>();
  return value->is_number() ? value->get<double>() != 0 : !value->empty();
}

bool ConfigFields::is(std::string_view key, const std::string& text) const {
  const Json* value = find_member(*object_, key);
  return value != nullptr && *value == text;
}

std::vector<std::string> ConfigFields::keys() const {
  std::vector<std::string> result;
  for (const auto& [key, value] : object_->get_ref<const Json::object_t&>()) {
    if (!value.is_null()) result.push_back(key);
  }
  return result;
}

std::optional<ConfigFields> ConfigFields::object(std::string_view key) const {
  const Json* value = find_member(*object_, key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) reject(key, "must be an object");
  ConfigFields inner = *this;
  inner.object_ = std::shared_ptr<const Json>(object_, value);
  inner.read_.clear();
  inner.prefix_ += fmt::format("{}.", key);
  return inner;
}

std::optional<bool> ConfigFields::flag(std::string_view key) const {
  const Json* value = find_member(*object_, key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) reject(key, "must be true or false");
  return value->get<bool>();
}

std::optional<std::string> ConfigFields::text(std::string_view key) const {
  const Json* value = find_member(*object_, key);
  return value != nullptr ? std::optional(as_text(key, *value)) : std::nullopt;
}

std::optional<int> ConfigFields::integer(std::string_view key, int lowest, int highest) const {
  read_.emplace(key);
  const Json* value = find_member(*object_, key);
  return value != nullptr ? std::optional(as_integer(key, *value, lowest, highest)) : std::nullopt;
}

std::optional<double> ConfigFields::number(std::string_view key, double lowest, double highest) const {
  read_.emplace(key);
  const Json* value = find_member(*object_, key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || value->get<double>() < lowest || value->get<double>() > highest) {
    reject(key, fmt::format("must be a number from {:g} to {:g}", lowest, highest));
  }
  return value->get<double>();
}

std::vector<std::string> ConfigFields::texts(std::string_view key) const {
  std::vector<std::string> result;
  for (const Json& element : elements(key)) result.push_back(as_text(key, element));
  return result;
}

std::vector<int> ConfigFields::integers(std::string_view key, int lowest, int highest) const {
  std::vector<int> result;
  for (const Json& element : elements(key)) result.push_back(as_integer(key, element, lowest, highest));
  return result;
}

void ConfigFields::reject(std::string_view key, std::string_view problem) const {
  constexpr std::size_t kLongestShown = 100;
  const Json* value = find_member(*object_, key);
  const std::string shown = value != nullptr ? " = " + dump_json(*value) : "";
  throw InputError(fmt::format("{}{}{} {}", prefix_, key, shown.size() <= kLongestShown ? shown : "", problem));
}

void ConfigFields::refuse(std::string_view key, std::string_view supported) const {
  reject(key, supported.empty() ? "is not supported" : fmt::format("is not supported; Yoke implements {}", supported));
}

std::string ConfigFields::as_text(std::string_view key, const Json& value) const {
  if (!value.is_string()) reject(key, "must be text");
  return value.get<std::string>();
}

int ConfigFields::as_integer(std::string_view key, const Json& value, int lowest, int highest) const {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || number < lowest || number > highest) {
    reject(key, fmt::format("must be a whole number from {} to {}", lowest, highest));
  }
  return static_cast<int>(number);
}

std::span<const Json> ConfigFields::elements(std::string_view key) const {
  const Json* value = find_member(*object_, key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value, 1};
  return value->get_ref<const Json::array_t&>();
}

}  // namespace yoke
