#pragma once
#include <cstdint>
#include <filesystem>
#include <string>

#include "runtime/base/progress.h"

namespace yoke {

enum class ModelFiles : std::uint8_t {
  config,      // config.json alone, for `yoke plan` and benchmarks.
  no_weights,  // Also the tokenizer, chat template and generation settings, for random weights.
  all,
};

// The local folder for a `model` setting: a folder as it is, or a hub id ("owner/name" or "owner/name@revision"),
// downloaded into the Hugging Face cache as far as it is not there yet. Every rank may call this at once: one process
// per cache downloads, and the others wait. A cached model needs no network.
// Throws InputError for a model that does not exist or is not accessible, and RunError for network and disk failures.
std::filesystem::path resolve_model(const std::string& model, ModelFiles wanted, Progress& progress);

}  // namespace yoke
