#pragma once
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/json.h"
#include "runtime/text/tokenizer.h"

namespace yoke {

// A model's Jinja chat template, rendered as transformers renders it. Immutable: any thread may use it.
class ChatTemplate {
 public:
  // `special_tokens` is an object such as {"bos_token": "<s>"}. The source is checked when it is first rendered,
  // so that a template that we cannot run does not stand in the way of raw prompts.
  ChatTemplate(std::string_view source, const Json& special_tokens);

  // From chat_template.jinja, else tokenizer_config.json. Empty where the folder has no template.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder);

  // `messages` is an array of objects with a "role". `variables` is null or an object of further template variables
  // (vLLM's chat_template_kwargs, such as enable_thinking); add_generation_prompt is true unless it is set there.
  // Throws InputError for bad messages, the template's own raise_exception, and features that are not implemented.
  [[nodiscard]] std::string render(const Json& messages, const Json* variables = nullptr) const;

  // The prompt's tokens. The template writes BOS where the model wants one, so the post-processor adds no second.
  [[nodiscard]] std::vector<std::int32_t> encode(const Tokenizer& tokenizer, const Json& messages,
                                                 const Json* variables = nullptr,
                                                 std::size_t token_limit = SIZE_MAX) const {
    return tokenizer.encode(render(messages, variables), false, token_limit);
  }

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace yoke
