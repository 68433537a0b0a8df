#include "runtime/engine/memory_plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <limits>

namespace yoke {
namespace {

// Host memory is shared with everything else on the machine.
constexpr std::int64_t kCpuCacheBytes = std::int64_t{2} << 30;
// A context that would have to shrink below this is of no use.
constexpr int kSmallestContext = 256;

// In the unit of `yoke plan`'s table.
std::string in_gb(double bytes) { return fmt::format("{:.2f} GB", bytes / 1e9); }

}  // namespace

MemoryPlan plan_memory(std::span<const RankMemory> ranks, const EngineOptions& options, int context, bool cuda) {
  const auto budget = [&](const RankMemory& rank) {
    return static_cast<double>(rank.free) * options.gpu_memory_utilization / rank.ranks_on_device;
  };
  const auto fixed = [&](const RankMemory& rank) {
    return static_cast<double>(rank.footprint.without_kv() + (cuda ? kCudaHeadroom : 0));
  };
  const auto pages_that_fit = [&](const RankMemory& rank) {
    return static_cast<std::int64_t>((budget(rank) - fixed(rank)) / static_cast<double>(rank.footprint.kv_page));
  };
  const auto tightest = std::ranges::min_element(ranks, {}, pages_that_fit);
  std::int64_t pages = pages_that_fit(*tightest);

  const int least_context = options.max_model_len ? context : std::min(context, kSmallestContext);
  const int least_pages = ceil_div(least_context, kPageTokens);
  if (pages < least_pages) {
    const double cache = least_pages * static_cast<double>(tightest->footprint.kv_page);
    throw InputError(fmt::format(
        "the model does not fit: rank {} needs {} ({} of weights, {} of KV cache for {} tokens, and working memory), "
        "and may use {} of the {} that is free. {}",
        tightest - ranks.begin(), in_gb(fixed(*tightest) + cache),
        in_gb(static_cast<double>(tightest->footprint.weights)), in_gb(cache), least_context, in_gb(budget(*tightest)),
        in_gb(static_cast<double>(tightest->free)),
        pages > 0 ? fmt::format("Lower max_model_len to {}, or raise gpu_memory_utilization", pages * kPageTokens)
                  : "Use more GPUs or an int4 checkpoint, raise gpu_memory_utilization, or lower "
                    "max_num_batched_tokens"));
  }

  const std::int64_t context_pages = ceil_div<std::int64_t>(context, kPageTokens);
  if (options.kv_cache_tokens) {
    pages = std::min(pages, ceil_div<std::int64_t>(*options.kv_cache_tokens, kPageTokens));
    if (options.max_model_len && pages < context_pages) {
      throw InputError(
          fmt::format("kv_cache_tokens ({}) is less than max_model_len ({})", *options.kv_cache_tokens, context));
    }
  } else if (!cuda && !options.prefill_first) {
    const std::int64_t modest = kCpuCacheBytes / static_cast<std::int64_t>(tightest->footprint.kv_page);
    pages = std::min(pages, std::max(context_pages, modest));
  }
  pages = std::min({pages, options.max_num_seqs * context_pages, std::int64_t{std::numeric_limits<int>::max()}});
  return {static_cast<int>(pages), static_cast<int>(std::min<std::int64_t>(context, pages * kPageTokens))};
}

}  // namespace yoke
