#include "runtime/engine/loading.h"

#include <algorithm>
#include <future>

#include "runtime/backend/cuda_limits.h"
#include "runtime/comm/gather.h"
#include "runtime/comm/watchdog.h"
#include "runtime/devices/choice.h"
#include "runtime/engine/copy_check.h"
#include "runtime/engine/memory_plan.h"
#include "runtime/model/checkpoint.h"
#include "runtime/model/transformer.h"

namespace yoke {
namespace {

std::vector<Fact> facts_of(const EngineOptions& options, const ModelInfo& info, const Speculation& speculation) {
  const auto text = [](std::optional<int> value) { return value ? std::to_string(*value) : "unset"; };
  return {{"checkpoint", info.identity},
          {"speculation", speculation.identity()},
          {"dtype", options.dtype ? name_of(*options.dtype) : "auto"},
          {"quantization", options.quantization},
          {"kv_cache_dtype", options.kv_cache_dtype ? name_of(*options.kv_cache_dtype) : "auto"},
          {"random_weights", fmt::format("{}", options.random_weights)},
          {"max_model_len", text(options.max_model_len)},
          {"gpu_memory_utilization", fmt::format("{}", options.gpu_memory_utilization)},
          {"max_num_seqs", text(options.max_num_seqs)},
          {"max_num_batched_tokens", text(options.max_num_batched_tokens)},
          {"enable_prefix_caching", fmt::format("{}", options.enable_prefix_caching)},
          {"deterministic", name_of(options.deterministic)},
          {"kv_cache_tokens", text(options.kv_cache_tokens)}};
}

int wanted_context(const EngineOptions& options, const ModelConfig& config) {
  if (!options.max_model_len) return std::min(config.max_context, kMaxContext);
  if (*options.max_model_len > config.max_context && !options.random_weights) {
    throw InputError(fmt::format("max_model_len is {}, but the model was made for at most {} positions",
                                 *options.max_model_len, config.max_context));
  }
  return *options.max_model_len;
}

MemoryPlan agree_on_memory(Job& job, const EngineOptions& options, const Footprint& footprint, const StepLimits& limits,
                           int window) {
  Group& world = job.mesh().world;  // One plan for all replicas: a request must fit on any of them or on none.
  world.barrier();                  // Ranks that share a device have all started on it.
  const RankMemory mine{job.backend().free_memory(), job.device().ranks_on_device, footprint};
  const MemoryPlan plan = plan_memory(gather_values(world, mine), options, limits, job.on_cuda(), window);
  if (plan.context < limits.context) {
    log::info("max_model_len is {} rather than the model's {}: that is all the KV cache holds", plan.context,
              limits.context);
  }
  if (plan.sequences < limits.sequences) {
    log::info("{} sequences run at once rather than {}: there is room for {} recurrent states, saved ones included",
              plan.sequences, limits.sequences, plan.state_slots);
  }
  return plan;
}

}  // namespace

void settle_quantization(const EngineOptions& options, const Checkpoint* checkpoint, ModelConfig& config) {
  if (checkpoint != nullptr && !checkpoint->quantized()) config.quantization.reset();
  const std::string& asked = options.quantization;
  std::optional<Quantization>& scheme = config.quantization;
  if (asked == "fp8" && !scheme) scheme = {.format = Quantization::Format::fp8, .while_loading = true};
  if (asked == "auto" || (scheme && scheme->answers_to(asked))) return;
  throw InputError(
      fmt::format("quantization is {}, but the checkpoint is {}. Leave it unset to run the checkpoint as it "
                  "is: the only conversion is from dense weights to fp8",
                  asked, scheme ? scheme->name() : "dense"));
}

DType choose_dtype(const EngineOptions& options, const ModelConfig& config, bool cuda) {
  const DType dtype = options.dtype.value_or(config.dtype);
  if (!cuda || dtype != DType::float32) return dtype;
  if (options.dtype) throw InputError("dtype float32 runs only on the CPU: use bfloat16 or float16, or --device cpu");
  log::info("the checkpoint is float32, and runs as bfloat16 on the GPU");
  return DType::bfloat16;
}

StepLimits step_limits(const EngineOptions& options, const ModelConfig& config, bool cuda) {
  const int rows = options.step_rows(cuda, std::ranges::any_of(config.layers, &LayerConfig::experts));
  return {.rows = rows, .sequences = std::min(options.max_num_seqs, rows), .context = wanted_context(options, config)};
}

LocalShape configured_shape(const EngineOptions& options, const ModelConfig& config, const Shard& shard, DType dtype,
                            const StepLimits& limits) {
  LocalShape shape = local_shape(config, shard, dtype, limits);
  shape.kv_dtype = options.kv_cache_dtype.value_or(dtype);
  return shape;
}

Footprint checked_footprint(const ModelConfig& config, const Shard& shard, const LocalShape& shape,
                            const ShardSources& sources, bool cuda) {
  if (!cuda) return footprint(config, shard, shape, sources, cpu_sizes());
  cuda::check_limits(shape);
  const bool act_order = config.quantization && config.quantization->reordered;
  for (int i = 0; i < shard.layers.size(); ++i) {
    for (const auto& [role, source] : sources.layers[i]) {
      if (const auto* experts = std::get_if<std::vector<ExpertSource>>(&source))
        cuda::check_limits(*experts, shard.layers.begin + i, shard.experts.begin, act_order);
    }
  }
  return footprint(config, shard, shape, sources, cuda_sizes());
}

Transformer* load_transformer(Job& job, const ModelConfig& config, const Shard& shard, const LocalShape& shape,
                              ShardSources sources, const CachePages& pages) {
  const std::shared_ptr<Executor> executor = job.backend().make_executor(shape);
  job.keep(executor);
  const auto model =
      std::make_shared<Transformer>(config, shard, shape, std::move(sources), pages, job.backend(), *executor);
  job.keep(model);
  return model.get();
}

LoadedModel load_model(Job& job, const EngineOptions& options, const std::filesystem::path& folder) {
  ModelInfo info{.folder = folder, .config = read_model_config(folder), .defaults = read_generation_defaults(folder)};
  const int stages = job.options().pipeline_parallel_size;

  const auto checkpoint = options.random_weights ? nullptr : std::make_unique<Checkpoint>(folder, info.config);
  if (checkpoint && job.rank() == 0) {
    for (const std::string& warning : checkpoint->warnings()) log::warning("{}", warning);
  }
  settle_quantization(options, checkpoint.get(), info.config);
  auto speculation = std::make_unique<Speculation>(job, options, info.config,
                                                   options.random_weights ? ModelFiles::config : ModelFiles::all);
  const Shard shard = plan_shard(info.config, job.rank_in_replica(), job.replica_size(), stages, options.deterministic);
  // With thousands of experts, or a tied head to compare, this takes about as long as a GPU takes to start.
  auto finding = std::async(std::launch::async, [&] { return find_weights(info.config, shard, checkpoint.get()); });
  info.identity = checkpoint ? checkpoint->identity(info.config) : config_identity(info.config);

  Device& device = job.start_backend(facts_of(options, info, *speculation));
  job.watchdog().enter(Phase::load);
  std::optional<CopyCheck> copies;
  if (checkpoint) copies.emplace(job, folder);
  info.device_name = device.name();
  info.dtype = choose_dtype(options, info.config, job.on_cuda());
  StepLimits limits = step_limits(options, info.config, job.on_cuda());
  ShardSources sources = finding.get();
  LocalShape shape = configured_shape(options, info.config, shard, info.dtype, speculation->with_drafts(limits));
  info.footprint = checked_footprint(info.config, shard, shape, sources, job.on_cuda());
  const int window = longest_window(info.config);
  const Footprint both = speculation->with_draft_model(info.footprint, shard, limits, job.on_cuda());
  const MemoryPlan memory = agree_on_memory(job, options, both, limits, window);
  info.max_model_len = limits.context = memory.context;
  info.max_sequences = limits.sequences = memory.sequences;
  info.kv_pages = memory.pages;
  info.longest_draft = options.speculation.longest_draft();

  shape.limits = speculation->with_drafts(limits);
  Transformer* model = load_transformer(job, info.config, shard, shape, std::move(sources),
                                        {memory.pages, memory.pages_with_window(), memory.state_slots});
  const DraftPolicy drafts = speculation->load(job, info, limits);
  if (copies) info.weight_digest = copies->finish();
  return {std::move(info),
          {.limits = limits,
           .pages = memory.pages,
           .window_pages = memory.window_pages,
           .window = window,
           .state_slots = memory.state_slots,
           .prefix_caching = options.enable_prefix_caching,
           .stages = stages,
           .run_ahead = options.run_ahead.value_or(job.on_cuda()),
           .prefill_first = options.prefill_first,
           .row_multiple = options.offline && job.on_cuda() ? cuda::kRowMultiple : 1,
           .drafts = drafts},
          model,
          std::move(speculation)};
}

}  // namespace yoke
