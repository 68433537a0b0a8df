#pragma once
// Values as text, spelled as Python spells them.
#include <optional>
#include <string>

#include "runtime/text/jinja/value.h"

namespace yoke::jinja {

// str()
std::string to_text(const Value& value, Budget& budget);

struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string after_item = ", ";
  std::string after_key = ": ";
};

// json.dumps()
std::string to_json(const Value& value, const JsonStyle& style, Budget& budget);

}  // namespace yoke::jinja
