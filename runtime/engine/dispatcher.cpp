#include "runtime/engine/dispatcher.h"

#include "runtime/engine/loading.h"
#include "runtime/engine/sampling.h"

namespace yoke {

Dispatcher::Dispatcher(Job& job, const LoadedModel& model, const Tokenizer* tokenizer)
    : progress_(job.progress()),
      info_(model.info),
      tokenizer_(tokenizer),
      end_tokens_(info_.defaults.end_tokens),
      max_sequences_(model.scheduling.limits.sequences),
      pipelined_(model.scheduling.stages > 1),
      scheduler_(model.scheduling, model.speculation->make_drafter([this](std::span<const StepPlan> plans) {
        return worker_.run_draft_model(plans);
      })),
      worker_(job, model) {
  std::erase_if(end_tokens_, [&](int token) { return token < 0 || token >= info_.config.vocabulary; });
}

void Dispatcher::run() {
  while (read_mail()) {
    progress_.throw_if_failed();
    pull_requests();
    advance();
  }
  while (!replies_.empty()) finish(replies_.begin()->first, {.finish = FinishReason::cancelled});
  while (scheduler_.steps_in_flight() > 0) scheduler_.complete_step(worker_.collect());
  worker_.dismiss();
  source_ = nullptr;
  publish();
}

// Submits the steps that can be planned, and then waits for the oldest, or for mail.
void Dispatcher::advance() {
  std::optional<Step> step;
  while ((step = scheduler_.plan_step())) {
    for (const SequenceId id : step->started) replies_.at(id).leave_queue();
    worker_.submit(*step);
    ++counts_.steps;
    if (!step->plan.masked) continue;
    // A step that runs ahead gets its masks once the one before it has drawn its tokens.
    if (!pipelined_ && scheduler_.steps_in_flight() > 1) break;
    supply_masks(*step);
  }
  publish();
  if (scheduler_.steps_in_flight() == 0) {
    worker_.rest();
    return wait_for_mail();
  }
  deliver(scheduler_.complete_step(worker_.collect()));
  if (step) supply_masks(*step);
}

void Dispatcher::supply_masks(const Step& step) {
  std::vector<SequenceId> owners;
  std::vector<MaskThreads::Task> tasks;
  for (const Step::Draw& draw : step.constrained) {
    MaskThreads::Task task = replies_.contains(draw.id) ? replies_.at(draw.id).mask_task(draw.draft) : nullptr;
    if (!task) continue;
    owners.push_back(draw.id);
    tasks.push_back(std::move(task));
  }
  const std::vector<std::string> errors = mask_threads_.run(std::move(tasks));
  for (std::size_t i = 0; i < owners.size(); ++i) {
    if (!errors[i].empty()) finish(owners[i], {.finish = FinishReason::error, .error = errors[i]});
  }

  masks_.of_request.assign(step.plan.requests.size(), -1);
  masks_.words.clear();
  for (const Step::Draw& draw : step.constrained) {
    if (!replies_.contains(draw.id)) continue;
    const int words = mask_words(info_.config.vocabulary);
    const int masked = replies_.at(draw.id).write_masks(draw.draft, draw.request, words, masks_);
    if (masked < std::ssize(draw.draft)) scheduler_.cut_draft(draw.id, masked);
  }
  worker_.supply_masks(masks_);
}

bool Dispatcher::read_mail() {
  Mail mail;
  {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(has_mail_, false)) return true;
    std::swap(mail, mail_);
    published_.waiting += std::exchange(mailed_choices_, 0);
  }
  for (Arrival& arrival : mail.requests) accept(std::move(arrival));
  for (const RequestId id : mail.cancellations) cancel_choices(id);
  if (mail.source != nullptr) source_ = mail.source;
  return !mail.close;
}

void Dispatcher::pull_requests() {
  while (source_ != nullptr && std::ssize(replies_) < max_sequences_) {
    std::optional<Request> request = source_->next();
    progress_.advance();
    if (!request) {
      if (source_->exhausted()) source_ = nullptr;
      return;
    }
    check_request(request->prompt, request->sampling, info_, tokenizer_ != nullptr);
    std::unique_lock lock(mutex_);
    Arrival arrival = number(std::move(*request));
    lock.unlock();
    accept(std::move(arrival));
  }
}

Dispatcher::Arrival Dispatcher::number(Request request) {
  const RequestId id = std::exchange(next_id_, next_id_ + request.n);
  return {id, Reply::Clock::now(), std::move(request)};
}

std::shared_ptr<const Request> Dispatcher::open_replies(Arrival arrival) {
  auto request = std::make_shared<const Request>(std::move(arrival.request));
  for (int choice = 0; choice < request->n; ++choice) {
    replies_.try_emplace(arrival.id + choice, request, choice, arrival.time, tokenizer_, end_tokens_);
  }
  return request;
}

void Dispatcher::accept(Arrival arrival) {
  fill_defaults(arrival.request.sampling, info_);
  counts_.prompt_tokens += arrival.request.prompt.tokens.size();
  const RequestId id = arrival.id;
  scheduler_.add(id, open_replies(std::move(arrival)), end_tokens_);
}

void Dispatcher::cancel_choices(RequestId id) {
  for (auto next = replies_.lower_bound(id); next != replies_.end() && next->first - next->second.choice() == id;) {
    finish(next++->first, {.finish = FinishReason::cancelled});
  }
}

void Dispatcher::deliver(std::vector<Outcome> outcomes) {
  for (Outcome& outcome : outcomes) {
    const SequenceId id = outcome.id;
    if (!replies_.contains(id)) continue;  // It has stopped within an accepted draft.
    Reply& reply = replies_.at(id);
    std::optional<Event> event = reply.event_for(std::move(outcome));
    if (!event) continue;
    counts_.cached_tokens += event->cached_tokens;
    counts_.generated_tokens += event->token ? 1 : 0;
    if (event->finish) {
      finish(id, std::move(*event));
    } else {
      reply.send(std::move(*event));
    }
  }
}

void Dispatcher::finish(SequenceId id, Event&& last) {
  scheduler_.remove(id);
  if (info_.longest_draft > 0) last.accepted_draft_tokens = replies_.at(id).accepted_draft_tokens();
  replies_.extract(id).mapped().send(std::move(last));
}

void Dispatcher::publish() {
  counts_.waiting = scheduler_.waiting();
  counts_.running = scheduler_.running();
  counts_.used_pages = scheduler_.used_pages();
  counts_.preemptions = scheduler_.preemptions();
  counts_.drafts = scheduler_.draft_counts();
  const std::lock_guard lock(mutex_);
  published_ = counts_;
  busy_ = !replies_.empty() || source_ != nullptr || scheduler_.steps_in_flight() > 0 || has_mail_;
  if (!busy_) drained_.notify_all();
}

void Dispatcher::wait_for_mail() {
  // The limit is for asking the source again, and for noticing a failure elsewhere.
  const std::chrono::milliseconds limit(source_ != nullptr ? 5 : 100);
  std::unique_lock lock(mutex_);
  mail_arrived_.wait_for(lock, limit, [this] { return has_mail_; });
}

void Dispatcher::fail(const Verdict& verdict) noexcept {
  std::unique_lock lock(mutex_);
  closed_ = true;
  Mail mail = std::exchange(mail_, {});
  mailed_choices_ = 0;
  lock.unlock();
  for (Arrival& arrival : mail.requests) open_replies(std::move(arrival));
  for (const auto& [id, reply] : std::exchange(replies_, {})) {
    try {
      reply.send({.finish = FinishReason::error, .error = verdict.message, .job_failed = true});
    } catch (...) {
      log::debug("the listener of request {} threw on its last event", id);
    }
  }
  lock.lock();
  failure_ = verdict;
  drained_.notify_all();
}

template <class Change>
bool Dispatcher::post(Change change) {
  const std::lock_guard lock(mutex_);
  if (closed_) return false;
  change();
  has_mail_ = busy_ = true;
  mail_arrived_.notify_one();
  return true;
}

std::vector<RequestId> Dispatcher::submit(std::vector<Request> requests) {
  std::vector<RequestId> ids;
  const bool accepted = post([&] {
    for (Request& request : requests) {
      mailed_choices_ += request.n;
      ids.push_back(mail_.requests.emplace_back(number(std::move(request))).id);
    }
  });
  if (accepted) return ids;
  progress_.throw_if_failed();
  throw RunError("the engine is closed");
}

void Dispatcher::pull_from(RequestSource& source) {
  post([&] { mail_.source = &source; });
}

void Dispatcher::cancel(RequestId id) {
  post([&] { mail_.cancellations.push_back(id); });
}

void Dispatcher::request_close() {
  post([&] { mail_.close = closed_ = true; });
}

bool Dispatcher::drain_for(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  const bool drained = drained_.wait_for(lock, limit, [this] { return !busy_ || failure_; });
  if (failure_) throw JobError(*failure_);
  return drained;
}

EngineStats Dispatcher::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = published_;
  stats.waiting += mailed_choices_;
  return stats;
}

}  // namespace yoke
