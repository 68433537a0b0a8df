#include "runtime/text/tokenizing/configured_tokens.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "runtime/base/error.h"

namespace yoke::tokenizing {
namespace {

void merge_tokens(const Json& config, Json& tokens) {
  std::unordered_map<std::string, std::size_t> places;
  for (std::size_t i = 0; i < tokens.size(); ++i) places[tokens.at(i).at("content").get<std::string>()] = i;
  // Returns false for a token that tokenizer.json lacks.
  const auto set_options = [&](const Json& token) {
    const auto place = places.find(token.at("content").get<std::string>());
    if (place == places.end()) return false;
    for (const char* option : {"normalized", "lstrip", "rstrip", "special"}) {
      if (const Json* value = find_member(token, option)) tokens[place->second][option] = value->get<bool>();
    }
    return true;
  };

  if (const Json* listed = find_member(config, "added_tokens_decoder")) {
    for (const auto& [id, token] : listed->get_ref<const Json::object_t&>()) {
      if (set_options(token)) continue;
      tokens.push_back(token);
      tokens.back()["id"] = Json::parse(id);
    }
    return;
  }
  // Older configs have no such list, but give options with the named tokens.
  for (const char* name : {"bos_token", "eos_token", "unk_token"}) {
    if (const Json* token = find_member(config, name); token != nullptr && token->is_object()) set_options(*token);
  }
}

}  // namespace

void add_configured_tokens(const std::filesystem::path& config_file, Json& description) {
  if (!std::filesystem::exists(config_file)) return;
  try {
    merge_tokens(read_json_object(config_file), description["added_tokens"]);
  } catch (const Json::exception& error) {
    throw InputError(fmt::format("the added tokens of {}, or of the tokenizer.json beside it, are malformed: {}",
                                 config_file.string(), error.what()));
  }
}

}  // namespace yoke::tokenizing
