#include "runtime/batch/answer.h"

#include <fmt/compile.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/request/completion_reply.h"

namespace yoke {
namespace {

// As in printable_logprob(). It keeps a point or an exponent, so that readers see a float.
void write_number(fmt::memory_buffer& text, float logprob) {
  const float finite = std::max(kLeastPrintedLogprob, logprob);
  fmt::format_to(fmt::appender(text), FMT_COMPILE("{}{}"), finite, finite == std::trunc(finite) ? ".0" : "");
}

void token_id(fmt::memory_buffer& text, const ScoredToken& token) {
  fmt::format_to(fmt::appender(text), FMT_COMPILE("{}"), token.token);
}

void logprob(fmt::memory_buffer& text, const ScoredToken& token) { write_number(text, token.logprob); }

void alternatives(fmt::memory_buffer& text, const ScoredToken& token) {
  text.push_back('[');
  for (const TokenLogprob& top : token.top) {
    if (&top != token.top.data()) text.push_back(',');
    fmt::format_to(fmt::appender(text), FMT_COMPILE(R"({{"token_id":{},"logprob":)"), top.token);
    write_number(text, top.logprob);
    text.push_back('}');
  }
  text.push_back(']');
}

// Appends the member `key`, with one value a token. A prompt's list starts with null, since nothing predicts its first
// token. The device waits meanwhile, and a tree of Json values is slow to build.
void add_list(fmt::memory_buffer& text, std::string_view key, const std::vector<ScoredToken>& tokens,
              void (*write)(fmt::memory_buffer&, const ScoredToken&)) {
  const bool of_prompt = key.starts_with("prompt");
  fmt::format_to(fmt::appender(text), R"(,"{}":[{})", key, of_prompt ? "null" : "");
  for (const ScoredToken& token : tokens) {
    if (of_prompt || &token != tokens.data()) text.push_back(',');
    write(text, token);
  }
  text.push_back(']');
}

// Without the braces.
std::string members_of(const Json& object) {
  const std::string text = dump_json(object);
  return text.substr(1, text.size() - 2);
}

// One record for each choice.
class PlainAnswer final : public Answer {
 public:
  explicit PlainAnswer(RequestLine asked)
      : Answer(std::move(asked)), choices_(line().failure ? 0 : line().request.choices()) {}

  std::string records() override {
    if (choices_.empty()) return frame(error_members(line().failure.value().message), "");
    std::string text;
    for (std::size_t i = 0; i < choices_.size(); ++i) {
      text += frame(choices_[i].error.empty() ? reply_members(i) : error_members(choices_[i].error),
                    choices_.size() > 1 ? fmt::format(R"(,"index":{})", i) : "");
    }
    return text;
  }

 private:
  struct Choice {
    std::vector<ScoredToken> prompt_scores;
    std::vector<ScoredToken> tokens;
    std::string text;
    FinishReason finish = FinishReason::length;
    std::string error;
    std::optional<int> accepted_draft_tokens;
  };

  void take(Event&& event) override {
    Choice& choice = choices_[event.choice];
    if (!event.prompt_scores.empty()) choice.prompt_scores = std::move(event.prompt_scores);
    if (event.token) choice.tokens.push_back(std::move(*event.token));
    choice.text += event.text;
    if (event.finish) choice.finish = *event.finish;
    choice.error = std::move(event.error);
    choice.accepted_draft_tokens = event.accepted_draft_tokens;
  }

  [[nodiscard]] std::string frame(std::string_view members, std::string_view index) const {
    return fmt::format("{{\"id\":{}{}{},{}}}\n", line().id, index, line().columns, members);
  }

  [[nodiscard]] std::string error_members(std::string_view cause) const {
    return members_of({{"line", line().number}, {"error", fmt::format("line {}: {}", line().number, cause)}});
  }

  [[nodiscard]] std::string reply_members(std::size_t index) const {
    const CompletionRequest& request = line().request;
    const SamplingOptions& sampling = request.sampling;
    const PromptInput& input = request.prompts[index / request.n];
    const Choice& choice = choices_[index];
    ReplyParser parser(request.syntax, seed_of_request(sampling.seed.value_or(0), index));
    parser.push(choice.text);
    parser.finish();
    const ParsedReply& reply = parser.reply();

    Json record{{"text", (request.reply.echo ? input.text.value_or("") : "") + reply.content}};
    if (!reply.reasoning.empty() && request.reply.include_reasoning) record["reasoning_content"] = reply.reasoning;
    if (!reply.calls.empty()) record["tool_calls"] = tool_calls_json(reply.calls);
    record["prompt_token_ids"] = input.prompt.tokens;
    fmt::memory_buffer lists;
    add_list(lists, "token_ids", choice.tokens, token_id);
    add_list(lists, "logprobs", choice.tokens, logprob);
    if (sampling.top_logprobs > 0) add_list(lists, "top_logprobs", choice.tokens, alternatives);
    if (sampling.prompt_logprobs) add_list(lists, "prompt_logprobs", choice.prompt_scores, logprob);
    if (sampling.prompt_logprobs && sampling.top_logprobs > 0) {
      add_list(lists, "prompt_top_logprobs", choice.prompt_scores, alternatives);
    }
    const bool called = choice.finish == FinishReason::stop && parser.made_calls();
    Json ending{{"finish_reason", called ? "tool_calls" : name_of(choice.finish)}};
    if (choice.accepted_draft_tokens) ending["accepted_draft_tokens"] = *choice.accepted_draft_tokens;
    return fmt::format("{}{},{}", members_of(record), std::string_view(lists.data(), lists.size()), members_of(ending));
  }

  std::vector<Choice> choices_;
};

// One record, which holds the server's reply.
class OpenAiAnswer final : public Answer {
 public:
  OpenAiAnswer(RequestLine asked, const std::string& model, const Tokenizer* tokenizer)
      : Answer(std::move(asked)),
        reply_(line().failure ? nullptr : CompletionReply::make(line().request, model, tokenizer)) {}

  // OpenAI reports a refusal in the response and vLLM in `error`, so it stands in both.
  std::string records() override {
    const std::optional<Failure>& failed = line().failure;
    const Json error = failed ? Json{{"code", failed->code.empty() ? Json() : Json(failed->code)},
                                     {"message", fmt::format("line {}: {}", line().number, failed->message)}}
                              : Json();
    return fmt::format(R"({{"id":"batch_req_{0}","custom_id":{1}{2},)"
                       R"("response":{{"status_code":{3},"request_id":"req_{0}","body":{4}}},"error":{5}}})"
                       "\n",
                       line().index, line().id, line().columns, failed ? failed->status : 200,
                       failed ? failed->body(line().request.endpoint) : reply_->ending(), dump_json(error));
  }

 private:
  void take(Event&& event) override {
    if (!line().failure) reply_->add(event);
  }

  std::unique_ptr<CompletionReply> reply_;
};

// Each API has its own names for the counts. They are sums over the choices, so max_tokens may be the closer bound.
std::int64_t tokens_used(const Json& record, const SamplingOptions& sampling) {
  const Json* usage = &record;
  for (const char* key : {"response", "body", "usage"}) {
    if (usage != nullptr) usage = find_member(*usage, key);
  }
  const auto count = [&](const char* key) -> std::int64_t {
    const Json* tokens = usage != nullptr ? find_member(*usage, key) : nullptr;
    return tokens != nullptr && tokens->is_number_integer() ? tokens->get<int>() : 0;
  };
  const std::int64_t generated = count("completion_tokens") + count("output_tokens");
  return count("prompt_tokens") + count("input_tokens") + count("cache_read_input_tokens") +
         std::min<std::int64_t>(generated, sampling.max_tokens.value_or(kMaxContext));
}

std::int64_t tokens_listed(const Json& record) {
  std::int64_t tokens = 0;
  for (const char* key : {"prompt_token_ids", "token_ids"}) {
    if (const Json* ids = find_member(record, key)) tokens += std::ssize(*ids);
  }
  return tokens;
}

}  // namespace

std::unique_ptr<Answer> Answer::make(RequestLine line, const BatchOptions& options, const Tokenizer* tokenizer) {
  if (line.is_openai) return std::make_unique<OpenAiAnswer>(std::move(line), options.model_names.at(0), tokenizer);
  return std::make_unique<PlainAnswer>(std::move(line));
}

Answer::Answer(RequestLine line) : line_(std::move(line)), unfinished_(line_.failure ? 0 : line_.request.choices()) {}

void Answer::add(Event&& event) {
  has_begun_ = true;
  if (event.finish == FinishReason::cancelled || event.job_failed) return;
  if (event.finish) --unfinished_;
  if (event.finish == FinishReason::error && !line_.failure) line_.failure = {500, event.error};
  take(std::move(event));
}

StoredRecord inspect_record(const Json& record, const RequestLine& line) {
  // Before Yoke read OpenAI's format, such a line got a plain error record.
  const bool is_openai = line.is_openai && record.contains("custom_id");
  const std::string id = is_openai || !line.is_openai ? line.id : std::to_string(line.index);
  const auto stored_id = record.find(is_openai ? "custom_id" : "id");
  const bool is_choice = !is_openai && !line.failure && record.contains("index");
  const Json* error = find_member(record, "error");
  const Json* code = error != nullptr && error->is_object() ? find_member(*error, "code") : nullptr;
  const bool lacked_model = code != nullptr && *code == kModelNotFound;
  const bool lacks_model = line.failure && line.failure->code == kModelNotFound;
  return {.answers_line = stored_id != record.end() && dump_json(*stored_id) == id,
          .records_of_line = is_choice ? line.request.choices() : 1,
          .is_error = error != nullptr,
          .model_name_changed = lacks_model ? error == nullptr : lacked_model,
          .sequence_length = is_openai ? tokens_used(record, line.request.sampling) : tokens_listed(record)};
}

}  // namespace yoke
