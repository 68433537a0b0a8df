// Methods (`x.name()`) and global functions, and how arguments meet parameters.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/operators.h"
#include "runtime/text/jinja/printing.h"
#include "runtime/text/jinja/strings.h"

namespace yoke::jinja {
namespace {

std::optional<std::string_view> text_or_none(const Value& value) {
  if (value.is(Type::none)) return std::nullopt;
  return value.as_string();
}

std::int64_t limit_of(const Value& value) { return value.is(Type::none) ? -1 : value.as_integer(); }

bool has_affix(std::string_view text, const Call& call) {
  const Value affix = call.bind({"affix"})[0];
  call.budget.spend(affix.deep_cost());
  const Value::Items choices = affix.is(Type::tuple) ? affix.items() : Value::Items{affix};
  return std::any_of(choices.begin(), choices.end(), [&](const Value& choice) {
    return call.name == "startswith" ? text.starts_with(choice.as_string()) : text.ends_with(choice.as_string());
  });
}

Value string_method(std::string_view text, const Call& call) {
  const std::string_view name = call.name;
  if (name == "startswith" || name == "endswith") return Value::boolean(has_affix(text, call));
  call.budget.spend(text.size());
  for (const Value& argument : call.positional) call.budget.spend(argument.shallow_cost());
  for (const auto& argument : call.named) call.budget.spend(argument.second.shallow_cost());
  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    const Value characters = call.bind({"chars"})[0];
    if (name != "rstrip") text = strip_left(text, text_or_none(characters));
    if (name != "lstrip") text = strip_right(text, text_or_none(characters));
    return Value::string(std::string(text));
  }
  if (name == "split") {
    const Value::Items options = call.bind({"sep", "maxsplit"});
    return Value::sequence(split(text, text_or_none(options[0]), limit_of(options[1]), call.budget));
  }
  if (name == "replace") {
    const Value::Items options = call.bind({"old", "new", "count"});
    const Value::Items parts = split(text, options[0].as_string(), limit_of(options[2]), call.budget);
    return Value::string(join(parts, options[1].as_string(), call.budget));
  }
  if (name == "join")
    return Value::string(join(call.bind({"parts"})[0].iterate(call.budget).items(), text, call.budget));
  if (name != "lower" && name != "upper" && name != "capitalize") not_implemented(fmt::format("the method `{}`", name));
  call.expect_no_arguments();
  if (name == "capitalize") return Value::string(change_case(text, Case::capitalized));
  return Value::string(change_case(text, name == "lower" ? Case::lower : Case::upper));
}

Value dict_method(const Value& dict, const Call& call) {
  if (call.name == "get") {
    const Value::Items options = call.bind({"key", "default"});
    const Value* member = options[0].is(Type::string) ? dict.find(options[0].as_string(), call.budget) : nullptr;
    return member == nullptr ? options[1] : *member;
  }
  if (call.name != "items" && call.name != "keys" && call.name != "values") {
    not_implemented(fmt::format("the method `{}`", call.name));
  }
  call.expect_no_arguments();
  call.budget.spend(dict.shallow_cost(), 4);
  Value::Items items = call.name == "keys" ? dict.keys() : dict.items();
  for (std::size_t i = 0; call.name == "items" && i < items.size(); ++i) {
    items[i] = Value::sequence({dict.keys()[i], items[i]}, Type::tuple);
  }
  return Value::sequence(std::move(items), Type::view);
}

Value range(const Call& call) {
  constexpr std::size_t kMaxRange = 100'000;  // As in Jinja's sandbox.
  const Value::Items bounds = call.bind({"start", "stop", "step"});
  const bool has_start = call.positional.size() + call.named.size() > 1;
  const std::int64_t stop = bounds[has_start ? 1 : 0].as_integer();
  const Value step = bounds[2].is(Type::none) ? Value::integer(1) : bounds[2];
  Value::Items numbers;
  for (Value at = Value::integer(has_start ? bounds[0].as_integer() : 0);
       step.as_integer() < 0 ? at.as_integer() > stop : at.as_integer() < stop;
       at = calculate("+", at, step, call.budget)) {
    if (numbers.size() == kMaxRange) throw Error(fmt::format("a range is longer than {}", kMaxRange));
    call.budget.spend(Budget::kPerItem);
    numbers.push_back(at);
  }
  return Value::sequence(std::move(numbers), Type::view);
}

Value name_space(const Call& call) {
  if (!call.positional.empty()) not_implemented("`namespace` with a positional argument");
  Value made = Value::mapping({}, {}, Type::name_space);
  for (const auto& [name, value] : call.named) made.assign(Value::string(std::string(name)), value, call.budget);
  return made;
}

Value local_time(const std::string& format, Budget& budget) {
  if (format.find("%f") != std::string::npos || format.find("%z") != std::string::npos ||
      format.find("%Z") != std::string::npos) {
    not_implemented("microseconds or a time zone in `strftime_now`");
  }
  std::array<char, 256> text{};
  budget.spend(4 * text.size() + format.size());
  const std::time_t now = std::time(nullptr);
  std::tm fields{};
  ::localtime_r(&now, &fields);
  const std::size_t size = std::strftime(text.data(), text.size(), format.c_str(), &fields);
  if (size == 0 && !format.empty()) throw Error("the format of `strftime_now` is too long");
  return Value::string({text.data(), size});
}

}  // namespace

std::vector<std::optional<Value>> Call::match(const std::vector<std::string_view>& parameters) const {
  if (positional.size() > parameters.size()) throw Error(fmt::format("`{}` got too many arguments", name));
  budget.spend(8 * parameters.size(), named.size() + 8);
  std::vector<std::optional<Value>> values(positional.begin(), positional.end());
  values.resize(parameters.size());
  for (const auto& [key, value] : named) {
    const std::size_t index = std::find(parameters.begin(), parameters.end(), key) - parameters.begin();
    if (index == values.size() || values[index])
      throw Error(fmt::format("`{}` cannot take the argument `{}`", name, key));
    values[index] = value;
  }
  return values;
}

Value::Items Call::bind(const std::vector<std::string_view>& parameters) const {
  Value::Items values;
  for (const auto& value : match(parameters)) values.push_back(value.value_or(Value::none()));
  return values;
}

Value call_method(const Value& subject, const Call& call) {
  if (subject.is(Type::string)) return string_method(subject.as_string(), call);
  if (subject.is(Type::dict)) return dict_method(subject, call);
  throw Error(fmt::format("cannot call `{}` on {}", call.name, subject.describe()));
}

bool is_global_function(std::string_view name) {
  return name == "range" || name == "namespace" || name == "raise_exception" || name == "strftime_now";
}

Value call_global_function(const Call& call) {
  if (call.name == "range") return range(call);
  if (call.name == "namespace") return name_space(call);
  if (call.name == "strftime_now") return local_time(call.bind({"format"})[0].as_string(), call.budget);
  if (call.name == "raise_exception") throw Error(to_text(call.bind({"message"})[0], call.budget));
  not_implemented(fmt::format("calling `{}` in this way", call.name));
}

}  // namespace yoke::jinja
