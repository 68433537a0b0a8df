#include "runtime/engine/sampling.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <random>

#include "runtime/text/utf8.h"

namespace yoke {
namespace {

// Below this, dividing a logit by the temperature may overflow, and the draw is as good as greedy.
constexpr float kLowestTemperature = 1e-5F;

// NaN is in no range.
template <class T>
void require_range(const char* name, T value, T low, T high) {
  if (value >= low && value <= high) return;
  if (high == std::numeric_limits<T>::max()) {
    throw InputError(fmt::format("{} must be {} or more, not {}", name, low, value));
  }
  throw InputError(fmt::format("{} must be from {} to {}, not {}", name, low, high, value));
}

void require_token(const char* where, std::int32_t token, const ModelInfo& model) {
  if (token >= 0 && token < model.config.vocabulary) return;
  throw InputError(fmt::format("{} has token id {}, but the model's ids run from 0 to {}", where, token,
                               model.config.vocabulary - 1));
}

void check_stop_strings(const std::vector<std::string>& stops, bool has_tokenizer) {
  if (!stops.empty() && !has_tokenizer) throw InputError("stop strings need a model with a tokenizer.json");
  require_range<std::size_t>("the number of stop strings", stops.size(), 0, kMaxStopStrings);
  for (const std::string& stop : stops) {
    require_range<std::size_t>("a stop string's size in bytes", stop.size(), 1, kMaxStopStringBytes);
    if (utf8::valid_prefix(stop) != stop.size()) throw InputError("a stop string is not valid UTF-8");
  }
}

}  // namespace

void check_request(const Prompt& prompt, const SamplingOptions& sampling, const ModelInfo& model, bool has_tokenizer) {
  constexpr int kMaxInt = std::numeric_limits<int>::max();
  require_range("max_tokens", sampling.max_tokens.value_or(0), 0, kMaxInt);
  require_range("temperature", sampling.temperature.value_or(0), 0.F, std::numeric_limits<float>::max());
  require_range("top_p", sampling.top_p.value_or(1), 0.F, 1.F);
  require_range("top_k", sampling.top_k.value_or(0), -1, kMaxInt);
  require_range("min_p", sampling.min_p.value_or(0), 0.F, 1.F);
  require_range("repetition_penalty", sampling.repetition_penalty.value_or(1), 0.01F, 100.F);
  require_range("presence_penalty", sampling.presence_penalty, -2.F, 2.F);
  require_range("frequency_penalty", sampling.frequency_penalty, -2.F, 2.F);
  require_range("top_logprobs", sampling.top_logprobs, 0, kMaxTopLogprobs);
  for (const auto& [token, bias] : sampling.logit_bias) {
    require_token("logit_bias", token, model);
    require_range("a logit_bias", bias, -100.F, 100.F);
  }
  require_range<std::size_t>("the number of stop_token_ids", sampling.stop_token_ids.size(), 0, 1024);
  for (const std::int32_t token : sampling.stop_token_ids) require_token("stop_token_ids", token, model);
  check_stop_strings(sampling.stop, has_tokenizer);

  if (prompt.tokens.empty()) throw InputError("the prompt is empty");
  if (std::ssize(prompt.tokens) + (sampling.max_tokens == 0 ? 0 : 1) > model.max_model_len) {
    throw InputError(fmt::format("the prompt has {} tokens, which leaves no room in a context of {} (max_model_len)",
                                 prompt.tokens.size(), model.max_model_len));
  }
  for (const std::int32_t token : prompt.tokens) require_token("the prompt", token, model);
}

void fill_defaults(SamplingOptions& sampling, const ModelInfo& model) {
  const auto fill = [](auto& value, const auto& fallback) { value = value ? value : fallback; };
  fill(sampling.max_tokens, model.defaults.max_tokens);
  fill(sampling.temperature, model.defaults.temperature);
  fill(sampling.top_p, model.defaults.top_p);
  fill(sampling.top_k, model.defaults.top_k);
  fill(sampling.min_p, model.defaults.min_p);
  fill(sampling.repetition_penalty, model.defaults.repetition_penalty);
  if (!sampling.seed) {
    std::random_device entropy;
    sampling.seed = std::uniform_int_distribution<std::uint64_t>()(entropy);
  }
  // top_p = 0 keeps the likeliest token alone.
  if (sampling.temperature.value_or(1) < kLowestTemperature || sampling.top_p == 0.F) {
    sampling.temperature = 0;
    sampling.top_p = 1;
  }
  sampling.top_logprobs = std::min(sampling.top_logprobs, model.config.vocabulary);
}

}  // namespace yoke
