#pragma once
#include "runtime/model/config.h"
#include "runtime/model/config_fields.h"

namespace yoke {

// Sets config.rope and config.max_context from either layout of config.json. Needs config.head_dim.
void read_rope(const ConfigFields& fields, int default_positions, ModelConfig& config);

}  // namespace yoke
