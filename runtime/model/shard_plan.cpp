#include "runtime/model/shard_plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>

#include "runtime/base/error.h"

namespace yoke {
namespace {

// Parts differ by one at most, and the earlier ones are the larger.
Range even_part(int count, int part, int parts) {
  const auto edge = [&](std::int64_t index) { return static_cast<int>(ceil_div<std::int64_t>(index * count, parts)); };
  return {edge(part), edge(part + 1)};
}

// Heads that read others in equal groups: query heads and KV heads, or DeltaNet's value heads and key heads.
struct HeadGroups {
  int heads;
  int groups;

  [[nodiscard]] int group_size() const { return heads / groups; }
  [[nodiscard]] Range groups_of(Range some) const { return some.blocks(group_size()); }

  // With one group, the rest of it is of no concern to a rank, and kernels see a plain even layout.
  [[nodiscard]] HeadLayout layout(Range some, int head_dim) const {
    const int read = groups_of(some).size();
    return {.query_heads = some.size(),
            .kv_heads = read,
            .head_dim = head_dim,
            .group_size = read == 1 ? some.size() : group_size(),
            .group_offset = read == 1 ? 0 : some.begin % group_size()};
  }
};

HeadGroups attention_groups(const ModelConfig& config, bool windowed) {
  return {config.query_heads, config.attention_of(windowed).kv_heads};
}

HeadGroups delta_groups(const ModelConfig& config) { return {config.delta.value_heads, config.delta.key_heads}; }

// Gives a rank whole groups or a part of one, so that it caches as few KV heads as can be.
Range heads_on_group_edges(HeadGroups all, int rank, int ranks) {
  const int size = all.group_size();
  if (ranks <= all.groups) return even_part(all.groups, rank, ranks).elements(size);
  const int group = rank * all.groups / ranks;
  const Range sharers = even_part(ranks, group, all.groups);
  const Range heads = even_part(size, rank - sharers.begin, sharers.size());
  return {group * size + heads.begin, group * size + heads.end};
}

// The busiest rank sets the pace, and a query head weighs as much as a KV head: two matrices each.
Range split_heads(HeadGroups all, int rank, int ranks) {
  const auto weight = [&](Range heads) { return heads.size() + all.groups_of(heads).size(); };
  int busiest_even = 0;
  int busiest_on_edges = 0;
  for (int other = 0; other < ranks; ++other) {
    busiest_even = std::max(busiest_even, weight(even_part(all.heads, other, ranks)));
    busiest_on_edges = std::max(busiest_on_edges, weight(heads_on_group_edges(all, other, ranks)));
  }
  return busiest_even < busiest_on_edges ? even_part(all.heads, rank, ranks) : heads_on_group_edges(all, rank, ranks);
}

DeltaHeads delta_heads(const ModelConfig& config, const Shard& shard) {
  if (config.delta.value_heads == 0) return {};
  const HeadLayout layout = delta_groups(config).layout(shard.delta_value_heads, 0);
  return {.key_heads = layout.kv_heads,
          .value_heads = layout.query_heads,
          .key_dim = config.delta.key_dim,
          .value_dim = config.delta.value_dim,
          .group_size = layout.group_size,
          .group_offset = layout.group_offset,
          .taps = config.delta.taps};
}

Range in_granules(int size, int granule, int rank, int ranks) {
  const Range granules = even_part(ceil_div(size, granule), rank, ranks);
  return {granules.begin * granule, std::min(granules.end * granule, size)};
}

// A cut inside an int4 group costs a copy of its scales and zero points.
int int4_group(const ModelConfig& config) {
  const auto& scheme = config.quantization;
  return scheme && scheme->weight_format() == WeightFormat::int4 ? std::max(scheme->group_size, 1) : 1;
}

// In granules, which are halved until every rank gets one.
Range share_of(int size, int granule, const Shard& shard) {
  if (size == 0) return {};
  while (ceil_div(size, granule) < shard.tensor_ranks) granule /= 2;
  return in_granules(size, granule, shard.tensor_rank, shard.tensor_ranks);
}

// Split by width, every rank has the same work whichever experts a token chooses. Narrow slices waste the kernels'
// tiles, and very uneven ones the memory of most ranks, so whole experts do better then, unless the ranks join.
void split_experts(const ModelConfig& config, Shard& shard) {
  constexpr int kNarrowestSlice = 128;
  constexpr double kMostExtraMemory = 1.25;
  const ExpertConfig& experts = config.experts;
  const int granule = std::lcm(64, int4_group(config));
  shard.experts = {0, experts.count};
  shard.expert_ffn = {0, experts.ffn};
  const auto largest_share = [&](int count) {
    return static_cast<double>(ceil_div(count, shard.tensor_ranks)) / count;
  };
  if (shard.joins()) {
    shard.expert_ffn = share_of(experts.ffn, 64, shard);
  } else if (experts.ffn / granule / shard.tensor_ranks * granule >= kNarrowestSlice &&
             largest_share(ceil_div(experts.ffn, granule)) <= kMostExtraMemory * largest_share(experts.count)) {
    shard.expert_ffn = in_granules(experts.ffn, granule, shard.tensor_rank, shard.tensor_ranks);
  } else {
    shard.experts = even_part(experts.count, shard.tensor_rank, shard.tensor_ranks);
  }
}

void check_mesh(const ModelConfig& config, int ranks, int stages, Determinism mode) {
  if (ranks < 1 || stages < 1 || ranks % stages != 0) {
    throw InputError(fmt::format("pipeline_parallel_size {} must divide the number of ranks, {}", stages, ranks));
  }
  if (stages > config.layer_count()) {
    throw InputError(
        fmt::format("pipeline_parallel_size {} exceeds the model's {} layers", stages, config.layer_count()));
  }
  const bool joins = mode == Determinism::ranks;
  for (const auto& [count, name] : {std::pair(config.query_heads, "query heads"),
                                    {config.ffn, "FFN channels"},
                                    {config.delta.value_heads, "linear value heads"},
                                    {joins ? config.hidden : 0, "hidden channels"},
                                    {joins ? config.experts.ffn : 0, "channels of an expert"}}) {
    if (count == 0 || ranks / stages <= count) continue;
    throw InputError(fmt::format(
        "{} tensor-parallel ranks exceed the model's {} {}; use fewer ranks or raise pipeline_parallel_size",
        ranks / stages, count, name));
  }
}

Joins joins_of(const ModelConfig& config, const Shard& shard) {
  const int head_dim = std::max(config.attention.head_dim, config.attention_of(true).head_dim);
  return {.hidden = edges_of(config, shard, &Shard::outputs),
          .expert_ffn = edges_of(config, shard, &Shard::expert_ffn),
          .own_hidden = shard.outputs.size(),
          .widest = std::max({config.hidden, config.ffn, config.query_heads * head_dim,
                              config.delta.value_heads * config.delta.value_dim})};
}

}  // namespace

Shard plan_shard(const ModelConfig& config, int rank, int ranks, int stages, Determinism mode) {
  check_mesh(config, ranks, stages, mode);
  const int tensor_ranks = ranks / stages;
  const int tensor_rank = rank % tensor_ranks;
  const int stage = rank / tensor_ranks;
  // Where the two kinds of layer differ, most have a window.
  const Range heads = split_heads(attention_groups(config, true), tensor_rank, tensor_ranks);
  const auto vocabulary_edge = [&](int index) {
    return std::min(index * vocabulary_shard(config.vocabulary, tensor_ranks), config.vocabulary);
  };
  Shard shard{.tensor_rank = tensor_rank,
              .tensor_ranks = tensor_ranks,
              .stage = stage,
              .stages = stages,
              // The last stage, which also samples, gets the fewest.
              .layers = even_part(config.layer_count(), stage, stages),
              .query_heads = heads,
              .kv_heads = attention_groups(config, false).groups_of(heads),
              .window_kv_heads = attention_groups(config, true).groups_of(heads),
              .vocabulary = {vocabulary_edge(tensor_rank), vocabulary_edge(tensor_rank + 1)},
              .deterministic = mode};
  // Where it costs neither padding nor a shared quantization group.
  shard.ffn = share_of(config.ffn, std::lcm(kRowAlignment, int4_group(config)), shard);
  shard.outputs = shard.joins() ? share_of(config.hidden, kRowAlignment, shard) : Range{0, config.hidden};
  split_experts(config, shard);
  if (config.delta.value_heads > 0) {
    shard.delta_value_heads = split_heads(delta_groups(config), tensor_rank, tensor_ranks);
    shard.delta_key_heads = delta_groups(config).groups_of(shard.delta_value_heads);
  }
  return shard;
}

Edges edges_of(const ModelConfig& config, const Shard& shard, const std::function<Range(const Shard&)>& part) {
  Edges edges{0};
  for (int rank = 0; rank < shard.tensor_ranks; ++rank)
    edges.push_back(part(plan_shard(config, rank, shard.tensor_ranks, 1, shard.deterministic)).end);
  return edges;
}

HeadLayout head_layout(const ModelConfig& config, const Shard& shard, bool windowed) {
  return attention_groups(config, windowed).layout(shard.query_heads, config.attention_of(windowed).head_dim);
}

LocalShape local_shape(const ModelConfig& config, const Shard& shard, DType dtype, const StepLimits& limits) {
  return {.dtype = dtype,
          .kv_dtype = dtype,
          .hidden = config.hidden,
          .heads = head_layout(config, shard),
          .window_heads = head_layout(config, shard, true),
          .gated_queries = config.gated_queries,
          .delta = delta_heads(config, shard),
          .ffn = shard.ffn.size(),
          .experts = {.count = config.experts.count,
                      .per_token = config.experts.per_token,
                      .first = shard.experts.begin,
                      .held = shard.experts.size(),
                      .ffn = shard.expert_ffn.size()},
          .vocabulary = config.vocabulary,
          .limits = limits,
          .quantized = config.quantization.has_value(),
          .deterministic = shard.deterministic,
          .joins = shard.joins() ? std::optional(joins_of(config, shard)) : std::nullopt};
}

}  // namespace yoke
