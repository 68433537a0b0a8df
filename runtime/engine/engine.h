#pragma once
// The runtime as the CLI, the server and the C API use it:
//
//   return run_job(read_settings, [&](Job& job) {
//     Engine engine(job, options);  // Every rank.
//     if (job.leads()) {
//       engine.submit({engine.text_prompt("Hello"), sampling, listener});
//       engine.drain();
//     }
//     engine.close();  // The other ranks work in the background until their leader gets here.
//     return 0;
//   });
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/determinism.h"
#include "runtime/base/json.h"
#include "runtime/engine/job.h"
#include "runtime/engine/request.h"
#include "runtime/engine/speculation/options.h"
#include "runtime/model/config.h"
#include "runtime/model/footprint.h"
#include "runtime/text/chat_model.h"

namespace yoke {

inline constexpr int kMaxContext = 1 << 24;  // Keeps page arithmetic within an int.

// runtime/request/options.cpp holds these to their ranges.

struct EngineOptions {
  std::string model;                    // A folder or hub id.
  std::optional<DType> dtype;           // Unset is the checkpoint's.
  std::string quantization = "auto";    // "fp8" converts a dense checkpoint. Other methods must be the checkpoint's.
  std::optional<DType> kv_cache_dtype;  // Unset is `dtype`.
  bool random_weights = false;
  std::optional<int> max_model_len;  // Unset is the model's, or what fits.
  double gpu_memory_utilization = 0.9;
  int max_num_seqs = 256;
  std::optional<int> max_num_batched_tokens;  // Unset suits the model: see step_rows().
  bool enable_prefix_caching = true;
  Determinism deterministic = Determinism::run;
  std::optional<int> kv_cache_tokens;  // An upper bound on the KV cache. Unset is what fits; on the CPU, 2 GiB.
  // Queues a step before the last one's tokens are known. Unset is on for CUDA. Pipelines overlap batches instead.
  std::optional<bool> run_ahead;
  // For benchmarks: no sequence decodes while a prompt can be prefilled. Requests submitted together then get their
  // first tokens, and from there decode in step with each other, starting at exactly their prompts' lengths.
  bool prefill_first = false;
  bool offline = false;  // Nobody waits on a stream, so a first token may come a step later if that saves work.
  SpeculationOptions speculation;
  ChatOptions chat;

  // An expert sees a small share of a step's rows, and needs a few hundred to keep the tensor cores busy. A CPU gains
  // nothing from long steps, and every other request would wait seconds for each.
  [[nodiscard]] int step_rows(bool cuda, bool has_experts) const {
    return max_num_batched_tokens.value_or(!cuda ? std::clamp(2 * max_num_seqs, 512, 2048) : has_experts ? 8192 : 2048);
  }
};

// Fixed once the engine is open.
struct ModelInfo {
  std::filesystem::path folder;
  ModelConfig config;
  GenerationDefaults defaults;
  std::string identity;  // Checkpoint::identity()
  DType dtype;
  Footprint footprint;  // This rank's.
  int max_model_len;
  int kv_pages;
  std::string device_name;
  int max_sequences;                           // That run at once.
  std::optional<std::uint64_t> weight_digest;  // Where loading had to work it out.
  int longest_draft = 0;                       // 0 without speculation.
};

struct EngineStats {
  int waiting = 0;
  int running = 0;
  int used_pages = 0;  // Held by sequences. Pages that only the prefix cache remembers are free.
  std::uint64_t steps = 0;
  std::uint64_t prompt_tokens = 0;
  std::uint64_t cached_tokens = 0;  // Of prompt_tokens.
  std::uint64_t generated_tokens = 0;
  std::uint64_t preemptions = 0;
  DraftCounts drafts;

  bool operator==(const EngineStats&) const = default;
};

// Hands over requests as the scheduler has room, so that batches, and with them every bit of the results, do not
// depend on timing. Called on the step thread. An exception fails the job, so check() each request first.
class RequestSource {
 public:
  virtual ~RequestSource() = default;
  // Empty when it has none for now: it is asked again after the next step, or a few milliseconds.
  virtual std::optional<Request> next() = 0;
  // True once next() will give no more.
  [[nodiscard]] virtual bool exhausted() = 0;
};

// Every method is safe from any thread. Those about prompts and requests are for a replica's leader.
class Engine {
 public:
  // Collective: starts the job's back end, loads the model and starts the step thread. One engine a job.
  Engine(Job& job, const EngineOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Like close(), but never throws. Declare listeners' state before the engine, or close() it first.
  ~Engine();

  [[nodiscard]] const ModelInfo& info() const;
  // Null where the folder has none: events then have no text.
  [[nodiscard]] const Tokenizer* tokenizer() const;
  // Throws InputError where the folder has no tokenizer or no chat template.
  [[nodiscard]] ChatModel chat_model() const;

  // These three do their work on the calling thread, and throw InputError.
  [[nodiscard]] Prompt text_prompt(std::string_view text) const;
  // The arguments are those of ChatTemplate::render().
  [[nodiscard]] Prompt chat_prompt(const Json& messages, const Json* variables = nullptr) const;
  // Refuses unknown token ids, and a prompt that leaves no room in the context for a token.
  void check(const Prompt& prompt, const SamplingOptions& sampling) const;
  // For SamplingOptions::grammar; see runtime/grammar/formats.h. A new format may take seconds, so this is not for the
  // step thread. Throws an InputError that names what cannot be enforced, or RunError if the host is too busy.
  [[nodiscard]] std::shared_ptr<const Grammar> compile(const Json& format) const;

  // Throws as check() does, and RunError once the engine is closed or has failed. Otherwise the listener is sure to
  // get a last event.
  RequestId submit(Request request);
  // All or none, and they reach the scheduler together.
  std::vector<RequestId> submit(std::vector<Request> requests);
  // One source at a time, which must live until drain() has returned true or close() has returned.
  void pull_from(RequestSource& source);
  // Returns at once; the last event follows. Does nothing for a request that has finished.
  void cancel(RequestId id);

  // Waits until every request has had its last event and the source is exhausted. Both throw JobError once the job
  // has failed; drain_for() returns false when the time is up.
  void drain();
  bool drain_for(std::chrono::milliseconds limit);

  [[nodiscard]] EngineStats stats() const;
  // As Executor::experts_read(), for an idle engine.
  [[nodiscard]] std::uint64_t experts_read() const;

  // On a leader, cancels what is unfinished and stops its replica's step threads; on the others, waits for that.
  // No listener runs after it. Throws JobError if the job has failed. Job::backend() is then free for other use.
  void close();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace yoke
