// Under `deterministic: batch`, a token's result has the same bits however its sequence is cut into steps.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/support/same_bits.h"
#include "tests/kernels/support/schedule.h"
#include "tests/support/catch.h"
#include "tests/support/gpu.h"

namespace yoke::testing {
namespace {

constexpr int kShortRows = 5;

struct Cutting {
  const char* name;
  int shortest;  // Chunk, but for a sequence's last.
  int longest;
  int sequences;  // In a step.
};

constexpr Cutting kCuttings[] = {{"decode", 1, 1, kMaxSequences},
                                 {"whole", kLongPrompt, kLongPrompt, 1},
                                 {"drafts", 1, kShortRows, kMaxSequences},
                                 {"short chunks", 1, 40, 2},
                                 {"long chunks", 60, 290, kMaxSequences}};

struct Step {
  StepPlan plan;
  std::vector<int> numbers;  // Of its rows, among all the sequences' tokens end to end.
};

int total_pages(const std::vector<int>& lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), 0,
                         [](int sum, int length) { return sum + ceil_div(length, kPageTokens); });
}

std::vector<Step> cut(const std::vector<int>& lengths, const Cutting& cutting, int most_rows, bool recurrent) {
  Random random(cutting.longest);
  const std::vector<std::int32_t> pages = random.permutation(total_pages(lengths));
  std::vector<int> done(lengths.size());
  std::vector<Step> steps;
  while (done != lengths) {
    Chunks chunks(lengths.size());
    int rows = 0;
    int sequences = 0;
    for (const int s : random.permutation(static_cast<int>(lengths.size()))) {
      const int wanted = cutting.shortest + random.below(cutting.longest - cutting.shortest + 1);
      if (sequences < cutting.sequences) chunks[s] = std::min({wanted, lengths[s] - done[s], most_rows - rows});
      rows += chunks[s];
      if (chunks[s] > 0) ++sequences;
    }
    auto& [plan, numbers] = steps.emplace_back();
    plan.tokens.resize(rows);
    for (const bool single : {true, false}) {
      for (int s = 0; s < std::ssize(lengths); ++s) {
        if (chunks[s] == 0 || (chunks[s] == 1) != single) continue;
        const std::vector<int> earlier(lengths.begin(), lengths.begin() + s);
        const int context = done[s] + chunks[s];
        plan.sequences.push_back(
            {static_cast<int>(numbers.size()), chunks[s], context, static_cast<int>(plan.pages.size())});
        const auto table = pages.begin() + total_pages(earlier);
        plan.pages.insert(plan.pages.end(), table, table + ceil_div(context, kPageTokens));
        if (recurrent) plan.states.push_back({done[s] == 0 ? -1 : s, s});
        while (done[s] < context) numbers.push_back(std::reduce(earlier.begin(), earlier.end()) + done[s]++);
      }
    }
  }
  return steps;
}

// A layer's first block, and what it remembers.
struct Mixer {
  std::function<Tensor(Operations&, const Residual&)> run;
  void* memory;
  std::size_t bytes;
};

int check_cuttings(LocalShape shape, const std::vector<int>& lengths, const std::string& description,
                   const std::function<Mixer(Rig&)>& load) {
  shape.deterministic = Determinism::batch;
  shape.limits.context = std::max(shape.limits.context, std::ranges::max(lengths));
  shape.limits.rows = shape.limits.context;
  shape.limits.short_rows = kShortRows;
  const Table inputs = Random(shape.hidden).table(std::reduce(lengths.begin(), lengths.end()), shape.hidden, 1.25);
  return failures_on_backends(shape, "invariance of " + description, [&](Rig& rig) {
    const Mixer mixer = load(rig);
    const Residual input = rig.residual(shape.hidden);
    SameBits same(rig, inputs.rows, "output");
    for (const Cutting& cutting : kCuttings) {
      rig.device().write(mixer.memory, std::vector<std::byte>(mixer.bytes, std::byte{0xff}));
      const int failures = rig.failures();
      for (const Step& step : cut(lengths, cutting, shape.limits.rows, shape.delta.value_heads > 0)) {
        rig.write(input.normed, rows_numbered(inputs, step.numbers));
        const Tensor output = rig.result_of(step.plan, [&](Operations& operations, int rows) {
          return mixer.run(operations, first_rows(input, rows));
        });
        same.add(output, step.numbers, fmt::format("{} {}", cutting.name, describe(step.plan)));
        if (rig.failures() > failures) break;
      }
    }
  });
}

struct Attention {
  HeadLayout heads;
  std::vector<int> lengths;
  int hidden = 64;
  int window = 0;
  bool sinks = false;
  bool norms = false;  // Of queries, keys and values.
  bool gated = false;
  Storage storage{};
};

int check_attention(const Attention& c) {
  const HeadLayout& heads = c.heads;
  const int width = heads.query_heads * heads.head_dim;
  const int kv_width = heads.kv_heads * heads.head_dim;
  Random random(width);
  const Weights weights =
      make_weights(random, {c.gated ? 2 * width : width, kv_width, kv_width}, c.hidden, {c.storage}, c.sinks);
  const int rotated = c.gated ? heads.head_dim / 4 : heads.head_dim;
  const std::vector<float> frequencies = random.vector(rotated / 2, 0.1);
  const std::vector<float> norm = random.vector(c.norms ? heads.head_dim : 0, 0.25, 1.25);
  const std::vector<float> sinks = random.vector(c.sinks ? heads.query_heads : 0, 2);
  LocalShape shape = default_shape();
  shape.hidden = c.hidden;
  shape.heads = shape.window_heads = heads;
  shape.gated_queries = c.gated;
  const std::string description = fmt::format("attention {}/{}x{} window={} {}", heads.query_heads, heads.kv_heads,
                                              heads.head_dim, c.window, weights.description);
  return check_cuttings(shape, c.lengths, description, [&](Rig& rig) -> Mixer {
    const Matrix* matrix = &rig.load(weights);
    const int pages = total_pages(c.lengths);
    const KvCache cache = rig.poisoned_cache(heads, pages, c.window);
    const Rotary rotary{rig.floats(frequencies), rotated, 1,       rig.floats(norm),
                        rig.floats(norm),        0.125F,  c.norms, c.gated};
    const Softmax softmax{1 / std::sqrt(static_cast<float>(heads.head_dim)), rig.floats(sinks)};
    const auto run = [=](Operations& operations, const Residual& input) {
      return operations.attend(operations.project_qkv(*matrix, input, rotary, cache), cache, softmax);
    };
    return {run, cache.data, pages * kv_page_bytes(heads, rig.dtype())};
  });
}

int check_delta(const DeltaHeads& heads, const std::vector<int>& lengths, const std::vector<Storage>& storage = {{}}) {
  const int keys = heads.key_heads * heads.key_dim;
  const int values = heads.value_heads * heads.value_dim;
  LocalShape shape = default_shape();
  shape.hidden = 128;
  shape.delta = heads;
  Random random(values);
  const Weights weights = make_weights(random, {keys, keys, values, values, heads.value_heads, heads.value_heads},
                                       shape.hidden, storage, false);
  const std::vector<float> convolution = random.vector((2 * keys + values) * heads.taps, 0.5);
  const std::vector<float> rates = random.vector(heads.value_heads, 0.005, 0.03);
  const std::vector<float> biases = random.vector(heads.value_heads, 0.5);
  const std::vector<float> norm = random.vector(heads.value_dim, 0.25, 1);
  return check_cuttings(shape, lengths, "delta " + weights.description, [&](Rig& rig) -> Mixer {
    const Matrix* matrix = &rig.load(weights);
    const std::size_t bytes = lengths.size() * delta_state_bytes(heads);
    void* const states = rig.poisoned(bytes);
    const DeltaRule rule{rig.floats(convolution), rig.floats(rates), rig.floats(biases), rig.floats(norm), 1e-6F};
    const auto run = [=](Operations& operations, const Residual& input) {
      return operations.mix_delta(*matrix, input, rule, states);
    };
    return {run, states, bytes};
  });
}

}  // namespace

TEST_CASE("attention has the bits of decode in any chunking", "[invariance][attention]") {
  const std::vector<int> lengths{330, 65, 16, 1};
  const Attention cases[] = {
      {.heads = {4, 1, 128, 4, 0}, .lengths = lengths},
      {.heads = {13, 2, 64, 12, 5}, .lengths = lengths},
      {.heads = {2, 1, 64, 2, 0}, .lengths = many_prompts(kMaxSequences, 24)},
      {.heads = {3, 1, 64, 3, 0}, .lengths = lengths, .window = 70, .sinks = true},
      {.heads = {2, 1, 128, 2, 0}, .lengths = {900, 70}, .window = 200},
      {.heads = {2, 1, 256, 2, 0}, .lengths = lengths, .norms = true, .gated = true},
      {.heads = {2, 1, 512, 2, 0}, .lengths = {150, 9}, .window = 100, .norms = true},
      {.heads = {4, 2, 48, 3, 1}, .lengths = lengths, .window = 21},
      {.heads = {2, 1, 128, 2, 0}, .lengths = {150, 9}, .hidden = 2048},
      {.heads = {2, 1, 64, 2, 0}, .lengths = {150, 9}, .hidden = 512, .storage = {128}},
      {.heads = {2, 1, 128, 2, 0}, .lengths = {150, 9}, .hidden = 2176, .sinks = true, .storage = {32}},
      {.heads = {2, 1, 128, 2, 0}, .lengths = {150, 9}, .hidden = 2048, .norms = true, .storage = Storage::fp8(128)},
      {.heads = {2, 1, 64, 2, 0}, .lengths = {150, 9}, .hidden = 256, .norms = true, .storage = Storage::fp8(128)}};
  int failures = 0;
  for (const Attention& c : cases) failures += check_attention(c);
  CHECK(failures == 0);
}

TEST_CASE("attention over a long context has the bits of decode", "[invariance][attention][long]") {
  CHECK(check_attention({.heads = {2, 1, 128, 2, 0}, .lengths = {kLongPrompt, 600}}) +
            check_attention({.heads = {2, 1, 64, 2, 0}, .lengths = {1500, 3}, .window = 700, .sinks = true}) ==
        0);
}

// With this many heads and sequences, a GPU gives each context to one block instead of dividing it.
TEST_CASE("attention in a full batch has the bits of a prompt", "[invariance][attention][wide]") {
  if (!gpu_is_expected()) return;
  CHECK(check_attention({.heads = {32, 32, 64, 1, 0}, .lengths = std::vector(13, 600)}) +
            check_attention({.heads = {32, 32, 128, 1, 0}, .lengths = std::vector(13, 600), .window = 150}) ==
        0);
}

TEST_CASE("Gated DeltaNet has the bits of decode in any chunking", "[invariance][delta]") {
  const Storage blocks = Storage::fp8(128);
  CHECK(check_delta({1, 2, 128, 128, 2, 0, 4}, {200, 33, 2, 1}) + check_delta({2, 3, 32, 24, 2, 1, 2}, {70, 5}) +
            check_delta({1, 1, 128, 128, 1, 0, 4}, {70, 5}, {blocks, blocks, blocks, blocks, {}, {}}) ==
        0);
}

}  // namespace yoke::testing
