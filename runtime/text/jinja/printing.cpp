#include "runtime/text/jinja/printing.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/text/utf8.h"

namespace yoke::jinja {
namespace {

std::string number_text(const Value& number) {
  if (number.is(Type::integer)) return std::to_string(number.as_integer());
  if (!std::isfinite(number.as_real())) not_implemented("printing a float that is not finite");
  const std::string text = fmt::format("{}", number.as_real());
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

// `escaped` and `letters` pair characters with their backslash forms. `other` spells the rest, or gives "" to keep
// them.
template <class Escape>
std::string quoted(std::string_view text, char quote, std::string_view escaped, std::string_view letters,
                   Escape other) {
  std::string result(1, quote);
  while (!text.empty()) {
    const auto [code, size] = utf8::first(text);
    if (text[0] == quote || text[0] == '\\') {
      result += {'\\', text[0]};
    } else if (const std::size_t at = escaped.find(text[0]); at != std::string_view::npos) {
      result += {'\\', letters[at]};
    } else {
      const std::string escape = other(code);
      result += escape.empty() ? text.substr(0, size) : escape;
    }
    text.remove_prefix(size);
  }
  return result + quote;
}

std::string python_string(const std::string& text) {
  const bool prefers_double = text.find('\'') != std::string::npos && text.find('"') == std::string::npos;
  return quoted(text, prefers_double ? '"' : '\'', "\n\r\t", "nrt", [](std::int32_t code) -> std::string {
    const char group = code < 0 ? 'L' : utf8proc_category_string(code)[0];
    if (code == ' ' || (group != 'C' && group != 'Z')) return {};
    if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
    return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
}

std::string json_string(const std::string& text, bool ascii_only) {
  return quoted(text, '"', "\n\r\t\b\f", "nrtbf", [&](std::int32_t code) -> std::string {
    if (code < 0 || (code >= ' ' && (code <= '~' || !ascii_only))) return {};
    if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
  });
}

std::string repr(const Value& value) {
  if (value.is(Type::none)) return "None";
  if (value.is(Type::boolean)) return value.is_true() ? "True" : "False";
  if (value.is_number()) return number_text(value);
  if (value.is(Type::string)) return python_string(value.as_string());
  if (!value.is_list_or_tuple() && !value.is(Type::dict)) not_implemented("printing " + value.describe());
  std::string inside;
  for (std::size_t i = 0; i < value.items().size(); ++i) {
    if (i > 0) inside += ", ";
    if (value.is(Type::dict)) inside += repr(value.keys()[i]) + ": ";
    inside += repr(value.items()[i]);
  }
  if (value.is(Type::tuple)) return fmt::format("({}{})", inside, value.items().size() == 1 ? "," : "");
  return value.is(Type::dict) ? fmt::format("{{{}}}", inside) : fmt::format("[{}]", inside);
}

struct JsonWriter {
  const JsonStyle& style;
  Budget& budget;
  std::string text;

  void put(std::string_view part) {
    budget.spend(part.size() + 1);
    text += part;
  }

  void break_line(int level) {
    if (!style.indent) return;
    put("\n");
    for (int i = 0; i < level; ++i) put(*style.indent);
  }

  void write_container(const Value& value, int level) {
    const bool is_object = value.is(Type::dict);
    std::vector<std::size_t> order(value.items().size());
    std::iota(order.begin(), order.end(), 0);
    if (is_object && style.sort_keys) {
      std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
        return value.keys()[a].as_string() < value.keys()[b].as_string();
      });
    }
    put(is_object ? "{" : "[");
    for (const std::size_t i : order) {
      if (i != order.front()) put(style.after_item);
      break_line(level + 1);
      if (is_object) put(json_string(value.keys()[i].as_string(), style.ascii_only) + style.after_key);
      write(value.items()[i], level + 1);
    }
    if (!order.empty()) break_line(level);
    put(is_object ? "}" : "]");
  }

  void write(const Value& value, int level) {
    if (value.is_list_or_tuple() || value.is(Type::dict)) return write_container(value, level);
    if (value.is(Type::string)) return put(json_string(value.as_string(), style.ascii_only));
    if (value.is(Type::boolean)) return put(value.is_true() ? "true" : "false");
    if (value.is_number()) return put(number_text(value));
    if (!value.is(Type::none)) throw Error("tojson cannot write " + value.describe());
    put("null");
  }
};

}  // namespace

std::string to_text(const Value& value, Budget& budget) {
  if (value.is(Type::undefined)) return {};
  // An escape takes up to four bytes for one.
  budget.spend(value.deep_cost(), value.is(Type::string) ? 1 : 4);
  return value.is(Type::string) ? value.as_string() : repr(value);
}

std::string to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  budget.spend(value.deep_cost());
  JsonWriter writer{style, budget};
  writer.write(value, 0);
  return std::move(writer.text);
}

}  // namespace yoke::jinja
