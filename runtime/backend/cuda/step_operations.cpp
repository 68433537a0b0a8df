#include "runtime/backend/cuda/step_operations.h"

#include <algorithm>

#include "kernels/cuda/embed/embed.h"

namespace yoke::cuda {
namespace {

NormArgs norm_args(const Residual& residual) {
  return {.accumulate = true,
          .residual = static_cast<float*>(residual.values.data),
          .weight = residual.norm.weight,
          .hidden = residual.normed.columns,
          .epsilon = residual.norm.epsilon,
          .normed = rows_of(residual.normed),
          .update_scale = residual.norm.update_scale,
          .update_weight = residual.norm.update_weight,
          .residual_scale = residual.norm.residual_scale};
}

ProjectionInput input_of(const Residual& residual) {
  return {.rows = rows_of(residual.normed),
          .norm = {.squares = static_cast<Squares*>(residual.deferred_squares),
                   .hidden = residual.normed.columns,
                   .epsilon = residual.norm.epsilon}};
}

// The residual that a block which ends in `norm` will leave.
Residual followed_by(Residual residual, const Norm& norm) {
  residual.norm = norm;
  residual.deferred_squares = nullptr;
  return residual;
}

class StepOperations final : public Operations {
 public:
  StepOperations(const DeviceParts& parts, Workspace& work, const StepView& step)
      : stream_(parts.stream), collectives_(parts.collectives), ranks_(parts.tensor_ranks), work_(work), step_(step) {}

  Residual embed(const Matrix& table, const Norm& norm) override {
    const Residual result = first_residual(norm);
    const Weights& weights = on_device(table).blocks.at(0).weights;
    NormArgs args = norm_args(result);
    args.update = work_.projector.scratch();
    args.accumulate = false;
    // A table's padding rows are zero, like the rows of tokens that other ranks own.
    cuda::embed(stream_.launch(),
                {.rows = step_.whole.rows,
                 .drawn_tokens = work_.sampler.drawn_tokens(),
                 .table = {const_cast<void*>(weights.values), weights.rows, weights.columns},
                 .first_token = ranks_.rank() * vocabulary_shard(work_.shape.vocabulary, ranks_.size()),
                 .output = {args.update, step_.rows, args.normed.stride}});
    collectives_.reduce_and_normalize(args);
    return result;
  }

  Residual receive_from_previous_stage(const Norm& norm) override {
    const Residual result = first_residual(norm);
    collectives_.receive_from_previous_stage(result.values.data, result.values.bytes());
    add_and_normalize(stream_.launch(), norm_args(result));
    return result;
  }

  Queries project_qkv(const Matrix& weights, const Residual& input, const Rotary& rotary, KvCache cache) override {
    return attender(cache).project_qkv(on_device(weights), input_of(input), rotary, cache, step_);
  }

  Tensor attend(const Queries& queries, KvCache cache, const Softmax& softmax) override {
    return attender(cache).attend(queries, cache, softmax, step_);
  }

  Tensor mix_delta(const Matrix& weights, const Residual& input, const DeltaRule& rule, void* states) override {
    return work_.delta_mixer.mix(on_device(weights), input_of(input), rule, states, step_);
  }

  RequestedRows keep_requested_rows(const Residual& residual, Tensor attended) override {
    RequestedRows kept{.residual = residual, .attended = attended};
    // With more requests there is little to gain, and the scratch might not hold their float32 rows.
    if (2 * step_.requests > attended.rows) return kept;
    kept.attended.rows = kept.residual.values.rows = kept.residual.normed.rows = std::max(step_.requests, 1);
    kept.residual.requested_rows_only = true;
    if (step_.requests == 0) return kept;
    for (const Tensor& tensor : {kept.attended, kept.residual.values}) {
      const Rows rows{tensor.data, tensor.rows, tensor.stride() * static_cast<int>(size_of(tensor.dtype)) / 2};
      const Rows gathered{work_.projector.scratch(), rows.count, rows.stride};
      gather_requested_rows(stream_.launch(), step_.sample_requests, rows, gathered);
      gather_requested_rows(stream_.launch(), nullptr, gathered, rows);
    }
    return kept;
  }

  Tensor project_gated(const Matrix& weights, const Residual& input, Activation unit) override {
    const Tensor output = activation(work_.gated, input.normed.rows, work_.shape.ffn);
    work_.projector.project_gated(on_device(weights), input_of(input), unit, rows_of(output));
    return output;
  }

  Residual project_residual(const Matrix& weights, Tensor input, const Residual& residual, const Norm& norm) override {
    const DeviceMatrix& matrix = on_device(weights);
    Residual result = followed_by(residual, norm);
    NormArgs args = norm_args(result);
    if (can_defer(result) && matrix.blocks.size() == 1) {
      work_.projector.project_into_norm(matrix, rows_of(input), defer(result), args.normed);
      return result;
    }
    const Rows output{work_.projector.scratch(), input.rows, args.normed.stride};
    if (work_.joiner) {
      args.update = output.data;
      work_.joiner->join_and_normalize(work_.joiner->project(matrix, rows_of(input)), args);
      return result;
    }
    const Splits update = work_.projector.project(matrix, {rows_of(input)}, output, ranks_.size() == 1);
    args.update = update.first.data;
    args.splits = update.count;
    args.rounded_splits = update.rounded;
    collectives_.reduce_and_normalize(args);
    return result;
  }

  Residual mix_experts(const Experts& experts, const Routing& routing, const SharedExpert& shared,
                       Activation activation, const Residual& residual, const Norm& norm) override {
    Residual result = followed_by(residual, norm);
    const bool has_shared = shared.gate_up != nullptr;
    const ExpertLayer layer{dynamic_cast<const DeviceExperts&>(experts), routing, shared, activation,
                            has_shared ? rows_of(project_gated(*shared.gate_up, residual, activation)) : Rows{}};
    work_.mixer.mix(layer, input_of(residual), step_.whole.rows, norm_args(result),
                    !has_shared && can_defer(result) ? defer(result) : DeferredNorm{});
    return result;
  }

  StepOutput send_to_next_stage(const Residual& residual) override {
    collectives_.send_to_next_stage(residual.values.data, residual.values.bytes());
    return StepOutput::sent;
  }

  StepOutput sample(const Matrix& head, const Residual& residual, float logit_cap) override {
    if (step_.requests == 0) return StepOutput::sampled;
    if (residual.deferred_squares != nullptr) add_and_normalize(stream_.launch(), norm_args(residual));
    Rows requested = rows_of(residual.normed);
    if (!residual.requested_rows_only) {
      requested = {work_.requested_rows.get(), step_.requests, requested.stride};
      gather_requested_rows(stream_.launch(), step_.sample_requests, rows_of(residual.normed), requested);
    }
    work_.projector.project_float32(on_device(head), {requested}, work_.sampler.own_logits(step_));
    if (logit_cap != 0) cap_logits(stream_.launch(), work_.sampler.own_logits(step_), logit_cap);
    if (!step_.masked) work_.sampler.sample(step_);
    return StepOutput::sampled;
  }

 private:
  [[nodiscard]] Tensor activation(const DeviceMemory& memory, int rows, int columns) const {
    return {.data = memory.get(), .dtype = work_.shape.dtype, .rows = rows, .columns = columns};
  }

  [[nodiscard]] Attender& attender(KvCache cache) const {
    return cache.window > 0 && work_.window_attender ? *work_.window_attender : work_.attender;
  }

  [[nodiscard]] Residual first_residual(const Norm& norm) const {
    return {.values = {.data = work_.residual.get(), .rows = step_.rows, .columns = work_.shape.hidden},
            .normed = activation(work_.normed, step_.rows, work_.shape.hidden),
            .norm = norm};
  }

  [[nodiscard]] bool can_defer(const Residual& residual) const {
    return !is_invariant(work_.shape) && ranks_.size() == 1 && residual.normed.rows <= kMaxDeferredRows &&
           residual.normed.dtype == DType::bfloat16 && norm_args(residual).is_plain();
  }

  // Deferred norms take the step's two sets of zeros in turn, and each clears the other's.
  DeferredNorm defer(Residual& residual) {
    std::swap(squares_, next_squares_);
    residual.deferred_squares = squares_;
    return {.squares = squares_,
            .hidden = residual.normed.columns,
            .epsilon = residual.norm.epsilon,
            .next_squares = next_squares_,
            .residual = static_cast<float*>(residual.values.data),
            .weight = residual.norm.weight,
            .update_scale = residual.norm.update_scale};
  }

  Stream& stream_;
  Collectives& collectives_;
  Group& ranks_;
  Workspace& work_;
  const StepView& step_;
  Squares* squares_ = step_.zeros;
  Squares* next_squares_ = step_.zeros + kMaxDeferredRows;
};

}  // namespace

Workspace::Workspace(const DeviceParts& parts, const LocalShape& shape)
    : shape(shape),
      bytes(shape, parts.tensor_ranks.size()),
      steps(parts.stream, shape),
      projector(parts.device, parts.stream, shape, bytes),
      joiner(shape.joins ? std::make_unique<Joiner>(parts, projector, *shape.joins, bytes) : nullptr),
      attender(parts.stream, projector, shape, shape.heads),
      delta_mixer(parts.stream, projector, shape, bytes),
      mixer(parts, projector, joiner.get(), shape, bytes),
      sampler(parts, shape, bytes),
      residual(parts.stream.allocate_zeroed(bytes.residual)),
      normed(parts.stream.allocate_zeroed(bytes.normed)),
      gated(parts.stream.allocate_zeroed(bytes.gated)),
      requested_rows(allocate_device(size_of(shape.dtype) * shape.limits.sequences * padded_width(shape.hidden))) {
  if (is_invariant(shape)) parts.collectives.always_add_in_rank_order();
  if (shape.window_heads != shape.heads) window_attender.emplace(parts.stream, projector, shape, shape.window_heads);
}

StepOutput run_operations(const DeviceParts& parts, Workspace& work, const StepView& step, const Forward& forward) {
  parts.stream.set_dtype(work.shape.dtype);
  StepOperations operations(parts, work, step);
  return forward(operations);
}

}  // namespace yoke::cuda
