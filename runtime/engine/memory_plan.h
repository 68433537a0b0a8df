#pragma once
// Sizes the KV cache and the context from what each rank has free. A pure function.
#include <cstddef>
#include <span>

#include "runtime/engine/engine.h"

namespace yoke {

// Left on a GPU for graphs, and for library kernels that load at first use.
inline constexpr std::size_t kCudaHeadroom = std::size_t{512} << 20;

struct RankMemory {
  std::size_t free;  // On its device, before any rank has loaded.
  int ranks_on_device;
  Footprint footprint;
};

struct MemoryPlan {
  int pages;
  int context;
};

// `context` is max_model_len where that is set, and otherwise the model's, which may shrink.
// Throws an InputError that says what the tightest rank needs, what it has, and which settings help.
MemoryPlan plan_memory(std::span<const RankMemory> ranks, const EngineOptions& options, int context, bool cuda);

}  // namespace yoke
