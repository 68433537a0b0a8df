#pragma once
// The parts of Python's str that templates use.
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/text/jinja/value.h"

namespace yoke::jinja {

// Without `characters`, these strip white space.
std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters = std::nullopt);
std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters = std::nullopt);

// Without `separator`, splits at runs of white space. A negative `limit` is none.
Value::Items split(std::string_view text, std::optional<std::string_view> separator, std::int64_t limit,
                   Budget& budget);

std::string join(const Value::Items& strings, std::string_view separator, Budget& budget);

enum class Case : std::uint8_t { lower, upper, capitalized };
std::string change_case(std::string_view text, Case wanted);

}  // namespace yoke::jinja
