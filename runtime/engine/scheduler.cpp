#include "runtime/engine/scheduler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/engine/prefix_sharing.h"
#include "runtime/engine/reasoning_budget.h"

namespace yoke {
namespace {

void write_tables(const PageTable& table, int end, StepPlan& plan) {
  plan.pages.insert(plan.pages.end(), table.pages.begin(), table.pages.begin() + pages_for(end));
  if (table.window_pages.empty()) return;
  const auto held = table.window_pages.begin() + table.passed;
  plan.window_pages.insert(plan.window_pages.end(), table.passed, *held);
  plan.window_pages.insert(plan.window_pages.end(), held, table.window_pages.begin() + pages_for(end));
}

}  // namespace

void Scheduler::add(RequestId id, const std::shared_ptr<const Request>& request, std::span<const int> end_tokens) {
  const SamplingOptions& sampling = request->sampling;
  const std::vector<std::int32_t>& prompt = request->prompt.tokens;
  const int size = static_cast<int>(prompt.size());
  const int room = options_.limits.context - size;
  const int scored = sampling.prompt_logprobs ? 0 : size - 1;
  const auto first_end = std::ranges::find_first_of(prompt, end_tokens);
  // Choices share their prompt through the prefix cache: where that is off, under a salt that no other request has.
  const auto family = std::make_shared<const Sequence::Family>(
      Sequence::Family{request, options_.prefix_caching ? sampling.cache_salt : std::to_string(id),
                       options_.prefix_caching || request->n > 1,
                       first_end == prompt.end() ? 0 : static_cast<int>(first_end - prompt.begin())});
  Sequence sequence{.family = family,
                    .tokens = {.prompt = prompt, .salt = family->salt},
                    .max_size = size + std::max(1, std::min(sampling.max_tokens.value_or(room), room)),
                    .sampling = {.temperature = sampling.temperature.value_or(1),
                                 .top_k = std::max(0, sampling.top_k.value_or(0)),
                                 .top_p = sampling.top_p.value_or(1),
                                 .min_p = sampling.min_p.value_or(0),
                                 .top_logprobs = sampling.top_logprobs},
                    .penalties = Penalties(sampling, prompt, end_tokens),
                    .scored = scored,
                    .scores_back = scored};
  for (int choice = 0; choice < request->n; ++choice) {
    sequence.id = id + choice;
    sequence.sampling.seed = seed_of_request(sampling.seed.value_or(0), choice);
    waiting_.push_back(&sequences_.emplace(sequence.id, sequence).first->second);
  }
}

void Scheduler::remove(SequenceId id) {
  Sequence& sequence = sequences_.at(id);
  if (std::erase(running_, &sequence) == 0) std::erase(waiting_, &sequence);
  release(sequence);
  sequences_.erase(id);
}

void Scheduler::release(Sequence& sequence) {
  tables_.close(sequence.table);
  sequence.planned = 0;
  if (drafter_) drafter_->forget(sequence.id);
}

// Takes its pages and its state away, and puts it first in the queue, unless it is waiting already.
void Scheduler::requeue(Sequence& sequence) {
  if (std::erase(running_, &sequence) > 0) waiting_.push_front(&sequence);
  release(sequence);
}

void Scheduler::preempt_youngest(Batch& batch) {
  requeue(*running_.back());
  ++preemptions_;
  batch.preempted = true;
}

bool Scheduler::may_plan() const {
  if (in_flight_.empty()) return true;
  if (options_.stages > 1) return steps_in_flight() < std::min(options_.stages, kMaxStepsInFlight);
  return options_.run_ahead && in_flight_.size() == 1 && !awaits_drafts();
}

std::optional<Step> Scheduler::plan_step() {
  if (!may_plan()) return std::nullopt;
  Batch batch{.rows = options_.limits.rows, .requests = options_.limits.sequences};
  if (options_.prefill_first) take_prompts(batch);
  if (batch.shares.empty()) take_decodes(batch);
  if (!options_.prefill_first) {
    const int unused = batch.rows - rows_for_prompts(batch);
    batch.rows -= unused;
    take_prompts(batch);
    batch.rows += unused;
  }
  // Unfinished prompts may each hold window pages that another needs.
  while (batch.shares.empty() && in_flight_.empty() && !running_.empty()) {
    take_prompts(batch);
    if (batch.shares.empty()) preempt_youngest(batch);
  }
  if (batch.shares.empty()) return std::nullopt;
  if (drafter_ && (in_flight_.empty() || options_.stages > 1)) take_drafts(batch);

  std::ranges::stable_sort(batch.shares, {}, [](const Batch::Share& share) {
    return share.rows > 1 ? 2 : share.sequence->draft.empty() ? 0 : 1;
  });
  Step step{.started = std::move(batch.started)};
  in_flight_.emplace_back();
  for (const Batch::Share& share : batch.shares) write_share(share, step);
  return step;
}

void Scheduler::take_decodes(Batch& batch) {
  const auto fair_share = static_cast<std::size_t>(ceil_div(running(), options_.stages));
  // By index, because preemption takes sequences off the end.
  for (std::size_t i = 0; i < running_.size() && batch.shares.size() < fair_share; ++i) {
    Sequence& sequence = *running_[i];
    if (!sequence.decoding() || sequence.size() >= sequence.max_size) continue;
    if (sequence.draws_in_flight > 0 && options_.stages > 1) continue;
    if (!make_room(sequence, batch)) return;
    take(sequence, batch);
  }
}

// Preempts the youngest sequences, which are not in the batch yet, until this one has a page for its next token.
bool Scheduler::make_room(Sequence& sequence, Batch& batch) {
  while (tables_.reach(sequence.table) < sequence.size()) {
    const bool is_youngest = running_.back() == &sequence;
    preempt_youngest(batch);
    if (is_youngest) return false;
  }
  return true;
}

// Beside decodes, the prompts' last rows wait for the next step where they would only begin a multiple.
int Scheduler::rows_for_prompts(const Batch& batch) const {
  const int decodes = options_.limits.rows - batch.rows;
  if (options_.row_multiple == 1 || decodes == 0) return batch.rows;
  std::int64_t rows = decodes;
  for (const Sequence* sequence : running_) rows += sequence->decoding() ? 0 : sequence->size() - sequence->planned;
  const int admitted = std::min({waiting(), kLookAhead, options_.limits.sequences - running()});
  for (int i = 0; i < admitted && rows < options_.limits.rows; ++i)
    rows += waiting_[i]->size() - tables_.cached(waiting_[i]->tokens, waiting_[i]->reusable());
  const std::int64_t whole = rows - rows % options_.row_multiple;
  return whole > decodes ? static_cast<int>(std::min<std::int64_t>(whole - decodes, batch.rows)) : batch.rows;
}

// In order of arrival, but for short prompts behind a long one, and those that wait for a prefix.
void Scheduler::take_prompts(Batch& batch) {
  batch.spare_pages = static_cast<int>(std::ranges::count_if(running_, &Sequence::will_grow));
  const auto oldest = std::ranges::find_if_not(running_, &Sequence::decoding);
  if (oldest != running_.end()) take_short_prompts(**oldest, batch);
  for (Sequence* sequence : running_) {
    if (sequence->decoding() || std::ranges::count(batch.shares, sequence, &Batch::Share::sequence) > 0) continue;
    if (!take(*sequence, batch)) return;
  }
  for (int passed = 0; passed < std::min(waiting(), kLookAhead) && may_admit(batch);) {
    Sequence& next = *waiting_[passed];
    if (should_wait(next, running_, recurrent())) {
      ++passed;
    } else if (!admit(next, batch) || !take(next, batch)) {
      return;
    }
  }
}

// While the oldest prompt needs more steps, those of at most half the work may have half of each step.
void Scheduler::take_short_prompts(Sequence& oldest, Batch& batch) {
  const int left = oldest.size() - oldest.planned;
  const std::int64_t reach = tables_.reach(oldest.table);
  if (left <= (oldest.scoring() ? std::min(batch.rows, batch.requests) : batch.rows) || reach == oldest.planned) return;
  const int kept_rows = ceil_div(batch.rows, 2);
  const int kept_requests = ceil_div(batch.requests, 2);
  tables_.extend(oldest.table,
                 static_cast<int>(std::min<std::int64_t>(reach, oldest.planned + std::min(left, kept_rows))));
  batch.rows -= kept_rows;
  batch.requests -= kept_requests;
  for (Sequence* sequence : prompts_within(left / 2)) {
    if (batch.rows == 0) break;
    const bool is_running = !sequence->table.pages.empty();
    if (is_running || (may_admit(batch) && !should_wait(*sequence, running_, recurrent()) && admit(*sequence, batch))) {
      take(*sequence, batch);
    }
  }
  batch.rows += kept_rows;
  batch.requests += kept_requests;
}

// Running or waiting, with at most so many rows to go. The shortest comes first.
std::vector<Sequence*> Scheduler::prompts_within(int rows) const {
  std::multimap<int, Sequence*> by_rows;
  for (Sequence* sequence : running_) {
    if (!sequence->decoding()) by_rows.emplace(sequence->size() - sequence->planned, sequence);
  }
  for (int i = 0; i < waiting(); ++i) {
    Sequence* sequence = waiting_[i];
    const int cached = i < kLookAhead ? tables_.cached(sequence->tokens, sequence->reusable()) : 0;
    by_rows.emplace(sequence->size() - cached, sequence);
  }
  std::vector<Sequence*> prompts;
  for (const auto& [left, sequence] : by_rows) {
    if (left <= rows && std::ssize(prompts) < kLookAhead) prompts.push_back(sequence);
  }
  return prompts;
}

bool Scheduler::may_admit(const Batch& batch) const {
  return !batch.preempted && running() < options_.limits.sequences && batch.rows > 0 && batch.requests > 0;
}

// Moves it from the queue to the running sequences, if there are pages for its tokens and a slot for its state.
bool Scheduler::admit(Sequence& sequence, Batch& batch) {
  if (sequence.draws_in_flight > 0) return false;
  std::optional<PageTable> table = tables_.open(sequence.tokens, sequence.reusable(), batch.spare_pages);
  if (!table) return false;
  sequence.table = std::move(*table);
  sequence.planned = sequence.table.remembered * kPageTokens;
  sequence.borrowed = sequence.borrowed || sequence.planned > 0;
  if (sequence.cached_tokens < 0) {
    sequence.cached_tokens = sequence.planned;
    batch.started.push_back(sequence.id);
  }
  if (sequence.will_grow()) ++batch.spare_pages;
  waiting_.erase(std::ranges::find(waiting_, &sequence));
  running_.push_back(&sequence);
  return true;
}

// Gives it as many of the rows that it wants as there is room for. Returns whether that is all of them.
bool Scheduler::take(Sequence& sequence, Batch& batch) {
  if (batch.requests == 0 || sequence.penalties.edits() > batch.edits) return false;
  const int save = recurrent() ? next_save(sequence, waiting_) : sequence.size() + 1;
  const int wanted = std::min(save, sequence.size());
  int end = std::min(wanted, sequence.planned + batch.rows);
  end = static_cast<int>(std::min<std::int64_t>(end, tables_.reach(sequence.table)));
  int requests = end == sequence.size() ? 1 : 0;
  if (sequence.scoring()) {
    end = std::min(end, sequence.scored + batch.requests);
    requests = std::max(0, end - sequence.scored);
  }
  const int rows = end - sequence.planned;
  if (rows == 0) return false;
  batch.shares.push_back({&sequence, rows, end == save});
  batch.rows -= rows;
  batch.requests -= requests;
  batch.edits -= sequence.penalties.edits();
  tables_.extend(sequence.table, end);
  if (sequence.family->shares_pages) tables_.remember(sequence.table, sequence.tokens, end);
  return end == wanted;
}

void Scheduler::write_share(const Batch::Share& share, Step& step) {
  Sequence& sequence = *share.sequence;
  const int rows = share.rows;
  StepPlan& plan = step.plan;
  const int begin = sequence.planned;
  const int end = begin + rows;
  const int first_row = static_cast<int>(plan.tokens.size());
  step.has_prefill = step.has_prefill || !sequence.decoding();
  const auto drafted = static_cast<int>(sequence.draft.size());
  plan.sequences.push_back({first_row, rows + drafted, end + drafted, static_cast<std::int32_t>(plan.pages.size())});
  write_tables(sequence.table, end + drafted, plan);
  if (recurrent()) plan.states.push_back(tables_.advance_state(sequence.table, end, share.saves_state));
  for (int position = begin; position < end; ++position) {
    plan.tokens.push_back(position < sequence.known() ? sequence.tokens[position]
                                                      : pending_token(sequence.last_request));
  }
  sequence.planned = end;
  // This step has all its pages, so those given back are written again by a later one at the soonest.
  tables_.slide(sequence.table, sequence.tokens, end);

  for (; sequence.scoring() && sequence.scored < end; ++sequence.scored) {
    plan.requests.push_back({.row = first_row + sequence.scored - begin,
                             .forced_token = sequence.tokens[sequence.scored + 1],
                             .top_logprobs = sequence.sampling.top_logprobs});
    in_flight_.back().push_back({sequence.id, sequence.failures, true});
  }
  if (end == sequence.size()) write_draws(sequence, step);
}

// One for the plan's last row. Then the rows of the draft, each with a draw as if all before it had been accepted.
void Scheduler::write_draws(Sequence& sequence, Step& step) {
  StepPlan& plan = step.plan;
  const Draft& draft = sequence.draft;
  const auto drafted = static_cast<int>(draft.size());
  int draw = sequence.size() - sequence.tokens.prompt_size();
  const auto pending = sequence.draws_in_flight > 0 ? std::optional(plan.tokens.back()) : std::nullopt;
  sequence.last_request = static_cast<int>(plan.requests.size());
  const SamplingOptions& options = sequence.family->request->sampling;
  if (options.grammar || (options.reasoning_budget && draw + drafted >= options.reasoning_budget->tokens)) {
    plan.masked = true;
    step.constrained.push_back({sequence.id, sequence.last_request, draft});
  }
  const auto write_draw = [&](const Penalties& penalties) {
    SampleRequest& request = plan.requests.emplace_back(sequence.sampling);
    request.row = static_cast<std::int32_t>(plan.tokens.size()) - 1;
    request.draw = draw++;
    penalties.write_edits(request, plan.edits, pending);
  };
  write_draw(sequence.penalties);
  if (drafted > 0) {
    Penalties penalties = sequence.penalties;
    for (const std::int32_t token : draft) {
      plan.tokens.push_back(token);
      penalties.count_output(token);
      write_draw(penalties);
    }
  }
  in_flight_.back().push_back({sequence.id, sequence.failures, false, drafted});
  ++sequence.draws_in_flight;
}

// After NaN. It may have spread to any of the sequence's pages, even to those before its cause, since attention
// multiplies masked values by zero. So it may also have come from another's pages, or from a draft: then
// the sequence starts afresh, with neither.
bool Scheduler::try_again(Sequence& sequence) {
  tables_.forget(sequence.tokens);
  ++sequence.failures;
  if (!std::exchange(sequence.borrowed, false)) return false;
  requeue(sequence);
  sequence.draws_in_flight = 0;
  sequence.scored = sequence.scores_back;
  if (sequence.tokens.output.empty()) sequence.cached_tokens = 0;
  return true;
}

std::vector<Outcome> Scheduler::complete_step(std::span<const Sample> samples) {
  const std::vector<Expected> step = std::move(in_flight_.front());
  in_flight_.pop_front();
  std::size_t count = 0;
  for (const Expected& expected : step) count += 1 + expected.drafted;
  if (samples.size() != count) throw RunError("a step returned the wrong number of samples");

  std::vector<Outcome> outcomes;
  outcomes.reserve(count);
  for (const Expected& expected : step) {
    const std::span<const Sample> own = samples.first(1 + expected.drafted);
    samples = samples.subspan(own.size());
    const auto found = sequences_.find(expected.id);
    if (found == sequences_.end() || found->second.failures != expected.failures) continue;
    const int accepted = expected.drafted > 0 ? settle_draft(found->second, own) : 0;
    take_samples(found->second, expected.from_prompt, own.first(1 + accepted), outcomes);
  }
  return outcomes;
}

// A prompt's score, or the tokens of one draw: those accepted from a draft, and one more.
void Scheduler::take_samples(Sequence& sequence, bool from_prompt, std::span<const Sample> samples,
                             std::vector<Outcome>& outcomes) {
  if (std::ranges::any_of(samples, [](const Sample& sample) { return std::isnan(sample.chosen.logprob); })) {
    if (!try_again(sequence)) outcomes.push_back({.id = sequence.id, .failed = true});
    return;
  }
  if (from_prompt) {
    ++sequence.scores_back;
  } else {
    --sequence.draws_in_flight;
  }
  for (const Sample& sample : samples) {
    if (!from_prompt) {
      sequence.tokens.output.push_back(sample.chosen.token);
      sequence.penalties.count_output(sample.chosen.token);
    }
    outcomes.push_back({
        .id = sequence.id,
        .token = {sample.chosen.token,
                  sample.chosen.logprob,
                  {sample.top, sample.top + sequence.sampling.top_logprobs}},
        .from_prompt = from_prompt,
        .at_limit = sequence.known() == sequence.max_size,
        .drafted = &sample != &samples.back(),
        .cached_tokens = sequence.cached_tokens,
    });
  }
}

}  // namespace yoke
