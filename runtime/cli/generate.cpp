#include <atomic>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "runtime/base/log.h"
#include "runtime/batch/job.h"
#include "runtime/batch/start.h"
#include "runtime/cli/commands.h"
#include "runtime/request/options.h"

namespace yoke {
namespace {

Json chat_messages(const GenerateOptions& options, const std::string& turn) {
  Json messages = Json::array();
  if (options.system_prompt) messages.push_back({{"role", "system"}, {"content", *options.system_prompt}});
  messages.push_back({{"role", "user"}, {"content", turn}});
  return messages;
}

std::string as_json_lines(const GenerateOptions& options) {
  std::string lines;
  for (const std::string& prompt : options.prompts) lines += dump_json({{"prompt", prompt}}) + "\n";
  for (const std::string& turn : options.chats) lines += dump_json({{"messages", chat_messages(options, turn)}}) + "\n";
  return lines;
}

// Replies that are generated together and printed one after the other, each as it arrives.
class Transcript {
 public:
  // `heading` is printed before the reply.
  Listener add(std::string heading) {
    replies_.push_back({std::move(heading)});
    return [this, index = replies_.size() - 1](Event&& event) {
      const std::lock_guard lock(mutex_);
      Reply& reply = replies_[index];
      reply.unprinted += event.text;
      reply.finished = event.finish && event.finish != FinishReason::cancelled && !event.job_failed;
      if (!reply.finished || event.error.empty()) return;
      log::error("reply {} failed: {}", index + 1, event.error);
      failed_ = true;
    };
  }

  [[nodiscard]] bool failed() const { return failed_; }

  std::string take() {
    const std::lock_guard lock(mutex_);
    std::string text;
    for (; current_ < replies_.size(); ++current_) {
      text += std::exchange(replies_[current_].unprinted, {});
      if (!replies_[current_].finished) break;
      text += current_ + 1 < replies_.size() ? "\n\n" : "\n";
    }
    return text;
  }

 private:
  struct Reply {
    std::string unprinted;
    bool finished = false;
  };

  std::mutex mutex_;
  std::vector<Reply> replies_;
  std::size_t current_ = 0;
  std::atomic<bool> failed_ = false;
};

int print_replies(Job& job, const Settings& settings) {
  const GenerateOptions& options = settings.generate;
  warn_of_idle_replicas(job, "printing replies as text");
  Transcript transcript;
  Engine engine(job, settings.engine);

  const std::uint64_t seed = settings.sampling.seed.value_or(random_seed());
  const bool several = options.prompts.size() + options.chats.size() > 1;
  std::vector<Request> requests;
  const auto add = [&](Prompt prompt, const std::string& heading) {
    requests.push_back({std::move(prompt), settings.sampling, transcript.add(several ? heading : "")});
    requests.back().sampling.seed = seed_of_request(seed, requests.size() - 1);
  };
  for (const std::string& prompt : options.prompts) add(engine.text_prompt(prompt), prompt);
  for (const std::string& turn : options.chats) add(engine.chat_prompt(chat_messages(options, turn)), turn + "\n");
  if (settings.sampling.temperature.value_or(engine.info().defaults.temperature.value_or(1)) > 0) {
    log_seed(settings.sampling, seed);
  }

  const auto start = std::chrono::steady_clock::now();
  engine.submit(std::move(requests));
  bool done = false;
  while (!done && job.stop_signal() == 0) {
    done = engine.drain_for(std::chrono::milliseconds(20));
    print_result(transcript.take());
  }
  if (!done) print_result("\n");
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const std::uint64_t tokens = engine.stats().generated_tokens;
  engine.close();
  // mpirun relays stdout and stderr apart, and the summary must not overtake the reply's last words.
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  log::info("{} token{} in {:.2f} s, {:.1f} tokens/s", tokens, tokens == 1 ? "" : "s", seconds,
            static_cast<double>(tokens) / seconds);
  if (!done) return status_after_signal(job.stop_signal());
  return transcript.failed() ? 1 : 0;
}

}  // namespace

int run_generate(Job& job, const Settings& settings) {
  GenerateOptions options = settings.generate;
  options.model_names = settings.server.served_model_names;
  const bool prints_text = options.input.empty() && options.output.empty() && !settings.json;
  EngineOptions engine = settings.engine;
  engine.offline = !prints_text;
  engine.deterministic = mode_of_job(job, options, engine.deterministic);
  if (!job.leads() || (prints_text && job.rank() != 0)) return follow(job, engine);
  if (prints_text) return print_replies(job, settings);
  if (job.rank() != 0) {
    answer_dealt_lines(job, options, engine, settings.sampling);
    return 0;
  }
  LineReader input = options.input.empty() ? LineReader(as_json_lines(options)) : LineReader::open(options.input);
  const BatchOutcome outcome = run_batch(job, options, engine, settings.sampling, std::move(input));
  if (outcome == BatchOutcome::stopped_by_signal) return status_after_signal(job.stop_signal());
  return outcome == BatchOutcome::had_bad_lines ? 2 : 0;
}

}  // namespace yoke
