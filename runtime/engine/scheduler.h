#pragma once
// Turns requests into steps. It knows tokens and pages, but no device, rank, clock or text: the same calls always
// give the same plans.
//
// It relies on steps running in the order planned, and on a layer storing all of a step's keys and values before it
// attends. So a page may be shared as soon as its writing is planned, and reused as soon as its holder is gone.
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/backend/step_plan.h"
#include "runtime/engine/page_pool.h"
#include "runtime/engine/penalties.h"
#include "runtime/engine/request.h"

namespace yoke {

struct SchedulerOptions {
  StepLimits limits;
  int pages = 0;  // Enough for limits.context.
  bool prefix_caching = true;
  int stages = 1;          // Of a pipeline, each of which gets a batch of its own.
  bool run_ahead = false;  // Only without a pipeline: the first stage never sees the last one's samples.
  bool prefill_first = false;
};

struct Step {
  StepPlan plan;
  bool has_prefill = false;
};

struct Outcome {
  RequestId id;
  ScoredToken token;
  bool from_prompt;  // A score of one of the prompt's tokens, not a new one.
  bool at_limit;     // The last token that the sequence may have.
  int cached_tokens;
};

class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options) : options_(options), pool_(options.pages) {}

  // `sampling` has been checked, and has its defaults filled in. The sequence draws at least one token.
  void add(RequestId id, std::vector<std::int32_t> prompt, const SamplingOptions& sampling);
  // Frees its pages. It may be in steps that are in flight, which then give no outcome for it.
  void remove(RequestId id);

  // Empty when nothing can be done before the oldest step is complete, or there is nothing to do.
  std::optional<Step> plan_step();
  // Takes the oldest step's samples. Remove each sequence that is at its limit. Throws RunError on NaN.
  std::vector<Outcome> complete_step(std::span<const Sample> samples);

  [[nodiscard]] int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int used_pages() const { return pool_.used(); }
  [[nodiscard]] std::uint64_t preemptions() const { return preemptions_; }

 private:
  struct Sequence {
    RequestId id;
    std::vector<std::int32_t> tokens;  // The prompt, and the output that has come back.
    int prompt_size;
    int max_size;
    SampleRequest sampling;
    Penalties penalties;
    int scored;  // Rows before this one need no prompt score.

    std::vector<std::int32_t> pages;
    int planned = 0;  // Tokens whose keys and values are cached, or will be by the steps in flight.
    int remembered_pages = 0;
    PrefixId prefix = 0;  // Of those pages.
    int cached_tokens = -1;
    int draws_in_flight = 0;
    int last_request = 0;  // The index of its latest draw in that draw's step.

    [[nodiscard]] int known() const { return static_cast<int>(tokens.size()); }
    [[nodiscard]] int size() const { return known() + draws_in_flight; }
    [[nodiscard]] bool decoding() const { return size() > prompt_size && planned + 1 >= size(); }
    [[nodiscard]] bool will_grow() const { return std::ssize(pages) * kPageTokens < max_size - 1; }
  };

  // A step in the making, and the room left in it.
  struct Batch {
    struct Share {
      Sequence* sequence;
      int rows;
    };
    std::vector<Share> shares;
    int rows;
    int requests;
    int edits = kMaxStepEdits;
    bool preempted = false;
  };

  struct Expected {
    RequestId id;
    bool from_prompt;
  };

  [[nodiscard]] bool may_plan() const;
  void take_decodes(Batch& batch);
  void take_prompts(Batch& batch);
  bool make_room(Sequence& sequence, Batch& batch);
  bool admit(Sequence& sequence, int reserved_pages);
  void take(Sequence& sequence, Batch& batch);
  void remember_pages(Sequence& sequence, int end);
  void write_share(Sequence& sequence, int rows, Step& step);
  void release(Sequence& sequence);

  SchedulerOptions options_;
  PagePool pool_;
  std::unordered_map<RequestId, Sequence> sequences_;
  std::deque<Sequence*> waiting_;
  std::vector<Sequence*> running_;               // Oldest first.
  std::deque<std::vector<Expected>> in_flight_;  // [steps, requests]
  std::uint64_t preemptions_ = 0;
};

}  // namespace yoke
