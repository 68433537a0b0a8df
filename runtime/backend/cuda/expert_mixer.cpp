#include "runtime/backend/cuda/expert_mixer.h"

namespace yoke::cuda {

ExpertMixer::ExpertMixer(const DeviceParts& parts, Projector& projector, Joiner* joiner, const LocalShape& shape,
                         const BufferBytes& bytes)
    : stream_(parts.stream),
      collectives_(parts.collectives),
      is_only_rank_(parts.tensor_ranks.size() == 1),
      invariant_(is_invariant(shape)),
      projector_(projector),
      joiner_(joiner),
      shape_(shape.experts),
      max_rows_(shape.limits.rows),
      logits_(allocate_device(bytes.per_expert)),
      counts_(stream_.allocate_zeroed(sizeof(int) * (shape_.held + 1) * kCounterStride)),
      assignments_(allocate_device(bytes.per_expert)),
      weights_(allocate_device(sizeof(float) * max_rows_ * shape_.per_token)),
      gated_(stream_.allocate_zeroed(bytes.expert_gated)),
      outputs_(allocate_device(bytes.expert_outputs)),
      branches_(stream_.allocate_zeroed(bytes.branches)),
      experts_read_(stream_.allocate_zeroed(sizeof(std::uint64_t))) {}

void ExpertMixer::mix(const ExpertLayer& layer, ProjectionInput input, const RowInfo* rows, NormArgs norm,
                      const DeferredNorm& deferred) {
  const SharedExpert& shared = layer.shared;
  if (shared.down == nullptr) {
    norm.update = deferred.squares != nullptr ? norm.normed.data : projector_.scratch();
    if (!run_routed(layer, input, rows, norm, deferred)) end_block(norm);
    return;
  }
  // The two outputs lie end to end, so that one all-reduce can sum both.
  const Rows update{branches_.get(), norm.normed.count, norm.normed.stride};
  const Rows beside = update.slice(update.count, update.count);
  norm.update = update.data;
  if (joiner_ != nullptr) {
    joiner_->join_update(joiner_->project(on_device(*shared.down), layer.shared_gated), beside);
  } else {
    projector_.project(on_device(*shared.down), {layer.shared_gated}, beside, false);
  }
  run_routed(layer, input, rows, norm, {});
  if (shared.output_norm != nullptr) {
    norm.branch_weights = {shared.experts_output_norm, shared.output_norm};
  } else {
    add_shared_expert(stream_.launch(), {beside, shared.gate, input.rows, input.norm}, update);
  }
  end_block(norm);
}

void ExpertMixer::end_block(const NormArgs& norm) {
  joiner_ != nullptr ? add_and_normalize(stream_.launch(), norm) : collectives_.reduce_and_normalize(norm);
}

bool ExpertMixer::run_routed(const ExpertLayer& layer, ProjectionInput input, const RowInfo* rows, const NormArgs& norm,
                             const DeferredNorm& deferred) {
  static_assert(kMaxDeferredRows <= kMaxStreamedTokens);
  const Routing& routing = layer.routing;
  const int tokens = input.rows.count, assignments = tokens * shape_.per_token;
  const Rows update{norm.update, tokens, norm.normed.stride};
  ProjectionInput router_input = input;
  if (routing.router_norm != nullptr) {
    const auto normed_into = [&](void* memory, const float* weight) {
      const Rows normed{memory, tokens, update.stride};
      add_and_normalize(stream_.launch(), {.accumulate = true,
                                           .residual = norm.residual,
                                           .weight = weight,
                                           .hidden = norm.hidden,
                                           .epsilon = input.norm.epsilon,
                                           .normed = normed});
      return ProjectionInput{normed};
    };
    // Neither holds anything yet.
    router_input = normed_into(outputs_.get(), routing.router_norm);
    input = normed_into(projector_.scratch(), routing.experts_norm);
  }
  const WeightBlock& router = on_device(*routing.router).blocks.at(0);
  const Splits logits =
      projector_.project_router(router, router_input, {logits_.get(), tokens, padded_width(shape_.count)});
  const Rows share = joiner_ != nullptr ? joiner_->own_update(tokens) : update;
  ExpertArgs args{.router = {.logits = logits,
                             .bias = router.weights.bias,
                             .rows = rows,
                             .experts = shape_.count,
                             .per_token = shape_.per_token,
                             .renormalize = routing.renormalize,
                             .scales = routing.expert_scales,
                             .first_held = shape_.first,
                             .held = shape_.held},
                  .assignments = {.counts = static_cast<int*>(counts_.get()),
                                  .of_expert = static_cast<int*>(assignments_.get()),
                                  .capacity = max_rows_,
                                  .turns = static_cast<int*>(counts_.get()) +
                                           static_cast<std::ptrdiff_t>(shape_.held) * kCounterStride,
                                  .weights = static_cast<float*>(weights_.get())},
                  .gate_up = layer.experts.gate_up,
                  .down = layer.experts.down,
                  .activation = layer.activation,
                  .input = input.rows,
                  .gated = {gated_.get(), assignments, padded_width(shape_.ffn)},
                  .outputs = {outputs_.get(), assignments, share.stride},
                  .update = share,
                  .experts_read = static_cast<decltype(ExpertArgs::experts_read)>(experts_read_.get()),
                  .invariant = invariant_};
  const auto join_channels = [&] {
    if (joiner_ != nullptr) args.gated = joiner_->join_expert_channels(args.gated);
  };
  bool normalizes = deferred.squares != nullptr;
  if (tokens <= kMaxStreamedTokens && (!invariant_ || stream_.features().wgmma)) {
    stream_gate_up(stream_.launch(), args, input.norm);
    join_channels();
    stream_down(stream_.launch(), args, deferred);
  } else {
    const int tile_tokens = expert_tile_tokens(tokens, shape_.per_token, shape_.count, stream_.features().wgmma);
    route(stream_.launch(), args);
    project_grouped(stream_.launch(), args, tile_tokens, true);
    join_channels();
    project_grouped(stream_.launch(), args, tile_tokens, false);
    normalizes = is_only_rank_ && norm.is_plain() && layer.shared.down == nullptr;
    combine_experts(stream_.launch(), args, norm, normalizes);
  }
  if (joiner_ == nullptr) return normalizes;
  if (layer.shared.down == nullptr) {
    joiner_->join_and_normalize({share, 1}, norm);
    return true;
  }
  joiner_->join_update({share, 1}, update);
  return false;
}

std::uint64_t ExpertMixer::experts_read() const {
  std::uint64_t count = 0;
  stream_.copy(&count, experts_read_.get(), sizeof(count));
  return count;
}

}  // namespace yoke::cuda
