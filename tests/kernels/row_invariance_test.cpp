// Under `deterministic: batch`, a row's result has the same bits however many rows the step has, and wherever it lies.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "tests/kernels/support/same_bits.h"
#include "tests/support/catch.h"
#include "tests/support/gpu.h"

namespace yoke::testing {
namespace {

constexpr float kEpsilon = 0.125F;
constexpr int kWholeRow = Storage::kWholeRow;

// Both sides of each edge at which a plan changes kernel or tile. The CPU's tiles and blocks have 6 and 48 rows.
std::vector<int> row_counts() {
  if (!gpu_is_expected()) return {1, 1, 2, 3, 4, 5, 6, 7, 48, 49, kMaxSequences + 1};
  return {1, 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 128, 129, 192, 193, 256, 257, 512, 513, kLongPrompt};
}

// All the rows, and then each count of them in a random order.
std::vector<std::vector<int>> batches(const std::vector<int>& counts) {
  Random random(counts.size());
  std::vector<std::vector<int>> numbers{random.permutation(counts.back())};
  for (const int count : counts) numbers.emplace_back(random.permutation(counts.back())).resize(count);
  return numbers;
}

LocalShape invariant_shape(int hidden, int rows) {
  LocalShape shape = default_shape();
  shape.deterministic = Determinism::batch;
  shape.hidden = hidden;
  shape.limits.rows = shape.limits.context = rows;
  return shape;
}

// A back end may leave part of a norm to its reader, so a block's end is seen through the projection after it.
using Block = std::function<Residual(Operations&, const Residual&)>;

void check_block(Rig& rig, int hidden, const Block& block, const Matrix& next) {
  const std::vector<int> counts = row_counts();
  Random random(hidden);
  const Table values = random.table(counts.back(), hidden, 1);
  const Table normed = random.table(counts.back(), hidden, 1);
  Residual before = rig.residual(hidden);
  before.norm = {rig.floats(random.vector(hidden, 0.25, 1)), kEpsilon};
  SameBits residuals(rig, counts.back(), "residual");
  SameBits outputs(rig, counts.back(), "next projection");
  for (const std::vector<int>& numbers : batches(counts)) {
    const auto rows = static_cast<int>(numbers.size());
    rig.write(before.values, rows_numbered(values, numbers));
    rig.write(before.normed, rows_numbered(normed, numbers));
    const auto [residual, output] = rig.result_of(plan_of_rows(rows), [&](Operations& operations, int padded) {
      const Residual after = block(operations, first_rows(before, padded));
      return std::pair(after.values, operations.project_gated(next, after, {}));
    });
    residuals.add(residual, numbers, fmt::format("rows={}", rows));
    outputs.add(output, numbers, fmt::format("rows={}", rows));
  }
}

struct FeedForward {
  int hidden;
  int ffn;
  Storage storage{};
  bool bias = false;
  bool normed_update = false;
};

int check_feed_forward(const FeedForward& c) {
  Random random(c.hidden + c.ffn);
  const Weights gate_up = make_weights(random, {c.ffn, c.ffn}, c.hidden, {c.storage}, c.bias);
  const Weights down = make_weights(random, {c.hidden}, c.ffn, {c.storage}, c.bias);
  const std::vector<float> weight = random.vector(c.hidden, 0.25, 1);
  LocalShape shape = invariant_shape(c.hidden, row_counts().back());
  shape.ffn = c.ffn;
  return failures_on_backends(shape, "invariance of " + gate_up.description, [&](Rig& rig) {
    const Matrix& first = rig.load(gate_up);
    const Matrix& second = rig.load(down);
    const Norm norm{rig.floats(weight), kEpsilon, 1, c.normed_update ? rig.floats(weight) : nullptr};
    const auto block = [&](Operations& operations, const Residual& input) {
      return operations.project_residual(second, operations.project_gated(first, input, {}), input, norm);
    };
    check_block(rig, c.hidden, block, first);
  });
}

struct Mixture {
  ExpertShape experts;
  int hidden;
  Storage storage{};
  bool bias = false;
  bool shared = false;
  bool own_norms = false;  // Otherwise a shared expert has a gate.
};

int check_experts(const Mixture& c) {
  Random random(c.hidden + c.experts.count);
  LocalShape shape = invariant_shape(c.hidden, row_counts().back());
  shape.experts = c.experts;
  const auto gate_up = [&](int ffn) { return make_weights(random, {ffn, ffn}, c.hidden, {c.storage}, c.bias); };
  const auto down = [&](int ffn) { return make_weights(random, {c.hidden}, ffn, {c.storage}, c.bias); };
  const Weights router = make_weights(random, {c.experts.count}, c.hidden, {{}}, c.bias);
  const Weights dense_gate_up = gate_up(shape.ffn);
  const Weights dense_down = down(shape.ffn);
  std::vector<ExpertSource> sources;
  for (int i = 0; i < c.experts.held; ++i) {
    const Weights both = gate_up(c.experts.ffn);
    sources.push_back({both.parts[0], both.parts[1], down(c.experts.ffn).parts[0]});
  }
  const std::vector<float> weight = random.vector(c.hidden, 0.25, 1);
  const std::vector<float> gate = random.vector(c.own_norms ? 0 : c.hidden, 1 / std::sqrt(c.hidden));
  const std::string name = fmt::format("invariance of {} of {} experts {}{}", c.experts.per_token, c.experts.count,
                                       dense_down.description, c.shared ? " shared" : "");
  return failures_on_backends(shape, name, [&](Rig& rig) {
    const float* const own = c.own_norms ? rig.floats(weight) : nullptr;
    const Matrix& dense = rig.load(dense_gate_up);
    const Routing routing{&rig.load(router), c.bias, own, own};
    const SharedExpert shared =
        c.shared ? SharedExpert{&dense, &rig.load(dense_down), rig.floats(gate), own, own} : SharedExpert{};
    const Experts* experts = nullptr;
    rig.executor().load_weights([&](WeightLoader& loader) { experts = &loader.load_experts(sources); });
    const Norm norm{rig.floats(weight), kEpsilon, 1, own};
    const auto block = [&](Operations& operations, const Residual& input) {
      return operations.mix_experts(*experts, routing, shared, {}, input, norm);
    };
    check_block(rig, c.hidden, block, dense);
  });
}

// Each kind of draw, so that a request meets neighbours that need other kernels.
SampleRequest request_numbered(int number) {
  return {.temperature = number % 4 == 0 ? 0 : 0.8F,
          .top_k = number % 3 == 1 ? 40 : 0,
          .top_p = number % 5 == 2 ? 0.9F : 1,
          .min_p = number % 7 == 3 ? 0.05F : 0,
          .seed = static_cast<std::uint64_t>(number),
          .top_logprobs = number % 2 * kMaxTopLogprobs};
}

Table table_of(const std::vector<Sample>& samples, const StepPlan& plan) {
  Table table(static_cast<int>(samples.size()), 2 + 2 * kMaxTopLogprobs);
  for (int row = 0; row < table.rows; ++row) {
    for (int i = 0; i <= plan.requests[row].top_logprobs; ++i) {
      const TokenLogprob& entry = i == 0 ? samples[row].chosen : samples[row].top[i - 1];
      table[row][i] = entry.token;
      table[row][1 + kMaxTopLogprobs + i] = entry.logprob;
    }
  }
  return table;
}

int check_sampler(int vocabulary, int hidden, float cap) {
  const std::vector<int> counts{1, 1, 1, 1, 1, 1, 2, 4, 5, 8, 9, 16, 17, 33, 49, 64, 65, kMaxSequences};
  Random random(vocabulary);
  const Weights head = make_weights(random, {vocabulary}, hidden, {{}}, false);
  const Table inputs = random.table(kMaxSequences, hidden, 3);
  LocalShape shape = invariant_shape(hidden, kMaxRows);
  shape.vocabulary = vocabulary;
  return failures_on_backends(shape, "invariance of the head " + head.description, [&](Rig& rig) {
    const Matrix& matrix = rig.load(head);
    const Residual input = rig.residual(hidden);
    const auto forward = [&](Operations& operations, int rows) {
      return operations.sample(matrix, first_rows(input, rows), cap);
    };
    SameBits same(rig, kMaxSequences, "samples");
    for (const std::vector<int>& numbers : batches(counts)) {
      const auto rows = static_cast<int>(numbers.size());
      StepPlan drawing = plan_of_rows(rows);
      for (int row = 0; row < rows; ++row) drawing.requests.emplace_back(request_numbered(numbers[row])).row = row;
      rig.write(input.normed, rows_numbered(inputs, numbers));
      const std::vector<Sample> drawn = rig.step(drawing, forward);
      same.add(table_of(drawn, drawing), numbers, fmt::format("rows={}", rows));

      StepPlan scoring = plan_of_rows(kMaxRows);
      for (int row = 0; row < rows; ++row) {
        scoring.requests.push_back(
            {.row = row, .forced_token = drawn[row].chosen.token, .top_logprobs = drawing.requests[row].top_logprobs});
      }
      same.add(table_of(rig.step(scoring, forward), scoring), numbers, fmt::format("scoring {} rows", rows));
    }
  });
}

const Storage kFormats[] = {{}, {128}, {32}, Storage::fp8(128), Storage::fp8(kWholeRow), Storage::mxfp4()};

}  // namespace

TEST_CASE("projections and norms give a row the same bits in any batch", "[invariance][linear]") {
  int failures = check_feed_forward({97, 203, {}, true}) + check_feed_forward({111, 333, {32, true}, true}) +
                 check_feed_forward({200, 72, {}, false, true});
  for (const Storage storage : kFormats) failures += check_feed_forward({256, 384, storage});
  CHECK(failures == 0);
}

// Few outputs and many inputs tempt a planner to split K, and many outputs to take its largest tiles.
TEST_CASE("long and wide projections give a row the same bits in any batch", "[invariance][wide]") {
  if (!gpu_is_expected()) return;
  int failures = 0;
  for (const Storage storage : kFormats)
    failures += check_feed_forward({256, 14336, storage}) + check_feed_forward({4096, 1024, storage, true});
  // On a slice of a card, a block with cuts takes several rounds of strips past several chunks of inputs.
  for (const Storage storage : {Storage{128}, Storage::fp8(128)}) failures += check_feed_forward({1024, 4992, storage});
  CHECK(failures == 0);
}

TEST_CASE("experts give a row the same bits in any batch", "[invariance][experts]") {
  int failures = check_experts({.experts = {128, 8, 0, 128, 24}, .hidden = 64}) +
                 check_experts({.experts = {3, 2, 0, 3, 520}, .hidden = 1030}) +
                 check_experts({.experts = {16, 4, 5, 6, 64}, .hidden = 200, .shared = true}) +
                 check_experts({.experts = {8, 2, 0, 8, 64}, .hidden = 128, .shared = true, .own_norms = true});
  for (const Storage storage : kFormats)
    failures += check_experts({.experts = {8, 3, 0, 8, 160}, .hidden = 352, .storage = storage, .bias = true});
  CHECK(failures == 0);
}

TEST_CASE("a token has the same bits in any batch, drawn or scored", "[invariance][sample]") {
  CHECK(check_sampler(1003, 576, 0) + check_sampler(gpu_is_expected() ? 50257 : 5003, 64, 5) == 0);
}

}  // namespace yoke::testing
