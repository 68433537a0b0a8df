#pragma once
// One named value from a user: a member of a JSON request, a field of the C API, a flag or a config's key.
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/json.h"

namespace yoke {

class FieldError : public InputError {
 public:
  FieldError(std::string_view name, const std::string& message);
  std::string field;
};

// true, yes, on, 1 and their opposites, in any case.
std::optional<bool> parse_boolean(std::string_view text);

// Each reading throws a FieldError. That never quotes a request's text, which may be private.
struct Field {
  std::string_view name;  // "top_p", "--top-p" or "job.yaml:3: top_p"
  const Json& value;
  bool typed = false;       // From a flag or a config, where numbers and booleans are strings too.
  std::string_view folder;  // Of the config.

  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] int integer(int least, int most = std::numeric_limits<int>::max()) const;
  [[nodiscard]] std::uint64_t seed() const;
  [[nodiscard]] float number(float least, float most = std::numeric_limits<float>::max()) const;
  [[nodiscard]] double positive(double most) const;
  // 46GB, 80GiB or 512MiB; a bare number is GB.
  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] const std::string& nonempty_text() const;
  // The index of the value among `choices`.
  [[nodiscard]] std::size_t choice(std::initializer_list<std::string_view> choices) const;
  [[nodiscard]] std::filesystem::path path() const;
  [[nodiscard]] const Json& object() const;
  // Whether an object has this member, and not as null.
  [[nodiscard]] bool has(std::string_view key) const;
  // One that it must have. `key` names the result, so it must outlive that.
  [[nodiscard]] Field member(std::string_view key) const;
  // Those of an object that are not null.
  [[nodiscard]] std::vector<Field> members() const;
  // A member that is a boolean.
  [[nodiscard]] bool flag(std::string_view key, bool usual = false) const {
    return has(key) ? member(key).boolean() : usual;
  }
  // An array's items, or else the value itself.
  [[nodiscard]] std::vector<Field> items(std::size_t most = SIZE_MAX) const;
  [[nodiscard]] std::vector<std::int32_t> tokens(std::size_t most = SIZE_MAX) const;

  [[noreturn]] void refuse(std::string_view wanted) const;
};

// JSON has no infinity, so an impossible token gets this.
inline constexpr float kLeastPrintedLogprob = -9999;
// The shortest decimal that reads back as `logprob`.
double printable_logprob(float logprob);

}  // namespace yoke
