#include "runtime/serve/openai_reply.h"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/text/stream_decoder.h"
#include "runtime/text/utf8.h"

namespace yoke {
namespace {

std::int64_t characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string_view bytes_of(const Tokenizer* tokenizer, std::int32_t token) {
  return tokenizer != nullptr ? tokenizer->token_bytes(token) : std::string_view();
}

// Distinct for distinct tokens, since it is also a key: part of a character is spelled out as OpenAI does it.
std::string token_name(const Tokenizer* tokenizer, std::int32_t token) {
  const std::string_view bytes = bytes_of(tokenizer, token);
  if (bytes.empty()) return fmt::format("token_id:{}", token);
  if (utf8::valid_prefix(bytes) == bytes.size()) return std::string(bytes);
  std::string name = "bytes:";
  for (const unsigned char byte : bytes) name += fmt::format("\\x{:02x}", byte);
  return name;
}

// A token's place in a choice's text. `scored` has no meaning for a prompt's first token, which nothing predicts.
struct PlacedToken {
  ScoredToken scored;
  std::int64_t offset;
  bool predicted = true;
};

// What a choice has produced and not yet reported.
struct Choice {
  std::string text;
  std::vector<PlacedToken> tokens;
  std::optional<FinishReason> finish;
  bool started = false;
  // The events' text lags while a stop string is possible, so offsets come from a decoder of their own.
  std::optional<StreamDecoder> decoder;
  std::int64_t offset = 0;
};

Json chat_logprobs(const std::vector<PlacedToken>& tokens, const Tokenizer* tokenizer) {
  const auto describe = [&](std::int32_t token, float logprob) {
    const std::string_view bytes = bytes_of(tokenizer, token);
    return Json{{"token", token_name(tokenizer, token)},
                {"logprob", printable_logprob(logprob)},
                {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
  };
  Json content = Json::array();
  for (const PlacedToken& placed : tokens) {
    Json entry = describe(placed.scored.token, placed.scored.logprob);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : placed.scored.top) top.push_back(describe(other.token, other.logprob));
    content.push_back(std::move(entry));
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

Json text_logprobs(const std::vector<PlacedToken>& tokens, const Tokenizer* tokenizer) {
  Json names = Json::array();
  Json logprobs = Json::array();
  Json tops = Json::array();
  Json offsets = Json::array();
  for (const auto& [scored, offset, predicted] : tokens) {
    names.push_back(token_name(tokenizer, scored.token));
    offsets.push_back(offset);
    logprobs.push_back(predicted ? Json(printable_logprob(scored.logprob)) : Json());
    Json& top = tops.emplace_back();
    if (!predicted) continue;
    for (const TokenLogprob& other : scored.top) {
      top.emplace(token_name(tokenizer, other.token), printable_logprob(other.logprob));
    }
    top.emplace(names.back().get<std::string>(), printable_logprob(scored.logprob));
  }
  return {{"tokens", std::move(names)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

}  // namespace

struct CompletionReply::Parts {
  CompletionRequest request;
  std::string model;
  const Tokenizer* tokenizer;
  std::string id = fmt::format("{}-{:08x}{:08x}{:08x}", request.is_chat ? "chatcmpl" : "cmpl", random_seed(),
                               random_seed(), random_seed());
  std::time_t created = std::time(nullptr);
  std::vector<Choice> choices = std::vector<Choice>(request.choices());
  int unfinished = request.choices();
  std::int64_t cached_tokens = 0;
  std::int64_t generated_tokens = 0;

  void place(Choice& choice, ScoredToken token, bool predicted = true) const {
    const std::int32_t token_id = token.token;
    if (request.logprobs) choice.tokens.push_back({std::move(token), choice.offset, predicted});
    if (choice.decoder) choice.offset += characters(choice.decoder->push(token_id));
  }

  void echo(Choice& choice, const PromptInput& input, const std::vector<ScoredToken>& scores) const {
    const std::vector<std::int32_t>& tokens = input.prompt.tokens;
    choice.text = input.text ? *input.text : tokenizer != nullptr ? tokenizer->decode(tokens, false) : "";
    if (!request.logprobs) return;
    if (tokenizer != nullptr) choice.decoder.emplace(*tokenizer, std::span<const std::int32_t>(), false);
    place(choice, {tokens.front(), 0}, false);
    for (const ScoredToken& token : scores) place(choice, token);
    // The tokenizer may have put a BOS in front, which the echoed text lacks.
    const std::int64_t length = characters(choice.text);
    const std::int64_t added = std::max<std::int64_t>(choice.offset - length, 0);
    for (PlacedToken& token : choice.tokens) token.offset = std::max<std::int64_t>(token.offset - added, 0);
    choice.offset = length;
  }

  void start(int index, const Event& event) {
    const PromptInput& input = request.prompts[index / request.n];
    Choice& choice = choices[index];
    if (index % request.n == 0) cached_tokens += event.cached_tokens;
    if (request.echo) echo(choice, input, event.prompt_scores);
    if (request.logprobs && !request.is_chat && tokenizer != nullptr) {
      choice.decoder.emplace(*tokenizer, input.prompt.tokens);
    }
  }

  // The official client's stream helper counts a choice's first logprobs twice unless this comes before them.
  [[nodiscard]] std::string role_chunk(int index) const {
    const Json choice{{"index", index},
                      {"delta", {{"role", "assistant"}, {"content", ""}}},
                      {"logprobs", nullptr},
                      {"finish_reason", nullptr}};
    return envelope(Json::array({choice}), nullptr);
  }

  Json report(int index) {
    Choice& choice = choices[index];
    Json object{{"index", index}};
    if (request.is_chat) {
      Json& message = object[request.stream ? "delta" : "message"];
      if (!request.stream) message["role"] = "assistant";
      message["content"] = std::exchange(choice.text, {});
    } else {
      object["text"] = std::exchange(choice.text, {});
    }
    object["logprobs"] =
        request.logprobs ? (request.is_chat ? chat_logprobs : text_logprobs)(choice.tokens, tokenizer) : Json();
    object["finish_reason"] = choice.finish ? Json(name_of(*choice.finish)) : Json();
    choice.tokens.clear();
    return object;
  }

  [[nodiscard]] Json usage() const {
    std::int64_t prompt_tokens = 0;
    for (const PromptInput& input : request.prompts) prompt_tokens += std::ssize(input.prompt.tokens);
    return {{"prompt_tokens", prompt_tokens},
            {"completion_tokens", generated_tokens},
            {"total_tokens", prompt_tokens + generated_tokens},
            {"prompt_tokens_details", {{"cached_tokens", cached_tokens}}}};
  }

  [[nodiscard]] std::string envelope(Json reported, Json usage) const {
    const char* chat_kind = request.stream ? "chat.completion.chunk" : "chat.completion";
    Json object{{"id", id},
                {"object", request.is_chat ? chat_kind : "text_completion"},
                {"created", created},
                {"model", model},
                {"choices", std::move(reported)}};
    if (!request.stream || request.stream_usage) object["usage"] = std::move(usage);
    return request.stream ? server_sent_event(dump_json(object)) : dump_json(object);
  }
};

CompletionReply::CompletionReply(CompletionRequest request, std::string model, const Tokenizer* tokenizer)
    : parts_(new Parts{std::move(request), std::move(model), tokenizer}) {}

CompletionReply::~CompletionReply() = default;

const CompletionRequest& CompletionReply::request() const { return parts_->request; }

std::string CompletionReply::add(int choice, const Event& event) {
  Parts& parts = *parts_;
  Choice& state = parts.choices[choice];
  const bool is_first = !std::exchange(state.started, true);
  if (is_first) parts.start(choice, event);
  if (event.token) {
    parts.place(state, *event.token);
    ++parts.generated_tokens;
  }
  state.text += event.text;
  state.finish = event.finish;
  if (event.finish) --parts.unfinished;
  if (!parts.request.stream) return "";
  const std::string opening = is_first && parts.request.is_chat ? parts.role_chunk(choice) : "";
  return opening + parts.envelope(Json::array({parts.report(choice)}), nullptr);
}

bool CompletionReply::finished() const { return parts_->unfinished == 0; }

std::string CompletionReply::ending() {
  Parts& parts = *parts_;
  const std::string frame = parts.envelope(Json::array(), parts.usage());
  if (parts.request.stream) return (parts.request.stream_usage ? frame : "") + server_sent_event("[DONE]");
  // The choices become text one by one, because a tree of them all takes several times the memory.
  constexpr std::string_view kOpening = R"("choices":[)";
  const std::size_t gap = frame.rfind(kOpening) + kOpening.size();
  std::string body = frame.substr(0, gap);
  for (int choice = 0; choice < parts.request.choices(); ++choice) {
    if (choice > 0) body += ',';
    body += dump_json(parts.report(choice));
  }
  body += frame.substr(gap);
  return body;
}

std::string error_body(int status, std::string_view message, std::string_view code, std::string_view param) {
  const auto or_null = [](std::string_view text) { return text.empty() ? Json() : Json(text); };
  const char* type = status >= 500 ? "server_error" : status == 429 ? "rate_limit_error" : "invalid_request_error";
  return dump_json(
      {{"error", {{"message", message}, {"type", type}, {"param", or_null(param)}, {"code", or_null(code)}}}});
}

}  // namespace yoke
