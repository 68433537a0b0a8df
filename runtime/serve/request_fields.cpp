#include "runtime/serve/request_fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "runtime/base/nearest_name.h"

namespace yoke {
namespace {

std::uint64_t read_seed(const Field& field) {
  if (field.value.is_number_integer()) return field.value.get<std::uint64_t>();
  // Data frames write whole numbers as 8.0, which from 2^53 on may have been rounded.
  const double seed = field.value.is_number() ? field.value.get<double>() : NAN;
  if (seed != std::floor(seed) || std::abs(seed) >= 0x1p53)
    field.refuse("a whole number of up to 64 bits, without quotes");
  return static_cast<std::uint64_t>(static_cast<std::int64_t>(seed));
}

std::vector<std::string> read_stop(const Field& field) {
  std::vector<std::string> stop;
  if (field.value.is_object()) field.refuse("a string or an array of strings");
  for (const Json& item : field.value) {
    if (!item.is_string()) field.refuse("a string or an array of strings");
    if (!item.get_ref<const std::string&>().empty()) stop.push_back(item.get<std::string>());
  }
  return stop;
}

std::map<std::int32_t, float> read_logit_bias(const Field& field) {
  std::map<std::int32_t, float> biases;
  for (const auto& [key, bias] : field.object().get_ref<const Json::object_t&>()) {
    std::int32_t token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc{} || end != key.data() + key.size() || !bias.is_number()) {
      field.refuse("an object that maps token ids to numbers");
    }
    biases[token] = Field{field.name, bias}.number();
  }
  return biases;
}

struct SamplingKey {
  std::string_view name;
  void (*read)(const Field&, SamplingOptions&);
  Json (*write)(const SamplingOptions&);
};

template <class T>
Json json_of(const T& value) {
  return Json(value);
}

template <class T>
Json json_of(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// `f` is the Field.
#define KEY(member, value)                                                                                            \
  SamplingKey {                                                                                                       \
#member,                                                                                                          \
        [](const Field& f,                                                                                            \
           SamplingOptions& options) { options.member = value; }, [](const SamplingOptions&                           \
                                                                         options) { return json_of(options.member); } \
  }

constexpr std::array kSamplingKeys{
    KEY(max_tokens, f.integer(0)),
    KEY(temperature, f.number()),
    KEY(top_p, f.number()),
    KEY(top_k, f.integer(-1)),
    KEY(min_p, f.number()),
    KEY(repetition_penalty, f.number()),
    KEY(presence_penalty, f.number()),
    KEY(frequency_penalty, f.number()),
    KEY(logit_bias, read_logit_bias(f)),
    KEY(seed, read_seed(f)),
    KEY(stop, read_stop(f)),
    KEY(stop_token_ids, f.tokens()),
    KEY(ignore_eos, f.boolean()),
};

std::string content_text(const Field& messages, const Json* content) {
  if (content != nullptr && content->is_string()) return content->get<std::string>();
  if (content == nullptr || !content->is_array()) messages.refuse("objects with a string or text parts as content");
  std::string joined;
  for (const Json& part : *content) {
    const Json* type = find_member(part, "type");
    const Json* text = find_member(part, "text");
    if (type != nullptr && type->is_string() && *type != "text") {
      throw FieldError(messages.name, fmt::format("content of type '{}' is not supported, only text",
                                                  excerpt(type->get_ref<const std::string&>())));
    }
    if (text == nullptr || !text->is_string()) messages.refuse("objects whose content parts each have a text");
    if (&part != &content->front()) joined += '\n';
    joined += text->get_ref<const std::string&>();
  }
  return joined;
}

}  // namespace

FieldError::FieldError(std::string_view name, const std::string& message) : InputError(message), field(excerpt(name)) {}

void Field::refuse(std::string_view wanted) const {
  throw FieldError(name, fmt::format("'{}' must be {}", name, wanted));
}

void Field::refuse_name(std::vector<std::string_view> other_names) const {
  for (const SamplingKey& key : kSamplingKeys) other_names.push_back(key.name);
  throw FieldError(name, fmt::format("'{}' is not a supported key; the nearest is '{}'", excerpt(name),
                                     nearest_name(name, other_names)));
}

bool Field::boolean() const {
  if (!value.is_boolean()) refuse("true or false, without quotes");
  return value.get<bool>();
}

int Field::integer(int least, int most) const {
  // Data frames write whole numbers as 8.0.
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number >= least && number <= most && number == std::floor(number)) return static_cast<int>(number);
  refuse(fmt::format("a whole number from {} to {}{}", least, most, value.is_string() ? ", without quotes" : ""));
}

float Field::number() const {
  if (!value.is_number()) refuse(value.is_string() ? "a number, without quotes" : "a number");
  if (std::abs(value.get<double>()) > std::numeric_limits<float>::max()) refuse("a smaller number");
  return value.get<float>();
}

const std::string& Field::text() const {
  if (!value.is_string()) refuse("a string");
  return value.get_ref<const std::string&>();
}

std::vector<std::int32_t> Field::tokens() const {
  if (!value.is_array()) refuse("an array of token ids");
  std::vector<std::int32_t> ids;
  ids.reserve(value.size());
  for (const Json& id : value) {
    if (!id.is_number() || id < 0) refuse("an array of token ids");
    ids.push_back(Field{name, id}.integer(0));
  }
  return ids;
}

const Json& Field::object() const {
  if (!value.is_object()) refuse("an object");
  return value;
}

Json Field::messages() const {
  if (!value.is_array() || value.empty()) refuse("an array of at least one message");
  Json plain = value;
  for (Json& message : plain) {
    const Json* role = find_member(message, "role");
    if (role == nullptr || !role->is_string()) refuse("objects that each have a role");
    if (*role == "developer") message["role"] = "system";
    if (*role != "system" && *role != "user" && *role != "assistant") {
      throw FieldError(name, fmt::format("the role '{}' is not supported, only system, developer, user and assistant",
                                         excerpt(role->get_ref<const std::string&>())));
    }
    // Clients send a reply back with these as null or [], and templates test for their mere presence.
    for (const char* key : {"tool_calls", "function_call", "audio"}) {
      const Json* member = find_member(message, key);
      if (member != nullptr && !member->empty()) throw FieldError(name, fmt::format("'{}' is not supported", key));
      message.erase(key);
    }
    message["content"] = content_text(*this, find_member(message, "content"));
  }
  return plain;
}

bool read_sampling(const Field& field, SamplingOptions& sampling) {
  const auto* key = std::ranges::find(kSamplingKeys, field.name, &SamplingKey::name);
  if (key == kSamplingKeys.end()) return false;
  if (!field.value.is_null()) key->read(field, sampling);
  return true;
}

Json sampling_json(const SamplingOptions& sampling) {
  Json object = Json::object();
  for (const SamplingKey& key : kSamplingKeys) {
    if (Json value = key.write(sampling); value != key.write({})) object[std::string(key.name)] = std::move(value);
  }
  return object;
}

std::uint64_t random_seed() { return std::random_device{}(); }

double printable_logprob(float logprob) {
  std::array<char, 32> digits{};
  const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), std::max(logprob, -9999.0F)).ptr;
  double value = 0;
  std::from_chars(digits.data(), end, value);
  return value;
}

}  // namespace yoke
