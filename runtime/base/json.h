#pragma once
// Include <nlohmann/json.hpp> as well in the .cpp files that look inside a value.
#include <cstddef>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace yoke {

// Objects keep their keys in the order written. Finding a key takes linear time, so iterate over large objects.
using Json = nlohmann::ordered_json;

constexpr std::size_t kMaxJsonBytes = std::size_t{128} << 20;
constexpr std::size_t kMaxJsonDepth = 64;

// Accepts a BOM. Of a repeated key the last value counts. Throws an InputError that starts with `source`
// (a file name, "line 7", "the request body") and gives the position and cause, but never quotes the text.
Json parse_json(std::string_view text, std::string_view source, std::size_t max_bytes = kMaxJsonBytes);

// As parse_json, for a file that must hold an object.
Json parse_json_object(std::string_view text, std::string_view file);
Json read_json_object(const std::filesystem::path& file);

// One line. Never throws: bytes that are not UTF-8 become U+FFFD, and NaN and infinities become null.
std::string dump_json(const Json& value);

// Null where `object` is no object, lacks the key, or has null for it.
const Json* find_member(const Json& object, std::string_view key);

}  // namespace yoke
