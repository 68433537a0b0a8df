#include "runtime/engine/scheduler.h"

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "kernels/dtype.h"
#include "tests/unit/engine/scheduler_rig.h"

namespace yoke::simulated {
namespace {

TEST_CASE("Every request gets what it would get alone, whatever the batching, caching, preemption, drafts and NaN") {
  std::uint64_t preemptions = 0;
  int cached_tokens = 0;
  std::uint64_t accepted = 0;
  const int kind = GENERATE(0, 1, 2);
  const bool recurrent = kind == 1;
  const bool drafting = kind == 2;
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(kind, seed);
    std::mt19937 random(seed);
    const auto pick = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    SchedulerOptions options{.limits = {.rows = pick(8, 70), .sequences = pick(1, 8), .context = pick(40, 160)}};
    if (recurrent) options.state_slots = options.limits.sequences + pick(1, 4);
    options.pages = ceil_div(options.limits.context, kPageTokens) + pick(0, 16);
    options.prefix_caching = pick(0, 3) > 0;
    options.stages = std::max(1, pick(-1, 3));
    options.run_ahead = pick(0, 2) > 0;
    options.prefill_first = pick(0, 4) == 0;
    options.row_multiple = seed % 5 == 0 ? 8 : 1;
    if (seed % 2 == 0) {
      options.window = pick(1, 50);
      options.window_pages = pages_for_window(options.window) + pick(0, 8);
    }
    const bool poisoned = seed % 3 == 0;
    if (drafting) options.drafts = {.longest = pick(1, kMaxDraftTokens), .extra_requests = pick(0, 30)};
    Rig rig(options, drafting ? twin_drafter(options, pick(0, 20), poisoned ? kPoison : 1) : nullptr);
    rig.end_token = 0;
    rig.device.poisoned = poisoned;

    std::map<RequestId, Result> expected;
    std::set<RequestId> cancelled;
    for (RequestId id = 0; id < 24;) {
      Tokens prompt = numbered_prompt(pick(1, options.limits.context - 1), pick(0, 2));
      prompt[pick(0, static_cast<int>(prompt.size()) - 1)] =
          rig.device.poisoned && pick(0, 2) == 0 ? kPoison : pick(0, kVocabulary - 1);
      SamplingOptions sampling{.max_tokens = pick(1, 60),
                               .frequency_penalty = pick(0, 5) == 0 ? 1.F : 0.F,
                               .seed = pick(0, 1),
                               .prompt_logprobs = pick(0, 4) == 0};
      const int n = std::max(1, pick(-3, 3));
      rig.add(id, prompt, sampling, n);
      for (int choice = 0; choice < n; ++choice) {
        expected[id++] = unbatched(prompt, sampling, options.limits.context, rig.end_token);
        sampling.seed = seed_of_request(*sampling.seed, 1);
      }
      for (int turns = pick(0, 6); turns > 0; --turns) rig.turn();
      const RequestId victim = pick(0, static_cast<int>(id) - 1);
      if (pick(0, 5) > 0 || rig.results[victim].finished) continue;
      rig.finish(victim);
      cancelled.insert(victim);
    }
    rig.drain();

    for (auto& [id, alone] : expected) {
      const Result& result = rig.results[id];
      if (cancelled.contains(id)) {
        alone.tokens.resize(result.tokens.size());
        alone.prompt_scores.resize(result.prompt_scores.size());
      }
      REQUIRE((result.failed == alone.failed || (alone.failed && cancelled.contains(id))));
      if (alone.failed) continue;
      REQUIRE(result.tokens == alone.tokens);
      REQUIRE(result.prompt_scores == alone.prompt_scores);
      cached_tokens += result.cached_tokens;
    }
    preemptions += rig.scheduler.preemptions();
    accepted += rig.scheduler.draft_counts().accepted();
  }
  CHECK((accepted > 10'000) == drafting);
  CHECK(preemptions > 100);
  CHECK(cached_tokens > 1000);
}

TEST_CASE("A long prompt is prefilled in chunks, beside a stream that misses no step") {
  Rig rig(roomy());
  rig.add(1, numbered_prompt(4, 1), {.max_tokens = 100});
  rig.turn();
  rig.add(2, numbered_prompt(300, 2), {.max_tokens = 1});
  for (int step = 0; step < 5; ++step) rig.turn();
  CHECK(rig.results[1].tokens.size() == 6);
  CHECK(rig.results[2].finished);
  CHECK(rig.plans[1].tokens.size() == 64);
}

TEST_CASE("Beside a decode, a prompt's last rows wait a step rather than begin a new multiple") {
  SchedulerOptions options = roomy();
  options.row_multiple = 16;
  Rig rig(options);
  rig.add(1, numbered_prompt(20, 1), {.max_tokens = 100});
  rig.turn();
  rig.add(2, numbered_prompt(40, 2), {.max_tokens = 1});
  for (int step = 0; step < 2; ++step) rig.turn();
  CHECK(rig.plans[0].tokens.size() == 20);
  CHECK(rig.plans[1].tokens.size() == 32);
  CHECK(rig.plans[2].tokens.size() == 10);
  CHECK(rig.results[2].finished);
}

TEST_CASE("Short prompts pass long ones, which keep half of every step") {
  SchedulerOptions options = roomy();
  options.limits.context = 2048;
  options.state_slots = GENERATE(0, 16);
  const bool scored = GENERATE(false, true);
  Rig rig(options);
  rig.add(0, numbered_prompt(640, 0), {.max_tokens = 1, .prompt_logprobs = scored});
  rig.add(1, numbered_prompt(640, 1), {.max_tokens = 1});
  rig.add(2, numbered_prompt(200, 2), {.max_tokens = 1});
  for (int turn = 0; turn < 2; ++turn) rig.turn();
  rig.add(3, {1, 2, 3}, {.max_tokens = 1});
  rig.turn();
  CHECK(rig.results[3].finished);
  CHECK_FALSE(rig.results[2].finished);

  // Under more short prompts than there is room for, the long ones still end, in their order.
  const std::size_t steps_alone = scored ? 640 / 8 + 640 / 64 : 2 * 640 / 64;
  for (int id = 4; !rig.results[1].finished; rig.turn()) {
    for (int i = 0; i < 5; ++i, ++id) rig.add(id, numbered_prompt(20, id), {.max_tokens = 1});
    REQUIRE(rig.plans.size() < 2 * steps_alone + 16);
  }
  CHECK(rig.results[0].finished);
  rig.drain();
}

TEST_CASE("A prompt that is short but for what is cached passes a long one") {
  Rig rig(roomy());
  rig.add(0, numbered_prompt(400, 0), {.max_tokens = 1});
  rig.drain();
  rig.add(1, numbered_prompt(400, 1), {.max_tokens = 1});
  rig.turn();
  rig.add(2, numbered_prompt(410, 0), {.max_tokens = 1});
  rig.turn();
  CHECK(rig.results[2].finished);
}

TEST_CASE("Prompts that arrive together compute a long common start once") {
  SchedulerOptions options = roomy();
  options.state_slots = GENERATE(0, 16);
  options.run_ahead = GENERATE(false, true);
  Rig rig(options);
  const Tokens system = numbered_prompt(160, 0);
  rig.add(0, joined(system, numbered_prompt(340, 1)), {.max_tokens = 1});
  for (int id = 1; id < 5; ++id) rig.add(id, joined(system, numbered_prompt(10, id + 1)), {.max_tokens = 1});
  while (!rig.results[4].finished) rig.turn();
  CHECK_FALSE(rig.results[0].finished);
  rig.drain();
  CHECK(rig.rows_computed() == 160 + 340 + 4 * 10);
}

TEST_CASE("A prompt's full pages are computed once, also for requests that arrive together") {
  Rig rig(roomy());
  for (RequestId id = 0; id < 3; ++id) rig.add(id, numbered_prompt(40, 1), {.max_tokens = 1});
  rig.drain();
  REQUIRE(rig.plans.size() == 1);
  CHECK(rig.plans[0].tokens.size() == 40 + 8 + 8);
  rig.add(3, numbered_prompt(32, 1), {.max_tokens = 1});
  rig.drain();
  CHECK(rig.results[3].cached_tokens == 16);  // The last token is needed for its logits.
}

TEST_CASE("Running ahead keeps a second step queued, and wastes none at the length limit") {
  SchedulerOptions options = roomy();
  options.run_ahead = true;
  const bool penalized = GENERATE(false, true);
  Rig rig(options);
  rig.add(1, {1, 2}, {.max_tokens = 10, .presence_penalty = penalized ? 1.F : 0.F});
  rig.turn();
  rig.turn();
  CHECK(rig.scheduler.steps_in_flight() == 1);
  CHECK(rig.plans.back().tokens[0] == pending_token(0));
  rig.drain();
  CHECK(rig.plans.size() == 10);
}

TEST_CASE("A pipeline gets one batch of decodes for each stage") {
  SchedulerOptions options = roomy();
  options.stages = 3;
  Rig rig(options);
  for (RequestId id = 0; id < 6; ++id) rig.add(id, {1, 2}, {.max_tokens = 20});
  for (int turn = 0; turn < 10; ++turn) rig.turn();
  CHECK(rig.scheduler.steps_in_flight() == 2);  // The third has just been completed.
  CHECK(rig.plans.back().sequences.size() == 2);
}

TEST_CASE("With prefill_first, a batch that just fits decodes in step from its prompts' length") {
  Rig rig(
      {.limits = {.rows = 64, .sequences = 8, .context = 110}, .pages = 56, .run_ahead = true, .prefill_first = true});
  for (int id = 0; id < 8; ++id) rig.add(id, numbered_prompt(96, id), {.max_tokens = 10});
  rig.drain();
  REQUIRE(rig.plans.size() == 12 + 9);
  REQUIRE(rig.plans[12].sequences.size() == 8);
  for (const SequenceSpan& span : rig.plans[12].sequences) CHECK(span.context == 97);
}

TEST_CASE("The pages of a request that gave NaN leave the prefix cache") {
  Rig rig(roomy());
  Tokens poisoned = numbered_prompt(40, 1);
  poisoned.back() = kPoison;
  rig.add(1, poisoned, {});
  rig.drain();
  rig.add(2, numbered_prompt(40, 1), {.max_tokens = 1});
  rig.drain();
  CHECK(rig.results[1].failed);
  CHECK_FALSE(rig.results[2].failed);
  CHECK(rig.rows_computed() == 80);
}

TEST_CASE("Choices compute their prompt once, also without the prefix cache") {
  SchedulerOptions options = roomy();
  options.prefix_caching = GENERATE(false, true);
  Rig rig(options);
  rig.add(0, numbered_prompt(161, 1), {.max_tokens = 1}, 20);
  rig.drain();
  CHECK(rig.rows_computed() == 160 + 20);
  rig.add(20, numbered_prompt(161, 1), {.max_tokens = 1}, 2);
  rig.drain();
  CHECK(rig.results[20].cached_tokens == (options.prefix_caching ? 160 : 0));
}

SchedulerOptions windowed() {
  SchedulerOptions options = roomy();
  options.window = 32;
  options.window_pages = 8 * pages_for_window(32) + 4;
  return options;
}

TEST_CASE("Window layers need pages for the windows only") {
  Rig rig(windowed());
  for (int id = 0; id < 8; ++id) rig.add(id, numbered_prompt(200, id), {.max_tokens = 200});
  rig.drain();
  CHECK(rig.scheduler.preemptions() == 0);
  CHECK(std::ranges::any_of(rig.plans, [](const StepPlan& plan) { return plan.sequences.size() == 8; }));
}

TEST_CASE("With windows, the prefix cache keeps the ends of prompts and replies, and learns where prompts part") {
  Rig rig(windowed());
  RequestId id = 0;
  const auto cached = [&](const Tokens& prompt) {
    rig.add(++id, prompt, {.max_tokens = 100});
    rig.drain();
    return rig.results[id].cached_tokens;
  };
  const Tokens first = numbered_prompt(200, 1);
  cached(first);
  for (const int other : {2, 3}) cached(numbered_prompt(400, other));  // More than the window pool holds.
  CHECK(cached(first) == 192);
  CHECK(cached(joined(joined(first, rig.results[id].tokens), {1, 2, 3})) == 288);

  const Tokens system = numbered_prompt(100, 4);
  for (const int user : {5, 6}) cached(joined(system, numbered_prompt(300, user)));
  CHECK(cached(joined(system, numbered_prompt(300, 7))) == 96);
}

TEST_CASE("Only requests with equal salts share pages and states") {
  SchedulerOptions options = roomy();
  options.state_slots = GENERATE(0, 16);
  Rig rig(options);
  RequestId id = 0;
  for (const auto& [salt, cached] : {std::pair{"a", 0}, {"", 0}, {"b", 0}, {"a", 32}, {"", 32}}) {
    rig.add(++id, numbered_prompt(40, 1), {.max_tokens = 1, .cache_salt = salt});
    rig.drain();
    CHECK(rig.results[id].cached_tokens == cached);
  }
}

TEST_CASE("The page pool's counts and cache follow a plain model of holders and contents") {
  constexpr int kPages = 12;
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    PagePool pool(kPages);
    Tokens holds;
    std::map<std::int32_t, Tokens> contents;
    for (int move = 0; move < 1000; ++move) {
      const Tokens tokens(kPageTokens, static_cast<std::int32_t>(random() % 16));
      const PagePool::Key key{0, TokenRun{tokens}.page(0)};
      if (!holds.empty() && random() % 2 == 0) {
        std::ranges::shuffle(holds, random);
        pool.release(std::span(holds).last(1));
        holds.pop_back();
      } else if (const auto hit = pool.find(key)) {
        REQUIRE(contents.at(hit->page) == tokens);
        pool.share(holds.emplace_back(hit->page));
      } else if (pool.available() > 0) {
        const std::int32_t page = pool.allocate();
        REQUIRE(std::ranges::count(holds, page) == 0);
        contents[holds.emplace_back(page)] = tokens;
        if (random() % 3 > 0) pool.remember(page, key);
      }
      REQUIRE(pool.used() == std::ssize(std::set(holds.begin(), holds.end())));
    }
    pool.release(holds);
    REQUIRE(pool.available() == kPages);
  }
}

}  // namespace
}  // namespace yoke::simulated
