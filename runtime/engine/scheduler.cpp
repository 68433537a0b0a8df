#include "runtime/engine/scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/dtype.h"
#include "runtime/base/error.h"

namespace yoke {
namespace {

int pages_for(int tokens) { return ceil_div(tokens, kPageTokens); }

PagePool::PageTokens page_of(const std::vector<std::int32_t>& tokens, std::size_t page) {
  return PagePool::PageTokens(&tokens[page * kPageTokens], kPageTokens);
}

}  // namespace

void Scheduler::add(RequestId id, std::vector<std::int32_t> prompt, const SamplingOptions& sampling) {
  const int size = static_cast<int>(prompt.size());
  const int room = options_.limits.context - size;
  Penalties penalties(sampling, prompt);
  Sequence sequence{.id = id,
                    .tokens = std::move(prompt),
                    .prompt_size = size,
                    .max_size = size + std::max(1, std::min(sampling.max_tokens.value_or(room), room)),
                    .sampling = {.temperature = sampling.temperature.value_or(1),
                                 .top_k = std::max(0, sampling.top_k.value_or(0)),
                                 .top_p = sampling.top_p.value_or(1),
                                 .min_p = sampling.min_p.value_or(0),
                                 .seed = sampling.seed.value_or(0),
                                 .top_logprobs = sampling.top_logprobs},
                    .penalties = std::move(penalties),
                    .scored = sampling.prompt_logprobs ? 0 : size - 1};
  waiting_.push_back(&sequences_.emplace(id, std::move(sequence)).first->second);
}

void Scheduler::remove(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  if (std::erase(running_, &sequence) == 0) std::erase(waiting_, &sequence);
  release(sequence);
  sequences_.erase(id);
}

void Scheduler::release(Sequence& sequence) {
  pool_.release(sequence.pages);
  sequence.pages.clear();
  sequence.planned = sequence.remembered_pages = 0;
  sequence.prefix = 0;
}

bool Scheduler::may_plan() const {
  if (in_flight_.empty()) return true;
  if (options_.stages > 1) return steps_in_flight() < std::min(options_.stages, kMaxStepsInFlight);
  // Leaving a penalized sequence out of every other step would cost it more than running ahead gains the rest.
  return options_.run_ahead && in_flight_.size() == 1 && std::ranges::none_of(running_, [](const Sequence* sequence) {
           return sequence->draws_in_flight > 0 && sequence->penalties.depend_on_output();
         });
}

std::optional<Step> Scheduler::plan_step() {
  if (!may_plan()) return std::nullopt;
  Batch batch{.rows = options_.limits.rows, .requests = options_.limits.sequences};
  if (options_.prefill_first) take_prompts(batch);
  if (batch.shares.empty()) take_decodes(batch);
  if (!options_.prefill_first) take_prompts(batch);
  if (batch.shares.empty()) return std::nullopt;

  std::stable_partition(batch.shares.begin(), batch.shares.end(),
                        [](const Batch::Share& share) { return share.rows == 1; });
  Step step;
  in_flight_.emplace_back();
  for (const Batch::Share& share : batch.shares) write_share(*share.sequence, share.rows, step);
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
  if (std::ssize(sequence.pages) >= pages_for(sequence.size())) return true;
  while (pool_.available() == 0) {
    Sequence& youngest = *running_.back();
    running_.pop_back();
    release(youngest);
    waiting_.push_front(&youngest);
    ++preemptions_;
    batch.preempted = true;
    if (&youngest == &sequence) return false;
  }
  sequence.pages.push_back(pool_.allocate());
  return true;
}

void Scheduler::take_prompts(Batch& batch) {
  int growing = 0;
  for (Sequence* sequence : running_) {
    if (sequence->will_grow()) ++growing;
    if (!sequence->decoding()) take(*sequence, batch);
  }
  while (!waiting_.empty() && !batch.preempted && running() < options_.limits.sequences && batch.rows > 0 &&
         batch.requests > 0) {
    Sequence& next = *waiting_.front();
    // A spare page for each sequence that will need one keeps the newcomer from being preempted at once.
    if (next.draws_in_flight > 0 || !admit(next, growing)) return;
    waiting_.pop_front();
    running_.push_back(&next);
    if (next.will_grow()) ++growing;
    take(next, batch);
  }
}

// Takes the pages for all of its tokens, as many of them as possible from the prefix cache.
bool Scheduler::admit(Sequence& sequence, int reserved_pages) {
  // The last token, and any that are still to be scored, must be computed for their logits.
  const int reusable = sequence.scored < sequence.prompt_size - 1 ? sequence.scored : sequence.known() - 1;
  std::vector<std::int32_t> pages;
  PrefixId prefix = 0;
  int needed = pages_for(sequence.known());
  while (options_.prefix_caching && std::ssize(pages) < reusable / kPageTokens) {
    const auto hit = pool_.find(prefix, page_of(sequence.tokens, pages.size()));
    if (!hit) break;
    pages.push_back(hit->page);
    prefix = hit->prefix;
    if (pool_.is_held(hit->page)) --needed;
  }
  if (pool_.available() < needed + reserved_pages) return false;

  for (const std::int32_t page : pages) pool_.share(page);
  sequence.prefix = prefix;
  sequence.remembered_pages = static_cast<int>(pages.size());
  sequence.planned = sequence.remembered_pages * kPageTokens;
  if (sequence.cached_tokens < 0) sequence.cached_tokens = sequence.planned;
  while (std::ssize(pages) < pages_for(sequence.known())) pages.push_back(pool_.allocate());
  sequence.pages = std::move(pages);
  return true;
}

// Gives it as many of the rows that it wants as the batch has room for, if any.
void Scheduler::take(Sequence& sequence, Batch& batch) {
  const int edits = static_cast<int>(sequence.penalties.edits().size());
  if (batch.rows == 0 || batch.requests == 0 || edits > batch.edits) return;
  int end = std::min(sequence.size(), sequence.planned + batch.rows);
  int requests = end == sequence.size() ? 1 : 0;
  if (sequence.scored < sequence.prompt_size - 1) {
    end = std::min(end, sequence.scored + batch.requests);
    requests = std::max(0, end - sequence.scored);
  }
  const int rows = end - sequence.planned;
  batch.shares.push_back({&sequence, rows});
  batch.rows -= rows;
  batch.requests -= requests;
  batch.edits -= edits;
  remember_pages(sequence, end);
}

void Scheduler::remember_pages(Sequence& sequence, int end) {
  if (!options_.prefix_caching) return;
  for (int& page = sequence.remembered_pages; page < std::min(end, sequence.known()) / kPageTokens; ++page) {
    sequence.prefix = pool_.remember(sequence.pages[page], sequence.prefix, page_of(sequence.tokens, page));
  }
}

void Scheduler::write_share(Sequence& sequence, int rows, Step& step) {
  StepPlan& plan = step.plan;
  const int begin = sequence.planned;
  const int end = begin + rows;
  const int first_row = static_cast<int>(plan.tokens.size());
  step.has_prefill = step.has_prefill || !sequence.decoding();
  plan.sequences.push_back({first_row, rows, end, static_cast<std::int32_t>(plan.pages.size())});
  plan.pages.insert(plan.pages.end(), sequence.pages.begin(), sequence.pages.begin() + pages_for(end));
  for (int position = begin; position < end; ++position) {
    plan.tokens.push_back(position < sequence.known() ? sequence.tokens[position]
                                                      : pending_token(sequence.last_request));
  }
  sequence.planned = end;

  for (; sequence.scored < std::min(end, sequence.prompt_size - 1); ++sequence.scored) {
    plan.requests.push_back({.row = first_row + sequence.scored - begin,
                             .forced_token = sequence.tokens[sequence.scored + 1],
                             .top_logprobs = sequence.sampling.top_logprobs});
    in_flight_.back().push_back({sequence.id, true});
  }
  if (end < sequence.size()) return;

  const std::vector<LogitEdit>& edits = sequence.penalties.edits();
  sequence.last_request = static_cast<int>(plan.requests.size());
  SampleRequest& request = plan.requests.emplace_back(sequence.sampling);
  request.row = first_row + rows - 1;
  request.draw = end - sequence.prompt_size;
  request.first_edit = static_cast<std::int32_t>(plan.edits.size());
  request.edits = static_cast<std::int32_t>(edits.size());
  plan.edits.insert(plan.edits.end(), edits.begin(), edits.end());
  in_flight_.back().push_back({sequence.id, false});
  ++sequence.draws_in_flight;
}

std::vector<Outcome> Scheduler::complete_step(std::span<const Sample> samples) {
  const std::vector<Expected> expected = std::move(in_flight_.front());
  in_flight_.pop_front();
  if (samples.size() != expected.size()) throw RunError("a step returned the wrong number of samples");

  std::vector<Outcome> outcomes;
  outcomes.reserve(samples.size());
  for (std::size_t i = 0; i < samples.size(); ++i) {
    const auto found = sequences_.find(expected[i].id);
    if (found == sequences_.end()) continue;
    Sequence& sequence = found->second;
    const Sample& sample = samples[i];
    if (std::isnan(sample.chosen.logprob)) {
      throw RunError(
          "the model's logits are NaN or infinite. The checkpoint may hold bad values, or its activations may "
          "overflow float16 (try --dtype bfloat16)");
    }
    if (!expected[i].from_prompt) {
      sequence.tokens.push_back(sample.chosen.token);
      sequence.penalties.count_output(sample.chosen.token);
      --sequence.draws_in_flight;
    }
    ScoredToken token{
        sample.chosen.token, sample.chosen.logprob, {sample.top, sample.top + sequence.sampling.top_logprobs}};
    outcomes.push_back({sequence.id, std::move(token), expected[i].from_prompt, sequence.known() == sequence.max_size,
                        sequence.cached_tokens});
  }
  return outcomes;
}

}  // namespace yoke
