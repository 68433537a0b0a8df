#include "runtime/text/chat_template.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/text/jinja/interpreter.h"
#include "runtime/text/utf8.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;
using jinja::Value;

constexpr std::size_t kMaxTemplateBytes = 1 << 20;

Value to_value(const Json& json) {
  if (json.is_string()) {
    const auto& text = json.get_ref<const std::string&>();
    if (utf8::valid_prefix(text) < text.size()) throw InputError("a message is not valid UTF-8");
    return Value::string(text);
  }
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  if (json.is_number_unsigned() && json.get<std::uint64_t>() > INT64_MAX) {
    jinja::not_implemented("an integer beyond 64 bits");
  }
  if (json.is_number()) return Value::integer(json.get<std::int64_t>());
  if (!json.is_structured()) return Value::none();
  Value::Items keys;
  Value::Items items;
  for (auto member = json.begin(); member != json.end(); ++member) {
    if (json.is_object()) keys.push_back(Value::string(member.key()));
    items.push_back(to_value(*member));
  }
  return Value::mapping(std::move(keys), std::move(items), json.is_object() ? jinja::Type::dict : jinja::Type::list);
}

void add_variables(const Json& object, jinja::Variables& variables) {
  for (auto member = object.begin(); member != object.end(); ++member) variables[member.key()] = to_value(*member);
}

void check_messages(const Json& messages) {
  if (!messages.is_array() || messages.empty()) throw InputError("`messages` must be a list with at least one message");
  for (std::size_t i = 0; i < messages.size(); ++i) {
    const Json* role = find_member(messages[i], "role");
    if (role == nullptr || !role->is_string()) throw InputError(fmt::format("message {} has no `role` string", i + 1));
  }
}

std::string explain(const jinja::Error& error) {
  return fmt::format("the chat template failed{}: {}", error.line > 0 ? fmt::format(" at its line {}", error.line) : "",
                     error.what());
}

Json read_if_present(const fs::path& file) { return fs::exists(file) ? read_json_object(file) : Json::object(); }

// A token is its text, or an object with the text as `content`.
void collect_special_tokens(const Json& config, Json& tokens) {
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    const Json* token = find_member(config, name);
    if (token != nullptr && token->is_object()) token = find_member(*token, "content");
    if (token != nullptr && token->is_string()) tokens[name] = *token;
  }
}

// The setting is the template, or a list of named ones.
std::optional<std::string> configured_template(const Json& config) {
  const Json* setting = find_member(config, "chat_template");
  if (setting != nullptr && setting->is_array()) {
    const auto is_default = [](const Json& entry) { return entry.contains("name") && entry["name"] == "default"; };
    const auto entry = std::find_if(setting->begin(), setting->end(), is_default);
    setting = entry == setting->end() ? nullptr : find_member(*entry, "template");
  }
  if (setting == nullptr || !setting->is_string()) return std::nullopt;
  return setting->get<std::string>();
}

}  // namespace

struct ChatTemplate::Parts {
  std::optional<jinja::Node> root;
  std::string fault;  // Why there is no root.
  jinja::Variables defaults{
      {"tools", Value::none()}, {"documents", Value::none()}, {"add_generation_prompt", Value::boolean(true)}};
};

ChatTemplate::ChatTemplate(std::string_view source, const Json& special_tokens) {
  Parts parts;
  try {
    if (source.size() > kMaxTemplateBytes) throw jinja::Error(fmt::format("it is over {} bytes", kMaxTemplateBytes));
    if (utf8::valid_prefix(source) < source.size()) throw jinja::Error("it is not UTF-8");
    add_variables(special_tokens, parts.defaults);
    parts.root = jinja::parse_template(source);
  } catch (const jinja::Error& error) {
    parts.fault = explain(error);
  }
  parts_ = std::make_shared<const Parts>(std::move(parts));
}

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder) {
  const Json config = read_if_present(folder / "tokenizer_config.json");
  std::optional<std::string> source = configured_template(config);
  if (const fs::path file = folder / "chat_template.jinja"; fs::exists(file)) {
    source = read_file(file, kMaxTemplateBytes);
    if (source->starts_with("\xEF\xBB\xBF")) source->erase(0, 3);
  }
  if (!source) return std::nullopt;
  Json tokens = Json::object();
  collect_special_tokens(config, tokens);
  // As in transformers, the older file counts only beside an older config.
  if (!config.contains("added_tokens_decoder")) {
    collect_special_tokens(read_if_present(folder / "special_tokens_map.json"), tokens);
  }
  return ChatTemplate(*source, tokens);
}

std::string ChatTemplate::render(const Json& messages, const Json* variables) const {
  const auto& root = parts_->root;
  if (!root) throw InputError(parts_->fault);
  check_messages(messages);
  try {
    jinja::Variables all = parts_->defaults;
    if (variables != nullptr && !variables->is_null()) {
      if (!variables->is_object() || variables->contains("messages")) {
        throw InputError("the chat template's variables must be an object without `messages`");
      }
      add_variables(*variables, all);
    }
    all["messages"] = to_value(messages);
    return jinja::render(*root, std::move(all));
  } catch (const jinja::Error& error) {
    throw InputError(explain(error));
  }
}

}  // namespace yoke
