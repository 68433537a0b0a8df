#include "runtime/api/arguments.h"

#include <initializer_list>
#include <nlohmann/json.hpp>
#include <span>
#include <string_view>
#include <utility>

namespace yoke {
namespace {

template <class Struct>
const Struct& initialized(const Struct* given, const char* name) {
  if (required(given, name).size == sizeof(Struct)) return *given;
  throw InputError(fmt::format("{0} was not set up by {0}_init(), or is from a newer yoke.h", name));
}

std::string text_of(const char* text, const char* name) { return &required(text, name); }

template <class T>
std::span<const T> list_of(const T* items, std::size_t count, const char* name) {
  return count == 0 ? std::span<const T>() : std::span(&required(items, name), count);
}

template <class T>
T choose(const char* text, const char* name, std::initializer_list<std::pair<std::string_view, T>> choices) {
  const std::string given = text_of(text, name);
  std::string words;
  for (const auto& [word, value] : choices) {
    if (word == given) return value;
    words += fmt::format("{}{}", words.empty() ? "" : ", ", word);
  }
  throw InputError(fmt::format("{} is \"{}\", but must be one of {}", name, given, words));
}

template <class T>
std::optional<T> unless(T value, int unset) {
  return value == static_cast<T>(unset) ? std::nullopt : std::optional(value);
}

Prompt to_prompt(const yoke_request& request, const Engine& engine) {
  const std::array given{request.prompt != nullptr, request.messages != nullptr, request.prompt_token_ids != nullptr};
  if (std::ranges::count(given, true) != 1)
    throw InputError("a request needs one of prompt, messages and prompt_token_ids");
  if (request.prompt != nullptr) return engine.text_prompt(request.prompt);
  if (request.messages == nullptr) {
    return {{request.prompt_token_ids, request.prompt_token_ids + request.prompt_token_count}};
  }
  Json messages = Json::array();
  for (const yoke_message& message : std::span(request.messages, request.message_count)) {
    messages.push_back({{"role", text_of(message.role, "a message's role")},
                        {"content", text_of(message.content, "a message's content")}});
  }
  return engine.chat_prompt(messages);
}

}  // namespace

JobOptions to_job_options(const yoke_options* given) {
  const yoke_options& options = initialized(given, "yoke_options");
  if (!(options.step_timeout > 0 && options.step_timeout < 1e9)) {
    throw InputError("step_timeout must be a positive number of seconds");
  }
  if (options.threads < 0 || options.threads > 4096) throw InputError("threads must be from 0 to 4096");
  using log::Level;
  return {.step_timeout = std::chrono::duration<double>(options.step_timeout),
          .pipeline_parallel_size = options.pipeline_parallel_size,
          .device = choose<DeviceKind>(
              options.device, "device",
              {{"auto", DeviceKind::automatic}, {"cuda", DeviceKind::cuda}, {"cpu", DeviceKind::cpu}}),
          .share_gpu = options.share_gpu,
          .cuda_graphs = options.cuda_graphs,
          .peer_all_reduce = choose<bool>(options.all_reduce, "all_reduce", {{"nccl", false}, {"peer", true}}),
          .threads = options.threads,
          .log_level = choose<Level>(
              options.log_level, "log_level",
              {{"debug", Level::debug}, {"info", Level::info}, {"warning", Level::warning}, {"error", Level::error}})};
}

EngineOptions to_engine_options(const yoke_options* given) {
  const yoke_options& options = initialized(given, "yoke_options");
  return {.model = text_of(options.model, "model"),
          .dtype = choose<std::optional<DType>>(options.dtype, "dtype",
                                                {{"auto", std::nullopt},
                                                 {"bfloat16", DType::bfloat16},
                                                 {"float16", DType::float16},
                                                 {"float32", DType::float32}}),
          .random_weights = options.random_weights,
          .max_model_len = unless(options.max_model_len, 0),
          .gpu_memory_utilization = options.gpu_memory_utilization,
          .max_num_seqs = options.max_num_seqs,
          .max_num_batched_tokens = options.max_num_batched_tokens,
          .enable_prefix_caching = options.enable_prefix_caching,
          .kv_cache_tokens = unless(options.kv_cache_tokens, 0)};
}

Request to_request(const yoke_request* given, const Engine& engine) {
  const yoke_request& request = initialized(given, "yoke_request");
  SamplingOptions sampling{.max_tokens = unless(request.max_tokens, YOKE_DEFAULT),
                           .temperature = unless(request.temperature, YOKE_DEFAULT),
                           .top_p = unless(request.top_p, YOKE_DEFAULT),
                           .top_k = unless(request.top_k, YOKE_DEFAULT),
                           .min_p = unless(request.min_p, YOKE_DEFAULT),
                           .repetition_penalty = unless(request.repetition_penalty, YOKE_DEFAULT),
                           .presence_penalty = request.presence_penalty,
                           .frequency_penalty = request.frequency_penalty,
                           .seed = unless(request.seed, YOKE_DEFAULT),
                           .ignore_eos = request.ignore_eos};
  for (const char* stop : list_of(request.stop, request.stop_count, "stop")) {
    sampling.stop.push_back(text_of(stop, "a stop string"));
  }
  return {to_prompt(request, engine), std::move(sampling)};
}

}  // namespace yoke
