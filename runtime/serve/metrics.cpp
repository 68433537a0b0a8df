#include "runtime/serve/metrics.h"

#include <fmt/core.h>

namespace yoke {

void Metrics::observe_first_token(double seconds) {
  for (std::size_t i = 0; i < kFirstTokenBounds.size(); ++i) {
    if (seconds <= kFirstTokenBounds.at(i)) ++first_tokens_within_.at(i);
  }
  ++first_tokens_;
  first_token_seconds_ += seconds;
}

std::string Metrics::text(const EngineStats& stats, int kv_pages) const {
  std::string text;
  const auto declare = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP yoke_{0} {2}\n# TYPE yoke_{0} {1}\n", name, type, help);
  };
  const auto add = [&](std::string_view name, std::uint64_t value, std::string_view help) {
    declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
    text += fmt::format("yoke_{} {}\n", name, value);
  };
  add("sequences_running", stats.running, "Sequences in prefill or decoding.");
  add("sequences_waiting", stats.waiting, "Sequences in the queue.");
  add("kv_pages", kv_pages, "Pages in the KV cache.");
  add("kv_pages_used", stats.used_pages, "Pages that sequences hold.");
  add("steps_total", stats.steps, "Forward passes.");
  add("prompt_tokens_total", stats.prompt_tokens, "Prompt tokens, cached ones included.");
  add("cached_tokens_total", stats.cached_tokens, "Prompt tokens that the prefix cache supplied.");
  add("generated_tokens_total", stats.generated_tokens, "Generated tokens.");
  add("preemptions_total", stats.preemptions, "Sequences set back for want of KV pages.");
  add("cancellations_total", cancellations_, "Requests whose client left.");

  declare("responses_total", "counter", "Answers to API requests.");
  for (const auto& [status, count] : responses_) {
    text += fmt::format("yoke_responses_total{{status=\"{}\"}} {}\n", status, count);
  }

  constexpr std::string_view kName = "time_to_first_token_seconds";
  declare(kName, "histogram", "From a request's arrival to its first token.");
  for (std::size_t i = 0; i < kFirstTokenBounds.size(); ++i) {
    text += fmt::format("yoke_{}_bucket{{le=\"{}\"}} {}\n", kName, kFirstTokenBounds.at(i), first_tokens_within_.at(i));
  }
  return text + fmt::format("yoke_{0}_bucket{{le=\"+Inf\"}} {1}\nyoke_{0}_sum {2}\nyoke_{0}_count {1}\n", kName,
                            first_tokens_, first_token_seconds_);
}

}  // namespace yoke
