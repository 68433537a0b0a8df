// `yoke plan`: what each rank would hold, and which GPUs that fits, by the engine's own arithmetic.
#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "runtime/base/table.h"
#include "runtime/cli/commands.h"
#include "runtime/cli/rank_count.h"
#include "runtime/engine/loading.h"
#include "runtime/engine/memory_plan.h"
#include "runtime/hub/hub.h"
#include "runtime/model/weights.h"

namespace yoke {
namespace {

std::string kv_rate(const Footprint& footprint) {
  const auto per_thousand = [](std::size_t page) {
    return fmt::format("{:.1f} MB", static_cast<double>(page) / kPageTokens / 1000);
  };
  const std::string growing = per_thousand(footprint.kv_page - footprint.windowed_kv_page);
  if (footprint.windowed_kv_page == 0) return growing;
  return fmt::format("{}, and {} within the window", growing, per_thousand(footprint.windowed_kv_page));
}

constexpr std::size_t kGigabyte = 1'000'000'000;
// Estimates of what is gone before the engine asks a GPU how much is free.
constexpr std::size_t kCudaContextBytes = std::size_t{640} << 20;
constexpr std::size_t kNcclBytes = std::size_t{384} << 20;

struct RankPlan {
  Shard shard;
  Footprint footprint;
};

struct Layout {
  int replicas;
  int replica_size;
  int stages;
};

struct Fit {
  std::size_t memory;
  std::optional<MemoryPlan> plan;
  std::string why_not;
};

std::string in_gb(std::size_t bytes) { return fmt::format("{:.2f} GB", static_cast<double>(bytes) / kGigabyte); }

std::string to_text(Range range) {
  if (range.size() == 0) return "none";
  return range.size() == 1 ? std::to_string(range.begin) : fmt::format("{}-{}", range.begin, range.end - 1);
}

bool has_weights(const std::filesystem::path& folder) {
  return std::ranges::any_of(std::filesystem::directory_iterator(folder),
                             [](const auto& entry) { return entry.path().extension() == ".safetensors"; });
}

std::int64_t cached_tokens(const MemoryPlan& plan) { return std::int64_t{plan.pages} * kPageTokens; }
std::int64_t window_tokens(const MemoryPlan& plan) { return std::int64_t{plan.window_pages} * kPageTokens; }

class Plan {
 public:
  Plan(const Settings& settings, const ModelConfig& config, const Checkpoint* checkpoint,
       const Speculation& speculation, Layout layout)
      : settings_(settings),
        layout_(layout),
        cuda_(settings.job.device != DeviceKind::cpu),
        dtype_(choose_dtype(settings.engine, config, cuda_)),
        limits_(step_limits(settings.engine, config, cuda_)),
        window_(longest_window(config)) {
    for (int rank = 0; rank < layout.replica_size; ++rank) {
      const Shard shard = plan_shard(config, rank, layout.replica_size, layout.stages, settings.engine.deterministic);
      const LocalShape shape =
          configured_shape(settings.engine, config, shard, dtype_, speculation.with_drafts(limits_));
      const Footprint own = checked_footprint(config, shard, shape, find_weights(config, shard, checkpoint), cuda_);
      ranks_.push_back({shard, speculation.with_draft_model(own, shard, limits_, cuda_)});
    }
    if (settings.gpu_memory) {
      fits_.push_back(fit(*settings.gpu_memory));
    } else if (cuda_) {
      for (const std::size_t gigabytes : {16, 24, 46, 80, 141}) fits_.push_back(fit(gigabytes * kGigabyte));
    }
  }

  [[nodiscard]] std::string text() const {
    const Shard& first = ranks_.front().shard;
    std::string text =
        fmt::format("Ranks: {} ({}tensor-parallel size {}, pipeline stages {}), in {}, for {} tokens\n\n", rank_count(),
                    layout_.replicas > 1 ? fmt::format("{} replicas, each with ", layout_.replicas) : "",
                    first.tensor_ranks, first.stages, name_of(dtype_), limits_.context);
    std::vector<std::vector<std::string>> rows{{"rank", "stage", "layers", "query heads", "KV heads", "FFN", "experts",
                                                "expert FFN", "vocabulary", "weights", "working memory",
                                                "KV per 1000 tokens"}};
    for (const auto& [shard, footprint] : ranks_) {
      rows.push_back({std::to_string(rows.size() - 1), std::to_string(shard.stage), to_text(shard.layers),
                      to_text(shard.query_heads), to_text(shard.kv_heads), to_text(shard.ffn), to_text(shard.experts),
                      to_text(shard.expert_ffn), to_text(shard.vocabulary), in_gb(footprint.weights),
                      in_gb(working_bytes(footprint)), kv_rate(footprint)});
    }
    if (first.expert_ffn.size() == 0) {
      const auto experts = std::ranges::find(rows[0], "experts") - rows[0].begin();
      for (auto& row : rows) row.erase(row.begin() + experts, row.begin() + experts + 2);
    }
    const auto add_heads = [&](const char* title, Range Shard::*heads) {
      const auto column = std::ranges::find(rows[0], "FFN") - rows[0].begin();
      for (std::size_t i = 0; i < rows.size(); ++i) {
        rows[i].insert(rows[i].begin() + column, i == 0 ? title : to_text(ranks_[i - 1].shard.*heads));
      }
    };
    const Shard& last = ranks_.back().shard;
    if (last.window_kv_heads != last.kv_heads) add_heads("with a window", &Shard::window_kv_heads);
    if (first.delta_value_heads.size() > 0) add_heads("linear heads", &Shard::delta_value_heads);
    text += format_table(rows);
    if (!fits_.empty()) text += '\n';
    for (const Fit& fit : fits_) text += verdict(fit);
    return text;
  }

  // On the card that gpu_memory gives.
  [[nodiscard]] const std::optional<MemoryPlan>& memory_plan() const { return fits_.front().plan; }

  // Ranges are [begin, end).
  [[nodiscard]] std::string json_lines(const Json& layouts) const {
    const auto pair = [](Range range) { return Json::array({range.begin, range.end}); };
    std::string lines;
    for (int rank = 0; rank < rank_count(); ++rank) {
      const auto& [shard, footprint] = ranks_[rank % layout_.replica_size];
      lines += dump_json({{"rank", rank},
                          {"replica", rank / layout_.replica_size},
                          {"stage", shard.stage},
                          {"layers", pair(shard.layers)},
                          {"query_heads", pair(shard.query_heads)},
                          {"kv_heads", pair(shard.kv_heads)},
                          {"window_kv_heads", pair(shard.window_kv_heads)},
                          {"linear_value_heads", pair(shard.delta_value_heads)},
                          {"ffn", pair(shard.ffn)},
                          {"experts", pair(shard.experts)},
                          {"expert_ffn", pair(shard.expert_ffn)},
                          {"vocabulary", pair(shard.vocabulary)},
                          {"weight_bytes", footprint.weights},
                          {"working_bytes", working_bytes(footprint)},
                          {"kv_bytes_per_token", footprint.kv_page / kPageTokens},
                          {"state_bytes", footprint.state_slot}});
      lines += '\n';
    }
    for (const Fit& fit : fits_) {
      Json record{{"gpu_memory", fit.memory}, {"fits", fit.plan.has_value()}};
      if (fit.plan) {
        record["max_model_len"] = fit.plan->context;
        record["kv_cache_tokens"] = cached_tokens(*fit.plan);
        if (fit.plan->window_pages > 0) record["window_cache_tokens"] = window_tokens(*fit.plan);
        record["max_num_seqs"] = fit.plan->sequences;
        if (fit.plan->state_slots > 0) record["state_slots"] = fit.plan->state_slots;
        record["used_bytes"] = most_used(*fit.plan);
      } else {
        record["reason"] = fit.why_not;
      }
      if (!layouts.is_null()) record["layouts"] = layouts;
      lines += dump_json(record) + '\n';
    }
    return lines;
  }

 private:
  [[nodiscard]] int rank_count() const { return layout_.replicas * layout_.replica_size; }
  [[nodiscard]] int ranks_on_device() const { return settings_.job.share_gpu || !cuda_ ? rank_count() : 1; }

  [[nodiscard]] std::size_t library_bytes() const {
    return cuda_ ? kCudaContextBytes + (layout_.replica_size > 1 ? kNcclBytes : 0) : 0;
  }

  [[nodiscard]] std::size_t working_bytes(const Footprint& footprint) const {
    return footprint.scratch + library_bytes();
  }

  // On the fullest device.
  [[nodiscard]] std::size_t most_used(const MemoryPlan& plan) const {
    std::size_t most = 0;
    for (const auto& [shard, footprint] : ranks_) {
      const std::size_t used = footprint.weights + working_bytes(footprint) + plan.cache_bytes(footprint);
      most = ranks_on_device() > 1 ? most + layout_.replicas * used : std::max(most, used);
    }
    return most;
  }

  [[nodiscard]] Fit fit(std::size_t memory) const {
    const std::size_t free = memory - std::min(memory, library_bytes() * ranks_on_device());
    std::vector<RankMemory> ranks;
    ranks.reserve(ranks_.size());
    for (const RankPlan& rank : ranks_) ranks.push_back({free, ranks_on_device(), rank.footprint});
    try {
      return {memory, plan_memory(ranks, settings_.engine, limits_, cuda_, window_)};
    } catch (const InputError& error) {
      return {memory, std::nullopt, error.what()};
    }
  }

  [[nodiscard]] std::string verdict(const Fit& fit) const {
    const std::string devices =
        fmt::format("On {} x {:.4g} GB", rank_count() / ranks_on_device(), static_cast<double>(fit.memory) / kGigabyte);
    if (!fit.plan) return fmt::format("{}: {}\n", devices, settings_.gpu_memory ? fit.why_not : "does not fit");
    const std::int64_t windowed = window_tokens(*fit.plan);
    return fmt::format(
        "{}: fits, {}with a context of {} tokens and a KV cache of {} tokens{}{}, using {} of each\n", devices,
        layout_.replicas > 1 ? "each replica " : "", fit.plan->context, cached_tokens(*fit.plan),
        windowed > 0 ? fmt::format(" ({} in layers with a window)", windowed) : "",
        fit.plan->state_slots > 0
            ? fmt::format(", {} recurrent states for {} sequences at once", fit.plan->state_slots, fit.plan->sequences)
            : "",
        in_gb(most_used(*fit.plan)));
  }

  const Settings& settings_;
  Layout layout_;
  bool cuda_;  // The plan is for other hosts, so this one's GPUs have no say.
  DType dtype_;
  StepLimits limits_;
  int window_;
  std::vector<RankPlan> ranks_;  // Of one replica.
  std::vector<Fit> fits_;
};

// Every way to use all the GPUs, from the most replicas to the fewest. Null unless there is such a choice.
Json layouts_that_fit(const Settings& settings, const ModelConfig& config, const Checkpoint* checkpoint,
                      const Speculation& speculation, int gpus) {
  if (!settings.gpu_memory || gpus == 1 || settings.job.device == DeviceKind::cpu || settings.job.share_gpu) return {};
  Json layouts = Json::array();
  for (int size = 1; size <= gpus; ++size) {
    for (int stages = 1; gpus % size == 0 && stages <= size; ++stages) {
      if (size % stages != 0) continue;
      try {
        const auto memory = Plan(settings, config, checkpoint, speculation, {gpus / size, size, stages}).memory_plan();
        if (!memory) continue;
        layouts.push_back({{"data_parallel_size", gpus / size},
                           {"tensor_parallel_size", size / stages},
                           {"pipeline_parallel_size", stages},
                           {"max_model_len", memory->context},
                           {"kv_cache_tokens", cached_tokens(*memory)}});
      } catch (const InputError&) {
        continue;  // The model cannot be split that way.
      }
    }
  }
  return layouts;
}

std::string layouts_text(const Json& layouts) {
  if (layouts.is_null()) return "";
  if (layouts.empty()) return "\nNo layout of these GPUs fits.\n";
  std::vector<std::vector<std::string>> rows{
      {"replicas (-dp)", "tensor ranks (-tp)", "stages (-pp)", "context", "KV cache of a replica"}};
  for (const Json& layout : layouts) {
    rows.emplace_back();
    for (const Json& figure : layout) rows.back().push_back(dump_json(figure));
  }
  return "\nLayouts of these GPUs that fit:\n" + format_table(rows);
}

}  // namespace

int run_plan(Job& job, const Settings& settings) {
  if (job.rank() != 0) return 0;
  const std::filesystem::path folder = resolve_model(settings.engine.model, ModelFiles::config, job.progress());
  ModelConfig config = read_model_config(folder);
  // Where the weights are at hand, their own types say which are quantized.
  std::unique_ptr<Checkpoint> checkpoint;
  try {
    if (!settings.engine.random_weights) checkpoint = std::make_unique<Checkpoint>(folder, config);
  } catch (const InputError& error) {
    // Not an error, as a download may be under way.
    if (has_weights(folder))
      log::warning("planning from config.json alone, as the weights would be refused: {}", error.what());
  }
  if (checkpoint) {
    for (const std::string& warning : checkpoint->warnings()) log::warning("{}", warning);
  }
  settle_quantization(settings.engine, checkpoint.get(), config);
  const Speculation speculation(job, settings.engine, config, ModelFiles::config);
  const int ranks = settings.ranks.value_or(job.size() > 1 ? job.size() : ranks_asked(settings.job));
  require_rank_count(settings.job, ranks, settings.ranks ? "--ranks" : "");
  const int replicas = count_replicas(settings.job, ranks);
  const Json layouts = layouts_that_fit(settings, config, checkpoint.get(), speculation, ranks);
  std::string result;
  try {
    const Plan plan(settings, config, checkpoint.get(), speculation,
                    {replicas, ranks / replicas, settings.job.pipeline_parallel_size});
    result = settings.json ? plan.json_lines(layouts) : plan.text();
  } catch (const InputError& error) {
    // Without any size the ranks are one replica, which is seldom meant where they are many.
    if (layouts.empty() || ranks_asked(settings.job) > 1) throw;
    const Json fit{{"gpu_memory", settings.gpu_memory.value_or(0)},
                   {"fits", false},
                   {"reason", error.what()},
                   {"layouts", layouts}};
    result = settings.json ? dump_json(fit) + '\n' : fmt::format("As one replica: {}\n", error.what());
  }
  print_result(settings.json ? result
                             : fmt::format("Model: {}\n{}{}", describe(config), result, layouts_text(layouts)));
  return 0;
}

}  // namespace yoke
