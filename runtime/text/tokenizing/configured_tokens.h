#pragma once
#include <filesystem>

#include "runtime/base/json.h"

namespace yoke::tokenizing {

// Merges the added tokens of a tokenizer_config.json, if it exists, into `description`, a tokenizer.json. As in
// transformers, the config may add tokens and has the last word on their options. Throws InputError.
void add_configured_tokens(const std::filesystem::path& config_file, Json& description);

}  // namespace yoke::tokenizing
