#include "runtime/backend/cpu/executor.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <optional>
#include <utility>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/delta.h"
#include "kernels/cpu/exact_sum.h"
#include "kernels/cpu/norm.h"
#include "kernels/cpu/rope.h"
#include "kernels/cpu/route.h"
#include "kernels/cpu/sample.h"
#include "kernels/cpu/sigmoid.h"
#include "runtime/backend/cpu/join.h"
#include "runtime/backend/cpu/matrix.h"
#include "runtime/backend/cpu/workspace.h"

namespace yoke::cpu {
namespace {

Rows rows_of(const Tensor& tensor) { return {static_cast<float*>(tensor.data), tensor.stride()}; }
// Rows that lie end to end in `tensor`'s memory.
Rows packed_in(const Tensor& tensor, int width) { return {static_cast<float*>(tensor.data), width}; }
Tensor first_rows(const Tensor& tensor, int rows) { return {tensor.data, tensor.dtype, rows, tensor.columns}; }
std::span<std::byte> bytes_of(const Tensor& tensor) { return {static_cast<std::byte*>(tensor.data), tensor.bytes()}; }
const PanelMatrix& panels_of(const Matrix& matrix) { return static_cast<const PanelMatrix&>(matrix); }

// [rows, columns] in a buffer that other widths use too, so its padding needs clearing.
Tensor shaped(const Tensor& buffer, int rows, int columns) {
  const Tensor tensor{buffer.data, buffer.dtype, rows, columns};
  for (int row = 0; row < rows; ++row) std::fill(rows_of(tensor)[row] + columns, rows_of(tensor)[row + 1], 0.0F);
  return tensor;
}

void add_scaled(const float* row, float scale, int columns, float* sum) {
  for (int i = 0; i < columns; ++i) sum[i] += scale * row[i];
}

struct HeadRun {
  int first;
  int count;
  int kv_head;
};

// Runs of at most `longest` query heads that read one KV head.
std::vector<HeadRun> head_runs(const HeadLayout& heads, int longest) {
  std::vector<HeadRun> runs;
  for (int h = 0; h < heads.query_heads; ++h) {
    const int kv_head = (h + heads.group_offset) / heads.group_size;
    if (h == 0 || runs.back().kv_head != kv_head || runs.back().count == longest) runs.push_back({h, 0, kv_head});
    ++runs.back().count;
  }
  return runs;
}

class Step final : public Operations {
 public:
  // `previous` are the samples of the step before, for the plan's pending tokens.
  Step(const StepPlan& plan, std::span<const Sample> previous, const Workspace& workspace, const Mesh& mesh,
       ThreadPool& pool)
      : plan_(plan), previous_(previous), memory_(workspace), mesh_(mesh), pool_(pool) {
    for (const SequenceSpan& sequence : plan.sequences) {
      for (int i = sequence.rows; i > 0; --i) tokens_.push_back({sequence.context - i, sequence.first_page});
    }
  }

  Residual embed(const Matrix& table, const Norm& norm) override {
    const Tensor values = whole_residual();
    const Rows update = packed_in(memory_.products, shape_.hidden);
    for_each_row(values.rows, [&](int row) {
      int token = plan_.tokens[row];
      if (token < 0) token = previous_[pending_token(token)].chosen.token;
      token -= mesh_.tensor.rank() * memory_.shard;
      if (token >= 0 && token < panels_of(table).outputs()) {
        panels_of(table).copy_row(token, update[row]);
      } else {
        std::fill_n(update[row], shape_.hidden, 0.0F);
      }
      std::fill_n(rows_of(values)[row], shape_.hidden, 0.0F);
    });
    sum_over_ranks(update, values.rows);
    return add_update(update, {.values = values}, norm);
  }

  Residual receive_from_previous_stage(const Norm& norm) override {
    const Tensor values = whole_residual();
    mesh_.pipeline.receive(bytes_of(values), mesh_.pipeline.rank() - 1);
    const Residual residual{values, first_rows(memory_.normed, values.rows), norm};
    for_each_row(values.rows, [&](int row) { normalize(residual, row); });
    return residual;
  }

  Queries project_qkv(const Matrix& weights, const Residual& input, const Rotary& rotary, KvCache cache) override {
    const Rows qkv = project(weights, input.normed);
    const int rows = input.normed.rows;
    const int width = cache.heads.query_heads * cache.heads.head_dim;
    const Queries queries{shaped(memory_.queries, rows, width),
                          rotary.gated ? shaped(memory_.gates, rows, width) : Tensor{}};
    for_each_row(rows, [&](int row) {
      rotate_and_cache({qkv[row], tokens_[row].position, rotary.frequencies, rotary.rotated, rotary.scale,
                        rotary.query_norm, rotary.key_norm, rotary.epsilon, rotary.value_norm,
                        rows_of(queries.values)[row], rotary.gated ? rows_of(queries.gates)[row] : nullptr,
                        pages_of(cache, row)});
    });
    return queries;
  }

  Tensor attend(const Queries& queries, KvCache cache, const Softmax& softmax) override {
    const int rows = queries.values.rows;
    const Tensor attended = shaped(memory_.attended, rows, queries.values.columns);
    // Whole groups share the reading of their KV head. Single heads keep all threads busy when rows are few.
    std::vector<HeadRun> runs = head_runs(cache.heads, kMaxAttentionHeads);
    if (rows * std::ssize(runs) < pool_.size()) runs = head_runs(cache.heads, 1);
    // Head by head, so that neighbouring tasks find the same keys in cache.
    pool_.for_each(static_cast<int>(runs.size()) * rows, [&](int task, int /*thread*/) {
      const HeadRun& run = runs[task / rows];
      const int row = task % rows;
      const int end = tokens_[row].position + 1;
      const int offset = run.first * cache.heads.head_dim;
      attend_heads({.queries = rows_of(queries.values)[row] + offset,
                    .heads = run.count,
                    .kv_head = run.kv_head,
                    .begin = cache.window > 0 ? std::max(end - cache.window, 0) : 0,
                    .end = end,
                    .scale = softmax.scale,
                    .sinks = softmax.sinks != nullptr ? softmax.sinks + run.first : nullptr,
                    .cache = pages_of(cache, row),
                    .output = rows_of(attended)[row] + offset});
    });
    if (queries.gates.data == nullptr) return attended;
    for_each_row(rows, [&](int row) {
      for (int i = 0; i < attended.columns; ++i) rows_of(attended)[row][i] *= sigmoid(rows_of(queries.gates)[row][i]);
    });
    return attended;
  }

  Tensor mix_delta(const Matrix& weights, const Residual& input, const DeltaRule& rule, void* states) override {
    const DeltaHeads& heads = shape_.delta;
    const Rows projected = project(weights, input.normed);
    const Tensor mixed = shaped(memory_.attended, input.normed.rows, heads.value_heads * heads.value_dim);
    const auto floats = static_cast<std::ptrdiff_t>(delta_state_bytes(heads) / sizeof(float)) / heads.value_heads;
    pool_.for_each(static_cast<int>(plan_.sequences.size()) * heads.value_heads, [&](int task, int /*thread*/) {
      const SequenceSpan& sequence = plan_.sequences[task / heads.value_heads];
      const StateSlots slots = plan_.states.at(task / heads.value_heads);
      const int head = task % heads.value_heads;
      const Rows of_slot{static_cast<float*>(states) + head * floats, heads.value_heads * floats};
      if (slots.read < 0) {
        std::fill_n(of_slot[slots.write], floats, 0.0F);
      } else if (slots.read != slots.write) {
        std::copy_n(of_slot[slots.read], floats, of_slot[slots.write]);
      }
      run_delta_head({.heads = heads,
                      .head = head,
                      .rows = sequence.rows,
                      .projected = projected[sequence.first_row],
                      .projected_stride = projected.stride,
                      .convolution = rule.convolution,
                      .decay_rate = rule.decay_rate[head],
                      .decay_bias = rule.decay_bias[head],
                      .output_norm = rule.output_norm,
                      .epsilon = rule.epsilon,
                      .state = of_slot[slots.write],
                      .output = rows_of(mixed)[sequence.first_row],
                      .output_stride = mixed.stride()});
    });
    return mixed;
  }

  RequestedRows keep_requested_rows(const Residual& residual, Tensor attended) override {
    const auto count = static_cast<int>(plan_.requests.size());
    if (count >= attended.rows) return {residual, attended};
    const auto keep = [&](const Tensor& tensor) {
      const Rows kept = packed_in(memory_.products, tensor.columns);
      for (int i = 0; i < count; ++i) std::copy_n(rows_of(tensor)[plan_.requests[i].row], tensor.columns, kept[i]);
      for (int i = 0; i < count; ++i) std::copy_n(kept[i], tensor.columns, rows_of(tensor)[i]);
      return first_rows(tensor, std::max(count, 1));
    };
    return {{.values = keep(residual.values), .requested_rows_only = true}, keep(attended)};
  }

  Tensor project_gated(const Matrix& weights, const Residual& input, Activation activation) override {
    const Rows both = project(weights, input.normed);
    const Tensor gated = first_rows(memory_.gated, input.normed.rows);
    for_each_row(gated.rows, [&](int row) { apply_gate(activation, both[row], shape_.ffn, rows_of(gated)[row]); });
    return gated;
  }

  Residual project_residual(const Matrix& weights, Tensor input, const Residual& residual, const Norm& norm) override {
    return add_over_ranks(project_share(weights, input), residual, norm);
  }

  Residual mix_experts(const Experts& experts, const Routing& routing, const SharedExpert& shared,
                       Activation activation, const Residual& residual, const Norm& norm) override {
    const Rows update = run_routed_experts(experts, routing, activation, residual);
    if (shared.gate_up == nullptr) return add_over_ranks(update, residual, norm);

    const int rows = residual.normed.rows;
    const bool combined_apart = shared.output_norm != nullptr || shape_.joins;
    if (combined_apart) combine_shares(update, rows);
    const Rows beside = project_share(*shared.down, project_gated(*shared.gate_up, residual, activation));
    if (combined_apart) combine_shares(beside, rows);
    for_each_row(rows, [&](int row) {
      if (shared.gate != nullptr) {
        const float* input = rows_of(residual.normed)[row];
        const float gate = sigmoid(std::inner_product(input, input + shape_.hidden, shared.gate, 0.0F));
        for (float& value : std::span(beside[row], shape_.hidden)) value *= gate;
      }
      if (shared.output_norm != nullptr) {
        rms_norm(update[row], shared.experts_output_norm, norm.epsilon, shape_.hidden, update[row]);
        rms_norm(beside[row], shared.output_norm, norm.epsilon, shape_.hidden, beside[row]);
      }
      add_scaled(beside[row], 1, shape_.hidden, update[row]);
    });
    return combined_apart ? add_update(update, residual, norm) : add_over_ranks(update, residual, norm);
  }

  StepOutput send_to_next_stage(const Residual& residual) override {
    mesh_.pipeline.send(bytes_of(residual.values), mesh_.pipeline.rank() + 1);
    return StepOutput::sent;
  }

  StepOutput sample(const Matrix& head, const Residual& residual, float logit_cap) override {
    logit_cap_ = logit_cap;
    head_ = &panels_of(head);
    head_input_ = residual;
    return StepOutput::sampled;
  }

  // The rest of a step that ended in sample(). `masks` may be empty.
  std::vector<Sample> draw(const StepMasks& masks) {
    const int ranks = mesh_.tensor.size();
    const Rows inputs = rows_of(memory_.sampled_rows);
    const Rows mine = packed_in(memory_.shard_logits, memory_.shard);
    const Rows all = ranks > 1 ? packed_in(memory_.gathered_logits, memory_.shard) : mine;  // [ranks, count, shard]
    const auto mask_of = [&](int request) -> const std::uint32_t* {
      if (masks.of_request.empty() || masks.of_request[request] < 0) return nullptr;
      return &masks.words[std::size_t(masks.of_request[request]) * mask_words(shape_.vocabulary)];
    };

    const auto requests = static_cast<int>(plan_.requests.size());
    std::vector<Sample> samples(requests);
    for (int first = 0; first < requests; first += kSampleBatch) {
      const int count = std::min(kSampleBatch, requests - first);
      for (int i = 0; i < count; ++i) {
        const int row = head_input_.requested_rows_only ? first + i : plan_.requests[first + i].row;
        std::copy_n(rows_of(head_input_.normed)[row], shape_.hidden, inputs[i]);
      }
      head_->multiply(inputs, count, mine, pool_);
      if (logit_cap_ > 0) {
        pool_.for_each(count, [&](int i, int /*thread*/) {
          for (float& logit : std::span(mine[i], mine[i + 1])) logit = logit_cap_ * std::tanh(logit / logit_cap_);
        });
      }
      if (ranks > 1) {
        mesh_.tensor.all_gather(std::as_bytes(std::span(mine[0], mine[count])),
                                std::as_writable_bytes(std::span(all[0], all[std::ptrdiff_t{ranks} * count])));
      }
      if (mesh_.tensor.rank() != 0) continue;
      pool_.for_each(count, [&](int i, int /*thread*/) {
        float* const logits = rows_of(memory_.sample_scratch)[i];
        float* end = logits;
        for (int rank = 0; rank < ranks; ++rank) end = std::copy_n(all[rank * count + i], memory_.shard, end);
        samples[first + i] = sample_token({{logits, logits + shape_.vocabulary},
                                           plan_.requests[first + i],
                                           plan_.edits.data(),
                                           end,
                                           mask_of(first + i),
                                           previous_});
      });
    }
    // One rank draws: unlike CPUs round differently, and a near tie could part them.
    if (requests > 0 && ranks > 1) mesh_.tensor.broadcast(std::as_writable_bytes(std::span(samples)), 0);
    return samples;
  }

  [[nodiscard]] int experts_read() const { return experts_read_; }

 private:
  struct Token {
    int position;
    int first_page;
  };

  [[nodiscard]] Tensor whole_residual() const { return first_rows(memory_.residual, static_cast<int>(tokens_.size())); }
  [[nodiscard]] KvPages pages_of(KvCache cache, int row) const {
    const auto& pages = cache.window > 0 && !plan_.window_pages.empty() ? plan_.window_pages : plan_.pages;
    return {cache.data, shape_.kv_dtype, cache.heads, &pages[tokens_[row].first_page]};
  }

  template <class Work>
  void for_each_row(int rows, const Work& work) {
    constexpr int kRowsPerTask = 4;
    pool_.for_each(ceil_div(rows, kRowsPerTask), [&](int task, int /*thread*/) {
      for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) work(row);
    });
  }

  Rows project(const Matrix& weights, const Tensor& input) {
    const Rows output = packed_in(memory_.products, panels_of(weights).outputs());
    panels_of(weights).multiply(rows_of(input), input.rows, output, pool_);
    return output;
  }

  // This rank's share of an update, for combine_shares(): [rows, hidden].
  Rows project_share(const Matrix& weights, const Tensor& input) {
    const Rows share = packed_in(memory_.products, shape_.hidden);
    panels_of(weights).multiply(joined(rows_of(input), input.rows, weights.input_edges), input.rows, share, pool_);
    return share;
  }

  // `own`, or under joins all ranks' columns.
  Rows joined(Rows own, int rows, const Edges& edges) {
    if (!shape_.joins) return own;
    const Rows whole = rows_of(shaped(memory_.joined, rows, edges.back()));
    join_columns(mesh_.tensor, own, rows, edges, whole);
    return whole;
  }

  // The residual's norm with other weights, or its own where they are null.
  Tensor normed_by(const float* weight, const Residual& residual) {
    if (weight == nullptr) return residual.normed;
    const Residual other{
        residual.values, first_rows(memory_.expert_inputs, residual.normed.rows), {weight, residual.norm.epsilon}};
    for_each_row(other.normed.rows, [&](int row) { normalize(other, row); });
    return other.normed;
  }

  // Returns this rank's share of each token's weighted experts, for combine_shares(): [rows, hidden].
  Rows run_routed_experts(const Experts& experts, const Routing& routing, Activation activation,
                          const Residual& residual) {
    const ExpertShape& shape = shape_.experts;
    const int rows = residual.normed.rows;
    const Rows logits = project(*routing.router, normed_by(routing.router_norm, residual));
    const Rows inputs = rows_of(normed_by(routing.experts_norm, residual));
    std::vector<ExpertChoice> choices(static_cast<std::size_t>(rows) * shape.per_token);  // [rows, per_token]
    for_each_row(rows, [&](int row) {
      route_token({logits[row], logits[row + 1]}, routing.renormalize,
                  std::span(choices).subspan(row * shape.per_token, shape.per_token));
    });
    std::vector<std::vector<int>> choices_of(shape.count);
    for (int i = 0; i < std::ssize(choices); ++i) {
      choices_of[choices[i].expert].push_back(i);
      if (routing.expert_scales != nullptr) choices[i].weight *= routing.expert_scales[choices[i].expert];
    }

    std::vector<const float*> outputs(choices.size());  // Null where the expert is another rank's.
    const Rows batch = rows_of(memory_.expert_rows);
    std::vector<int> first_rows{0};  // Of each held expert, in the batch.
    for (int expert = 0; expert < shape.held; ++expert) {
      int row = first_rows.back();
      for (const int choice : choices_of[shape.first + expert]) {
        std::copy_n(inputs[choice / shape.per_token], shape_.hidden, batch[row]);
        outputs[choice] = batch[row++];
      }
      first_rows.push_back(row);
    }
    run_experts(static_cast<const PanelExperts&>(experts), activation, batch, first_rows);

    const Rows update = packed_in(memory_.expert_sums, shape_.hidden);
    for_each_row(rows, [&](int row) {
      std::fill_n(update[row], shape_.hidden, 0.0F);
      for (int i = row * shape.per_token; i < (row + 1) * shape.per_token; ++i) {
        if (outputs[i] != nullptr) add_scaled(outputs[i], choices[i].weight, shape_.update_columns(), update[row]);
      }
    });
    return update;
  }

  // Replaces each row of the batch by its expert's output.
  void run_experts(const PanelExperts& experts, Activation activation, Rows batch, const std::vector<int>& first_rows) {
    const auto for_each_expert = [&](auto body) {
      for (int expert = 0; expert < shape_.experts.held; ++expert) {
        const int first = first_rows[expert];
        if (first_rows[expert + 1] > first) body(expert, first, first_rows[expert + 1] - first);
      }
    };
    const Rows both = packed_in(memory_.products, 2 * shape_.experts.ffn);
    Rows gated = rows_of(memory_.expert_gated);
    for_each_expert([&](int expert, int first, int rows) {
      experts.gate_up[expert].multiply(batch.from(first), rows, both, pool_);
      for_each_row(rows, [&](int row) { apply_gate(activation, both[row], shape_.experts.ffn, gated[first + row]); });
      ++experts_read_;
    });
    if (shape_.joins) gated = joined(gated, first_rows.back(), shape_.joins->expert_ffn);
    for_each_expert([&](int expert, int first, int rows) {
      experts.down[expert].multiply(gated.from(first), rows, batch.from(first), pool_);
    });
  }

  void normalize(const Residual& residual, int row) const {
    rms_norm(rows_of(residual.values)[row], residual.norm.weight, residual.norm.epsilon, shape_.hidden,
             rows_of(residual.normed)[row]);
  }

  // Replaces values[rows, hidden] by their sum over tensor ranks.
  void sum_over_ranks(Rows values, int rows) {
    const std::span own(values[0], values[rows]);
    if (memory_.sums_exactly) {
      const std::span sums(memory_.exact_sums, own.size());
      std::ranges::transform(own, sums.begin(), exact_term);
      mesh_.tensor.all_reduce_sum(sums);
      std::ranges::transform(sums, own.begin(), [](double sum) { return static_cast<float>(sum); });
    } else if (mesh_.tensor.size() > 1) {
      mesh_.tensor.all_reduce_sum(own);
    }
  }

  // Makes an update of the ranks' shares, in place. Under joins, a share is the first of each row's columns.
  void combine_shares(Rows share, int rows) {
    shape_.joins ? join_columns(mesh_.tensor, share, rows, shape_.joins->hidden, share) : sum_over_ranks(share, rows);
  }

  // Ends a block with an update [rows, hidden] that is the same on every tensor rank.
  Residual add_update(Rows update, Residual residual, const Norm& norm) {
    residual.normed = first_rows(memory_.normed, residual.values.rows);
    residual.norm = norm;
    for_each_row(residual.values.rows, [&](int row) {
      const std::span values(rows_of(residual.values)[row], shape_.hidden);
      if (norm.update_weight != nullptr)
        rms_norm(update[row], norm.update_weight, norm.epsilon, shape_.hidden, update[row]);
      add_scaled(update[row], norm.update_scale, shape_.hidden, values.data());
      for (float& value : values) value *= norm.residual_scale;
      normalize(residual, row);
    });
    return residual;
  }

  Residual add_over_ranks(Rows update, const Residual& residual, const Norm& norm) {
    combine_shares(update, residual.values.rows);
    return add_update(update, residual, norm);
  }

  const StepPlan& plan_;
  std::span<const Sample> previous_;
  const Workspace& memory_;
  const LocalShape& shape_ = memory_.shape;
  const Mesh& mesh_;
  ThreadPool& pool_;
  std::vector<Token> tokens_;  // [rows]
  const PanelMatrix* head_ = nullptr;
  Residual head_input_{};
  float logit_cap_ = 0;
  int experts_read_ = 0;
};

class CpuExecutor final : public Executor, private WeightLoader {
 public:
  CpuExecutor(const LocalShape& shape, const Mesh& mesh, ThreadPool& pool)
      : mesh_(mesh), pool_(pool), workspace_{.shape = shape, .tensor_ranks = mesh.tensor.size()} {}

  void load_weights(const std::function<void(WeightLoader&)>& load) override { load(*this); }

  void submit(const StepPlan& plan, const Forward& forward) override {
    const StepPlan& kept = plan.masked ? masked_plan_ = plan : plan;
    const StepOutput output = forward(step_.emplace(kept, last_samples_, workspace_, mesh_, pool_));
    experts_read_ += step_->experts_read();
    if (output == StepOutput::sent) {
      uncollected_.emplace_back();
    } else if (!plan.masked) {
      supply_masks({});
    }
  }
  void supply_masks(const StepMasks& masks) override { last_samples_ = uncollected_.emplace_back(step_->draw(masks)); }
  [[nodiscard]] bool step_finished() override { return true; }
  std::vector<Sample> collect() override {
    std::vector<Sample> samples = std::move(uncollected_.at(0));
    uncollected_.pop_front();
    return samples;
  }
  [[nodiscard]] std::uint64_t experts_read() override { return experts_read_; }

 private:
  const float* load_vector(std::span<const float> values) override {
    std::vector<float>& copy = vectors_.emplace_back(values.begin(), values.end());
    copy.resize(padded_width(static_cast<int>(values.size())));
    return copy.data();
  }
  const Matrix& load_matrix(std::vector<MatrixSource> parts) override {
    return matrices_.emplace_back(parts, workspace_.shape.dtype, pool_);
  }
  const Experts& load_experts(std::vector<ExpertSource> sources) override {
    PanelExperts& experts = experts_.emplace_back();
    for (ExpertSource& source : sources) {
      experts.gate_up.emplace_back(std::vector{source.gate, source.up}, workspace_.shape.dtype, pool_);
      experts.down.emplace_back(std::vector{source.down}, workspace_.shape.dtype, pool_);
    }
    return experts;
  }

  Mesh mesh_;
  ThreadPool& pool_;
  Workspace workspace_;
  std::deque<std::vector<float>> vectors_;
  std::deque<PanelMatrix> matrices_;
  std::deque<PanelExperts> experts_;
  std::optional<Step> step_;  // The latest.
  StepPlan masked_plan_;      // A copy, as its step outlasts submit().
  std::vector<Sample> last_samples_;
  std::deque<std::vector<Sample>> uncollected_;
  std::uint64_t experts_read_ = 0;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const LocalShape& shape, const Mesh& mesh, ThreadPool& pool) {
  return std::make_unique<CpuExecutor>(shape, mesh, pool);
}

}  // namespace yoke::cpu
