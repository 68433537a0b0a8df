#include "runtime/engine/engine.h"

#include <algorithm>
#include <future>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "runtime/engine/copy_check.h"
#include "runtime/engine/dispatcher.h"
#include "runtime/engine/loading.h"
#include "runtime/engine/sampling.h"
#include "runtime/grammar/grammar_cache.h"
#include "runtime/hub/hub.h"
#include "runtime/model/transformer.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/tokenizer.h"

namespace yoke {
namespace {

struct TextTools {
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;
  ChatOptions chat_options;
};

TextTools load_text_tools(const std::filesystem::path& folder, const ChatOptions& options) {
  return {Tokenizer::load(folder), ChatTemplate::load(folder, options.chat_template), options};
}

void add_end_token(ModelInfo& model, const Tokenizer* tokenizer) {
  const std::optional<std::int32_t> end = declared_end_token(model.folder, tokenizer);
  std::vector<int>& ends = model.defaults.end_tokens;
  if (end && *end < model.config.vocabulary && std::ranges::count(ends, *end) == 0) ends.push_back(*end);
}

// Tokenizing goes on past the context, so that check() can give the length of a prompt that nearly fits.
template <class Encode>
std::vector<std::int32_t> encode_within(int context, Encode encode) {
  try {
    return encode(2 * static_cast<std::size_t>(context));
  } catch (const TextTooLong& error) {
    throw TextTooLong(
        fmt::format("{}, but the model's maximum context length is {} (max_model_len)", error.what(), context));
  }
}

}  // namespace

struct Engine::Parts {
  explicit Parts(Job& its_job) : job(its_job) {}

  void run_steps() noexcept {
    try {
      if (dispatcher) return dispatcher->run();
      follow_steps(job, model);
    } catch (...) {
      const Verdict verdict = job.fail(std::current_exception());
      if (dispatcher) dispatcher->fail(verdict);
    }
  }

  void stop_steps() {
    if (dispatcher) dispatcher->request_close();
    std::call_once(joined, [this] { step_thread.join(); });
  }

  Dispatcher& lead() {
    if (!dispatcher) throw InputError("only rank 0 takes requests");
    return *dispatcher;
  }

  const Tokenizer& tokenizer() {
    lead();
    if (text.tokenizer) return *text.tokenizer;
    throw InputError(fmt::format("{} has no tokenizer.json, so prompts must be token ids", model.info.folder.string()));
  }

  std::vector<TokenSpelling> spell_tokens() {
    std::vector<TokenSpelling> tokens(model.info.config.vocabulary);
    for (std::int32_t id = 0; id < std::ssize(tokens); ++id) {
      tokens[id] = {std::string(tokenizer().token_bytes(id)), tokenizer().is_special(id)};
    }
    return tokens;
  }

  Job& job;
  LoadedModel model;
  GrammarCache grammars{[this] { return spell_tokens(); }};
  TextTools text;                        // On a leader.
  std::optional<Dispatcher> dispatcher;  // On a leader.
  std::thread step_thread;
  std::once_flag joined;
};

Engine::Engine(Job& job, const EngineOptions& options) : parts_(std::make_unique<Parts>(job)) {
  const auto start = std::chrono::steady_clock::now();
  const std::filesystem::path folder =
      resolve_model(options.model, options.random_weights ? ModelFiles::no_weights : ModelFiles::all, job.progress());
  // A large tokenizer.json takes about as long to parse as the weights take to load.
  std::future<TextTools> text =
      std::async(std::launch::async, [&] { return job.leads() ? load_text_tools(folder, options.chat) : TextTools{}; });
  parts_->model = load_model(job, options, folder);
  parts_->text = text.get();
  if (job.leads()) add_end_token(parts_->model.info, tokenizer());
  require_same_text_files(job, folder, options.chat.chat_template);
  job.mesh().world.barrier();
  job.watchdog().enter(Phase::idle);

  const ModelInfo& model = info();
  log::info("{}: {}; {} on {} x {}; context {}, KV cache {} tokens; ready in {:.1f} s", options.model,
            describe(model.config), name_of(model.dtype),
            job.replicas() > 1 ? fmt::format("{} replicas of {}", job.replicas(), job.replica_size())
                               : std::to_string(job.size()),
            model.device_name, model.max_model_len, std::int64_t{model.kv_pages} * kPageTokens,
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  if (model.longest_draft > 0) log::info("speculating, with drafts of up to {} tokens", model.longest_draft);
  if (options.deterministic != Determinism::run) log::info("deterministic is {}", name_of(options.deterministic));
  if (job.leads()) parts_->dispatcher.emplace(job, parts_->model, tokenizer());
  parts_->step_thread = std::thread([parts = parts_.get()] { parts->run_steps(); });
}

Engine::~Engine() { parts_->stop_steps(); }

const ModelInfo& Engine::info() const { return parts_->model.info; }

const Tokenizer* Engine::tokenizer() const { return parts_->text.tokenizer ? &*parts_->text.tokenizer : nullptr; }

Prompt Engine::text_prompt(std::string_view text) const {
  const auto encode = [&](std::size_t limit) { return parts_->tokenizer().encode(text, true, limit); };
  return {encode_within(info().max_model_len, encode), false};
}

ChatModel Engine::chat_model() const {
  const Tokenizer& encoder = parts_->tokenizer();
  const TextTools& text = parts_->text;
  if (!text.chat_template) throw InputError("this model has no chat template, so it takes raw prompts only");
  return {encoder, *text.chat_template, text.chat_options};
}

Prompt Engine::chat_prompt(const Json& messages, const Json* variables) const {
  const ChatModel model = chat_model();
  Json all = parse_json(model.options.default_variables, "default_chat_template_kwargs");
  const bool merges = variables != nullptr && variables->is_object();
  if (merges) all.update(*variables);
  const MarkedText text = model.chat_template.render(messages, variables == nullptr || merges ? &all : variables);
  const auto encode = [&](std::size_t limit) { return model.encode(text, false, limit); };
  return {encode_within(info().max_model_len, encode), true};
}

void Engine::check(const Prompt& prompt, const SamplingOptions& sampling) const {
  check_request(prompt, sampling, info(), tokenizer() != nullptr);
}

std::shared_ptr<const Grammar> Engine::compile(const Json& format) const {
  parts_->lead();
  if (tokenizer() == nullptr) throw InputError("structured output needs a model with a tokenizer.json");
  return parts_->grammars.get(format);
}

RequestId Engine::submit(Request request) {
  std::vector<Request> one;
  one.push_back(std::move(request));
  return submit(std::move(one)).front();
}

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  for (const Request& request : requests) check(request.prompt, request.sampling);
  return parts_->lead().submit(std::move(requests));
}

void Engine::pull_from(RequestSource& source) { parts_->lead().pull_from(source); }

void Engine::cancel(RequestId id) { parts_->lead().cancel(id); }

void Engine::drain() {
  while (!drain_for(std::chrono::hours(1))) {
  }
}

bool Engine::drain_for(std::chrono::milliseconds limit) { return parts_->lead().drain_for(limit); }

EngineStats Engine::stats() const { return parts_->lead().stats(); }

std::uint64_t Engine::experts_read() const { return parts_->model.transformer->executor().experts_read(); }

void Engine::close() {
  parts_->stop_steps();
  parts_->job.progress().throw_if_failed();
}

}  // namespace yoke
