#pragma once
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/request.h"
#include "runtime/engine/scheduler.h"
#include "runtime/engine/stop_strings.h"
#include "runtime/text/stream_decoder.h"

namespace yoke {

// Turns one request's tokens into its events, and decides when it has stopped.
class Reply {
 public:
  // Takes the request's listener. A null `tokenizer` gives no text.
  Reply(Request& request, const Tokenizer* tokenizer, std::span<const int> end_tokens);

  // Empty for a prompt score, which waits for the first event.
  std::optional<Event> event_for(Outcome outcome);
  void send(Event&& event) const;

 private:
  Listener listener_;
  std::optional<StreamDecoder> decoder_;
  StopStrings stop_strings_;
  std::vector<std::int32_t> stop_tokens_;
  std::vector<ScoredToken> prompt_scores_;
  bool wants_tokens_;
  bool started_ = false;
};

}  // namespace yoke
