#include "runtime/engine/speculation/speculation.h"

#include <fmt/core.h>

#include <algorithm>

#include "kernels/noise.h"
#include "runtime/base/error.h"
#include "runtime/engine/loading.h"
#include "runtime/engine/speculation/ngram_drafter.h"
#include "runtime/model/transformer.h"

namespace yoke {
namespace {

constexpr int kMaxExtraRequests = 256;  // Each takes a row of logits.
constexpr int kShortestLookup = 2;
constexpr int kLongestLookup = 16;
// A draft model's token costs its share of the target's weights, but even a large model gets to prove itself.
constexpr float kLeastTokenPrice = 0.2F;
constexpr float kMostTokenPrice = 0.5F;

class BlindDrafter final : public Drafter {
 public:
  explicit BlindDrafter(int vocabulary) : vocabulary_(vocabulary) {}

  float chance(std::uint64_t /*id*/, const TokenRun& /*tokens*/) override { return 1; }
  std::vector<Draft> draft(std::span<const DraftOrder> orders) override {
    std::vector<Draft> drafts;
    for (const DraftOrder& order : orders) {
      std::ranges::generate(drafts.emplace_back(order.length), [&] { return random_bits(0, drawn_++) % vocabulary_; });
    }
    return drafts;
  }
  void forget(std::uint64_t /*id*/) override {}

 private:
  int vocabulary_;
  std::uint64_t drawn_ = 0;
};

void check_settings(const SpeculationOptions& options) {
  const DraftMethod method = options.method();
  if (options.asked_method == DraftMethod::none) return;  // So that a flag can switch off a config's speculation.
  if ((method == DraftMethod::draft_model) == options.model.empty()) {
    throw InputError(options.model.empty() ? "speculative_method draft_model needs speculative_model"
                                           : "speculative_model needs speculative_method draft_model");
  }
  if (method == DraftMethod::none && (options.tokens || options.lookup_min || options.lookup_max)) {
    throw InputError(fmt::format("{} needs a speculative_method", options.tokens       ? "num_speculative_tokens"
                                                                  : options.lookup_min ? "prompt_lookup_min"
                                                                                       : "prompt_lookup_max"));
  }
  if (method == DraftMethod::draft_model && (options.lookup_min || options.lookup_max))
    throw InputError(
        fmt::format("prompt_lookup_{} needs speculative_method ngram", options.lookup_min ? "min" : "max"));
  if (options.lookup_min.value_or(1) > options.lookup_max.value_or(kMaxLookup)) {
    throw InputError("prompt_lookup_min is more than prompt_lookup_max");
  }
}

void refuse_recurrent(const ModelConfig& config) {
  if (std::ranges::none_of(config.layers, &LayerConfig::delta)) return;
  throw InputError(fmt::format(
      "speculation (speculative_method) does not work with {}: a recurrent state cannot take back a rejected token",
      config.family));
}

// So that an error is not taken for the target's.
template <class Work>
auto about_draft_model(Work work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError(fmt::format("speculative_model: {}", error.what()));
  }
}

float bytes_read_for_a_token(const ModelConfig& config, const Footprint& footprint) {
  return static_cast<float>(footprint.weights_read_per_step +
                            footprint.expert * footprint.expert_layers * config.experts.per_token);
}

}  // namespace

Speculation::Speculation(Job& job, const EngineOptions& options, const ModelConfig& target, ModelFiles files)
    : options_(options), vocabulary_(target.vocabulary) {
  options_.quantization = "auto";
  const SpeculationOptions& asked = options.speculation;
  check_settings(asked);
  if (asked.method() != DraftMethod::none) refuse_recurrent(target);
  if (asked.method() != DraftMethod::draft_model) return;
  about_draft_model([&] {
    const std::filesystem::path folder = resolve_model(asked.model, files, job.progress());
    config_ = read_model_config(folder);
    refuse_recurrent(*config_);
    if (config_->vocabulary != target.vocabulary) {
      throw InputError(fmt::format("its vocabulary has {} tokens, and the model's has {}; they must be the same",
                                   config_->vocabulary, target.vocabulary));
    }
    if (files == ModelFiles::all) checkpoint_ = std::make_unique<Checkpoint>(folder, *config_);
    settle_quantization(options_, checkpoint_.get(), *config_);
  });
}

std::string Speculation::identity() const {
  const std::string model = checkpoint_ ? checkpoint_->identity(*config_)
                            : config_   ? config_identity(*config_)
                                        : "none";
  return fmt::format("{} tokens, model {}", options_.speculation.longest_draft(), model);
}

StepLimits Speculation::with_drafts(StepLimits limits) const {
  const int extra = std::min(limits.sequences * options_.speculation.longest_draft(), kMaxExtraRequests);
  limits.sequences = std::min(limits.sequences + extra, limits.rows);
  limits.short_rows = 1 + options_.speculation.longest_draft();
  return limits;
}

StepLimits Speculation::draft_limits(StepLimits limits) const {
  if (!options_.random_weights) limits.context = std::min(limits.context, config_->max_context);
  return with_drafts(limits);
}

Footprint Speculation::with_draft_model(Footprint target, const Shard& place, StepLimits limits, bool cuda) const {
  if (!config_) return target;
  if (place.stages > 1) {
    throw InputError("speculative_method draft_model does not work with pipeline_parallel_size above 1; ngram does");
  }
  const Footprint draft = about_draft_model([&] {
    const Shard shard = plan_shard(*config_, place.tensor_rank, place.tensor_ranks, 1);
    const LocalShape shape =
        configured_shape(options_, *config_, shard, choose_dtype(options_, *config_, cuda), draft_limits(limits));
    return checked_footprint(*config_, shard, shape, find_weights(*config_, shard, checkpoint_.get()), cuda);
  });
  target.weights += draft.weights;
  target.scratch += draft.scratch;
  target.kv_page += draft.kv_page;
  return target;
}

DraftPolicy Speculation::load(Job& job, const ModelInfo& target, const StepLimits& limits) {
  DraftPolicy policy{.longest = options_.speculation.longest_draft(),
                     .extra_requests = with_drafts(limits).sequences - limits.sequences,
                     .free_rows = job.on_cuda() ? 128 : 16,
                     .token_price = kLeastTokenPrice,
                     .step_price = job.on_cuda() ? 0.15F : 0};
  if (!config_) return policy;
  limits_ = draft_limits(limits);
  pages_ = target.kv_pages;
  about_draft_model([&] {
    const Shard shard = plan_shard(*config_, job.rank_in_replica(), job.replica_size(), 1);
    const LocalShape shape =
        configured_shape(options_, *config_, shard, choose_dtype(options_, *config_, job.on_cuda()), limits_);
    ShardSources sources = find_weights(*config_, shard, checkpoint_.get());
    const float share =
        bytes_read_for_a_token(*config_, checked_footprint(*config_, shard, shape, sources, job.on_cuda())) /
        bytes_read_for_a_token(target.config, target.footprint);
    policy.token_price = std::clamp(share, kLeastTokenPrice, kMostTokenPrice);
    transformer_ = load_transformer(job, *config_, shard, shape, std::move(sources), {pages_, pages_});
  });
  checkpoint_.reset();
  return policy;
}

std::unique_ptr<Drafter> Speculation::make_drafter(ModelDrafter::Run run) const {
  const SpeculationOptions& asked = options_.speculation;
  const int shortest = asked.lookup_min.value_or(std::min(kShortestLookup, asked.lookup_max.value_or(kMaxLookup)));
  switch (asked.method()) {
    case DraftMethod::ngram:
      return std::make_unique<NgramDrafter>(shortest, asked.lookup_max.value_or(std::max(shortest, kLongestLookup)));
    case DraftMethod::draft_model:
      return std::make_unique<ModelDrafter>(limits_, pages_, std::move(run));
    case DraftMethod::blind:
      return std::make_unique<BlindDrafter>(vocabulary_);
    case DraftMethod::none:
      break;
  }
  return nullptr;
}

}  // namespace yoke
