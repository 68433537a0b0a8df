#pragma once
// The members of a JSON request that batch files and the HTTP API have in common.
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/json.h"
#include "runtime/engine/request.h"

namespace yoke {

class FieldError : public InputError {
 public:
  FieldError(std::string_view name, const std::string& message);
  std::string field;
};

// One member. Each reading throws a FieldError, which never quotes the value.
struct Field {
  std::string_view name;
  const Json& value;

  [[nodiscard]] bool boolean() const;
  [[nodiscard]] int integer(int least, int most = std::numeric_limits<int>::max()) const;
  [[nodiscard]] float number() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::vector<std::int32_t> tokens() const;
  [[nodiscard]] const Json& object() const;
  // Chat messages as templates expect them, with each content one string. Refuses media and tool calls.
  [[nodiscard]] Json messages() const;

  [[noreturn]] void refuse(std::string_view wanted) const;
  // Suggests the nearest of the sampling keys and `other_names`.
  [[noreturn]] void refuse_name(std::vector<std::string_view> other_names) const;
};

// False if the field is no sampling key. Null changes nothing. Ranges are left to Engine::check().
bool read_sampling(const Field& field, SamplingOptions& sampling);

// The sampling keys that differ from their defaults.
Json sampling_json(const SamplingOptions& sampling);

std::uint64_t random_seed();

// Requests that share a seed get noise of their own; the first keeps the seed itself.
constexpr std::uint64_t seed_of_request(std::uint64_t seed, std::uint64_t index) {
  return seed + index * 0xd1342543de82ef95ULL;
}

// The shortest decimal that reads back as `logprob`. JSON has no infinity, so an impossible token gets -9999.
double printable_logprob(float logprob);

}  // namespace yoke
