#pragma once
// The rules for a request's prompt and sampling settings.
#include "runtime/engine/engine.h"

namespace yoke {

// Throws InputError, which names the setting.
void check_request(const Prompt& prompt, const SamplingOptions& sampling, const ModelInfo& model, bool has_tokenizer);

// Gives unset values the model's own, and an unset seed a fresh one.
void fill_defaults(SamplingOptions& sampling, const ModelInfo& model);

}  // namespace yoke
