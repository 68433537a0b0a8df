#include "runtime/engine/penalties.h"

namespace yoke {

Penalties::Penalties(const SamplingOptions& sampling, std::span<const std::int32_t> prompt)
    : repetition_(sampling.repetition_penalty.value_or(1)),
      presence_(sampling.presence_penalty),
      frequency_(sampling.frequency_penalty) {
  for (const auto& [token, bias] : sampling.logit_bias) {
    Entry& biased = entry(token);
    edits_[biased.edit].bias = biased.user_bias = bias;
  }
  if (repetition_ == 1) return;
  for (const std::int32_t token : prompt) {
    const std::size_t edit = entry(token).edit;
    edits_[edit].repetition = repetition_;
  }
}

void Penalties::count_output(std::int32_t token) {
  if (!depend_on_output()) return;
  Entry& seen = entry(token);
  ++seen.outputs;
  edits_[seen.edit] = {token, repetition_, seen.user_bias - presence_ - frequency_ * static_cast<float>(seen.outputs)};
}

Penalties::Entry& Penalties::entry(std::int32_t token) {
  const auto [place, is_new] = entries_.try_emplace(token, Entry{edits_.size()});
  if (is_new) edits_.push_back({token, 1, 0});
  return place->second;
}

}  // namespace yoke
