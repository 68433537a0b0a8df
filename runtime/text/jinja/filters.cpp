// Filters (`x | name`) and tests (`x is name`).
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/operators.h"
#include "runtime/text/jinja/printing.h"
#include "runtime/text/jinja/strings.h"

namespace yoke::jinja {
namespace {

Value json_filter(const Value& subject, const Call& call) {
  const Value::Items options = call.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ascii_only = options[0].is_true(), .sort_keys = options[3].is_true()};
  if (const Value& indent = options[1]; !indent.is(Type::none)) {
    style.indent =
        (indent.is(Type::string) ? indent : calculate("*", Value::string(" "), indent, call.budget)).as_string();
    style.after_item.pop_back();  // No space before a line break.
  }
  if (const Value& separators = options[2]; !separators.is(Type::none)) {
    if (!separators.is_list_or_tuple() || separators.items().size() != 2) throw Error("separators must be a pair");
    style.after_item = separators.items()[0].as_string();
    style.after_key = separators.items()[1].as_string();
  }
  return Value::string(to_json(subject, style, call.budget));
}

// A path is an index, or names and indices joined by dots.
Value follow(Value value, const Value& path, Budget& budget) {
  if (!path.is(Type::string)) return item_of(value, path, budget);
  budget.spend(path.shallow_cost());
  for (const Value& part : split(path.as_string(), ".", -1, budget)) {
    const std::string& name = part.as_string();
    const bool is_index =
        !name.empty() && name.size() < 10 && name.find_first_not_of("0123456789") == std::string::npos;
    value = item_of(value, is_index ? Value::integer(std::stoi(name)) : part, budget);
  }
  return value;
}

// The filter or test that is named by the argument at `position`, with the arguments after it.
Call inner_call(const Call& call, std::size_t position) {
  const auto name = call.positional.begin() + static_cast<std::ptrdiff_t>(position);
  return {name->as_string(), call.budget, {name + 1, call.positional.end()}, call.named};
}

Value::Items items_if_any(const Value& subject, Budget& budget) {
  return subject.is_true() ? subject.iterate(budget).items() : Value::Items();
}

Value select_filter(const Value& subject, const Call& call) {
  const std::size_t paths = call.name.ends_with("attr") ? 1 : 0;
  if (call.positional.size() < paths) throw Error(fmt::format("`{}` needs an attribute", call.name));
  const auto test = call.positional.size() > paths ? std::optional(inner_call(call, paths)) : std::nullopt;
  Value::Items kept;
  for (const Value& item : items_if_any(subject, call.budget)) {
    const Value tested = paths == 1 ? follow(item, call.positional[0], call.budget) : item;
    if ((test ? apply_test(tested, *test) : tested.is_true()) == call.name.starts_with("select")) kept.push_back(item);
  }
  return Value::sequence(std::move(kept), Type::generator);
}

Value map_filter(const Value& subject, const Call& call) {
  Value::Items items = items_if_any(subject, call.budget);
  if (call.positional.empty()) {
    const Value::Items options = call.bind({"attribute", "default"});
    for (Value& item : items) {
      item = follow(item, options[0], call.budget);
      if (item.is(Type::undefined) && !options[1].is(Type::none)) item = options[1];
    }
  } else {
    const Call filter = inner_call(call, 0);
    if (filter.name == "map") not_implemented("`map` of `map`");
    for (Value& item : items) item = apply_filter(item, filter);
  }
  return Value::sequence(std::move(items), Type::generator);
}

Value join_filter(const Value& subject, const Call& call) {
  const auto options = call.match({"d", "attribute"});
  const Value path = options[1].value_or(Value::none());
  Value::Items parts = subject.iterate(call.budget).items();
  for (Value& part : parts) {
    part = Value::string(to_text(path.is(Type::none) ? part : follow(part, path, call.budget), call.budget));
  }
  return Value::string(join(parts, to_text(options[0].value_or(Value()), call.budget), call.budget));
}

Value default_filter(const Value& subject, const Call& call) {
  const auto options = call.match({"default_value", "boolean"});
  const bool replaced = subject.is(Type::undefined) || (options[1].value_or(Value()).is_true() && !subject.is_true());
  return replaced ? options[0].value_or(Value::string("")) : subject;
}

Value plain_filter(const Value& subject, std::string_view name, Budget& budget) {
  if (name == "length" || name == "count") return Value::integer(length_of(subject, budget));
  if (name == "string") return Value::string(to_text(subject, budget));
  if (name == "list") return subject.iterate(budget);
  if (name == "items") {
    if (subject.is(Type::undefined)) return Value::sequence({}, Type::generator);
    return Value::sequence(call_method(subject, {"items", budget}).items(), Type::generator);
  }
  if (name == "first" || name == "last") {
    if (name == "last" && subject.is(Type::generator)) throw Error("a generator has no last item; use `list` first");
    return item_of(subject.iterate(budget), Value::integer(name == "first" ? 0 : -1), budget);
  }
  if (name == "reverse") {
    const Value reversed = slice_of(subject.is(Type::string) ? subject : subject.iterate(budget), Value::none(),
                                    Value::none(), Value::integer(-1), budget);
    return subject.is(Type::string) || subject.is(Type::generator) ? reversed
                                                                   : Value::sequence(reversed.items(), Type::generator);
  }
  not_implemented(fmt::format("the filter `{}`", name));
}

bool plain_test(const Value& subject, std::string_view name) {
  static const std::map<std::string_view, Type> kTypes{
      {"undefined", Type::undefined}, {"none", Type::none},     {"boolean", Type::boolean}, {"integer", Type::integer},
      {"float", Type::real},          {"string", Type::string}, {"mapping", Type::dict}};
  if (const auto type = kTypes.find(name); type != kTypes.end()) return subject.is(type->second);
  if (name == "defined") return !subject.is(Type::undefined);
  if (name == "number") return subject.is_number();
  if (name == "true" || name == "false") return subject.is(Type::boolean) && subject.is_true() == (name == "true");
  if (name == "odd" || name == "even") return (subject.as_integer() % 2 == 0) == (name == "even");
  const bool is_sequence =
      subject.is_list_or_tuple() || subject.is(Type::string) || subject.is(Type::dict) || subject.is(Type::undefined);
  if (name == "iterable")
    return is_sequence || subject.is(Type::view) || subject.is(Type::generator) || subject.is(Type::loop);
  if (name == "sequence" && !subject.is(Type::view)) return is_sequence;
  not_implemented(fmt::format("the test `{}` of {}", name, subject.describe()));
}

}  // namespace

Value apply_filter(const Value& subject, const Call& call) {
  const std::string_view name = call.name;
  call.budget.spend(Budget::kPerItem, 1 + call.positional.size() + call.named.size());
  if (name == "tojson") return json_filter(subject, call);
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return select_filter(subject, call);
  }
  if (name == "map") return map_filter(subject, call);
  if (name == "join") return join_filter(subject, call);
  if (name == "default" || name == "d") return default_filter(subject, call);
  if (name == "trim" || name == "replace" || name == "lower" || name == "upper" || name == "capitalize") {
    return call_method(Value::string(to_text(subject, call.budget)),
                       {name == "trim" ? "strip" : name, call.budget, call.positional, call.named});
  }
  Value result = plain_filter(subject, name, call.budget);
  call.expect_no_arguments();
  return result;
}

bool apply_test(const Value& subject, const Call& call) {
  static const std::map<std::string_view, std::string_view> kComparisons{
      {"equalto", "=="}, {"eq", "=="}, {"==", "=="}, {"ne", "!="}, {"!=", "!="}, {"lessthan", "<"},
      {"lt", "<"},       {"<", "<"},   {"le", "<="}, {"<=", "<="}, {"gt", ">"},  {"greaterthan", ">"},
      {">", ">"},        {"ge", ">="}, {">=", ">="}, {"in", "in"}};
  if (const auto comparison = kComparisons.find(call.name); comparison != kComparisons.end()) {
    if (call.positional.size() != 1 || !call.named.empty())
      throw Error(fmt::format("`{}` takes one argument", call.name));
    return compare(comparison->second, subject, call.positional[0], call.budget);
  }
  const bool result = plain_test(subject, call.name);
  call.expect_no_arguments();
  return result;
}

}  // namespace yoke::jinja
