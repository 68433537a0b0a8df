#pragma once
// Turns the engine's events into OpenAI's response objects. Knows no transport.
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/serve/openai_request.h"

namespace yoke {

class CompletionReply {
 public:
  // `tokenizer` may be null, and must outlive the reply.
  CompletionReply(CompletionRequest request, std::string model, const Tokenizer* tokenizer);
  CompletionReply(const CompletionReply&) = delete;
  CompletionReply& operator=(const CompletionReply&) = delete;
  ~CompletionReply();

  [[nodiscard]] const CompletionRequest& request() const;

  // Choice i answers prompt i / n. For a stream, returns the server-sent event to send now; there is one a token.
  std::string add(int choice, const Event& event);
  [[nodiscard]] bool finished() const;
  // Once finished: a stream's closing events, or else the whole body.
  [[nodiscard]] std::string ending();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// `code` and `param` may be empty.
std::string error_body(int status, std::string_view message, std::string_view code = {}, std::string_view param = {});

inline std::string server_sent_event(std::string_view data) { return "data: " + std::string(data) + "\n\n"; }

}  // namespace yoke
