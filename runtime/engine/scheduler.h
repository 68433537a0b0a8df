#pragma once
// Turns requests into steps. It knows tokens and pages, but no device, rank, clock or text: the same calls always
// give the same plans.
//
// It relies on steps running in the order planned, and on a layer storing all of a step's keys and values before it
// attends. So a page may be shared as soon as its writing is planned, and reused as soon as its holder is gone.
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/backend/step_plan.h"
#include "runtime/engine/sequence.h"
#include "runtime/engine/speculation/draft_policy.h"
#include "runtime/engine/speculation/options.h"

namespace yoke {

struct SchedulerOptions {
  StepLimits limits;
  int pages = 0;  // These four are CacheSize's.
  int window_pages = 0;
  int window = 0;
  int state_slots = 0;
  bool prefix_caching = true;
  int stages = 1;          // Of a pipeline, each of which gets a batch of its own.
  bool run_ahead = false;  // Only without a pipeline: the first stage never sees the last one's samples.
  bool prefill_first = false;
  int row_multiple = 1;  // A step of fewer rows costs as much as the next multiple.
  DraftPolicy drafts;
};

struct Step {
  struct Draw {
    SequenceId id;
    int request;  // Of the plan's.
    Draft draft;  // The next requests follow its tokens.
  };

  StepPlan plan;
  bool has_prefill = false;
  std::vector<SequenceId> started;  // Those that have left the queue for the first time.
  std::vector<Draw> constrained;    // Each may need a mask.
};

struct Outcome {
  SequenceId id;
  ScoredToken token;
  bool from_prompt = false;  // A score of one of the prompt's tokens, not a new one.
  bool at_limit = false;     // The last token that the sequence may have.
  bool failed = false;       // Its logits are not finite, so there is no token.
  bool drafted = false;      // It was guessed, so the same step has another outcome.
  int cached_tokens = 0;
};

class Scheduler {
 public:
  // A drafter runs inside plan_step(). Without a pipeline, no step is then in flight.
  explicit Scheduler(const SchedulerOptions& options, std::unique_ptr<Drafter> drafter = nullptr)
      : options_(options),
        tables_({options.pages, options.window_pages, options.window, options.state_slots}),
        drafter_(std::move(drafter)) {}

  // Adds a sequence for each choice, which draws at least one token. The request has been checked, and has its
  // defaults filled in.
  void add(RequestId id, const std::shared_ptr<const Request>& request, std::span<const int> end_tokens = {});
  // Frees its pages. It may be in steps that are in flight, which then give no outcome for it.
  void remove(SequenceId id);

  // Empty when nothing can be done before the oldest step is complete, or there is nothing to do.
  std::optional<Step> plan_step();
  // Accepts no more than `length` tokens of the sequence's draft in flight.
  void cut_draft(SequenceId id, int length) { sequences_.at(id).draft.resize(length); }
  // Takes the oldest step's samples. Remove each sequence that has failed or is at its limit. One that is removed
  // earlier may have outcomes left.
  std::vector<Outcome> complete_step(std::span<const Sample> samples);

  [[nodiscard]] int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int used_pages() const { return tables_.used_pages(); }
  [[nodiscard]] std::uint64_t preemptions() const { return preemptions_; }
  [[nodiscard]] const DraftCounts& draft_counts() const { return draft_counts_; }

 private:
  // A step in the making, and the room left in it.
  struct Batch {
    struct Share {
      Sequence* sequence;
      int rows;
      bool saves_state;
    };
    std::vector<Share> shares;
    int rows;
    int requests;
    int edits = kMaxStepEdits;
    int spare_pages = 0;  // One for each sequence that will grow, so that a newcomer is not preempted at once.
    bool preempted = false;
    std::vector<SequenceId> started;
  };

  struct Expected {
    SequenceId id;
    int failures;  // A sample that was asked for before the latest failure is void.
    bool from_prompt;
    int drafted = 0;  // So many more samples follow.
  };

  [[nodiscard]] bool may_plan() const;
  [[nodiscard]] bool recurrent() const { return options_.state_slots > 0; }
  void take_decodes(Batch& batch);
  bool make_room(Sequence& sequence, Batch& batch);
  [[nodiscard]] int rows_for_prompts(const Batch& batch) const;
  void take_prompts(Batch& batch);
  void take_short_prompts(Sequence& oldest, Batch& batch);
  [[nodiscard]] std::vector<Sequence*> prompts_within(int rows) const;
  [[nodiscard]] bool may_admit(const Batch& batch) const;
  bool admit(Sequence& sequence, Batch& batch);
  bool take(Sequence& sequence, Batch& batch);
  void write_share(const Batch::Share& share, Step& step);
  void preempt_youngest(Batch& batch);
  void write_draws(Sequence& sequence, Step& step);
  [[nodiscard]] bool awaits_drafts() const;
  void take_drafts(Batch& batch);
  int settle_draft(Sequence& sequence, std::span<const Sample> samples);
  void take_samples(Sequence& sequence, bool from_prompt, std::span<const Sample> samples,
                    std::vector<Outcome>& outcomes);
  void release(Sequence& sequence);
  void requeue(Sequence& sequence);
  bool try_again(Sequence& sequence);

  SchedulerOptions options_;
  PageTables tables_;
  std::unique_ptr<Drafter> drafter_;
  std::unordered_map<SequenceId, Sequence> sequences_;
  std::deque<Sequence*> waiting_;
  std::vector<Sequence*> running_;               // Oldest first.
  std::deque<std::vector<Expected>> in_flight_;  // [steps, requests]
  std::uint64_t preemptions_ = 0;
  DraftCounts draft_counts_{.longest = options_.drafts.longest};
};

}  // namespace yoke
