#include "runtime/engine/reply.h"

#include <algorithm>
#include <utility>

namespace yoke {

Reply::Reply(Request& request, const Tokenizer* tokenizer, std::span<const int> end_tokens)
    : listener_(std::move(request.listener)),
      stop_strings_(request.sampling.stop),
      stop_tokens_(request.sampling.stop_token_ids),
      wants_tokens_(request.sampling.max_tokens != 0) {
  if (!request.sampling.ignore_eos) stop_tokens_.insert(stop_tokens_.end(), end_tokens.begin(), end_tokens.end());
  if (tokenizer == nullptr) return;
  decoder_.emplace(*tokenizer, request.prompt.is_chat ? std::span<std::int32_t>() : request.prompt.tokens);
}

std::optional<Event> Reply::event_for(Outcome outcome) {
  if (outcome.from_prompt) {
    prompt_scores_.push_back(std::move(outcome.token));
    return std::nullopt;
  }
  Event event{.prompt_scores = std::move(prompt_scores_)};
  prompt_scores_.clear();
  if (!std::exchange(started_, true)) event.cached_tokens = outcome.cached_tokens;
  if (outcome.at_limit) event.finish = FinishReason::length;
  if (!wants_tokens_) return event;

  const std::int32_t token = outcome.token.token;
  event.token = std::move(outcome.token);
  const bool is_stop_token = std::ranges::find(stop_tokens_, token) != stop_tokens_.end();
  if (is_stop_token) event.finish = FinishReason::stop;
  if (!decoder_) return event;

  std::string piece = is_stop_token ? "" : decoder_->push(token);
  if (event.finish) piece += decoder_->finish();
  event.text = stop_strings_.push(piece);
  if (stop_strings_.found()) event.finish = FinishReason::stop;
  if (event.finish) event.text += stop_strings_.finish();
  return event;
}

void Reply::send(Event&& event) const {
  if (listener_) listener_(std::move(event));
}

}  // namespace yoke
