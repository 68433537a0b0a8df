#include "runtime/request/options.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "runtime/base/nearest_name.h"
#include "runtime/base/strings.h"
#include "runtime/request/dialect.h"
#include "runtime/text/chat_template.h"

namespace yoke {
namespace {

std::vector<std::string> read_stop(const Field& field) {
  std::vector<std::string> stop;
  for (const Field& item : field.items(64)) {
    if (item.text().size() > 1024) item.refuse("at most 1024 bytes long");
    // Clients send an empty string for none.
    if (item.typed || !item.text().empty()) stop.push_back(item.nonempty_text());
  }
  return stop;
}

std::map<std::int32_t, float> read_logit_bias(const Field& field) {
  std::map<std::int32_t, float> biases;
  for (const auto& [key, bias] : field.object().get_ref<const Json::object_t&>()) {
    const std::optional<int> token = to_count(key);
    if (!token) field.refuse("an object that maps token ids to numbers");
    biases[*token] = Field{field.name, bias}.number(-100, 100);
  }
  return biases;
}

std::string read_cache_salt(const Field& field) {
  if (field.nonempty_text().size() > 1024) field.refuse("at most 1024 bytes long");
  return field.text();
}

std::string read_model(const Field& field) {
  const std::filesystem::path folder = field.path();
  const auto& name = field.value.get_ref<const std::string&>();
  std::error_code unreadable;
  const bool is_hub_id = std::ranges::count(name, '/') == 1 && name.find_first_of("./~") != 0 && !name.ends_with('/') &&
                         !std::filesystem::exists(folder, unreadable);
  return is_hub_id ? name : folder.string();
}

std::string read_template(const Field& field) {
  const std::string& text = field.nonempty_text();
  const bool is_source = text.find("{{") != std::string::npos || text.find("{%") != std::string::npos;
  return is_source ? text : read_chat_template(field.path());
}

std::string read_variables(const Field& field) {
  Json variables = Json::object();
  for (const Field& item : field.items()) {
    const Json more = item.value.is_object() ? item.value : parse_json(item.text(), field.name);
    if (!more.is_object()) item.refuse("a JSON object");
    variables.update(more, true);
  }
  return dump_json(variables);
}

std::string read_name(const Field& field, const std::vector<std::string_view>& names) {
  if (std::ranges::count(names, field.text()) == 0) field.refuse("one of " + join({names.begin(), names.end()}, ", "));
  return field.text();
}

// vLLM's short forms: 4k is 4,000 and 4K is 4,096, and likewise m and M.
int read_token_count(const Field& field, int most) {
  constexpr std::string_view kSuffixes = "kKmM";
  constexpr std::array kFactors{1e3, 0x1p10, 1e6, 0x1p20};
  const std::string text = field.typed ? field.text() : "";
  const std::size_t suffix = text.empty() ? std::string_view::npos : kSuffixes.find(text.back());
  if (suffix == std::string_view::npos) return field.integer(1, most);
  const double count = Field{field.name, text.substr(0, text.size() - 1), true}.positive(most) * kFactors.at(suffix);
  if (count < 1 || count > most) field.refuse(fmt::format("a whole number from 1 to {}", most));
  return static_cast<int>(std::lround(count));
}

std::optional<int> read_context(const Field& field) {
  if (field.value == "auto" || field.value == "-1") return std::nullopt;
  return read_token_count(field, kMaxContext);
}

// vLLM's other names only repeat what a checkpoint says of itself.
std::string read_quantization_method(const Field& field) {
  const std::initializer_list<std::string_view> methods = {
      "fp8", "auto", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt", "mxfp4"};
  const std::string_view method = std::data(methods)[field.choice(methods)];
  return std::string(method.substr(0, method.find("_marlin")));
}

std::optional<DType> read_dtype(const Field& field) {
  if (field.value == "half") return DType::float16;  // vLLM's short names.
  if (field.value == "float") return DType::float32;
  constexpr std::array<std::optional<DType>, 4> kTypes{std::nullopt, DType::bfloat16, DType::float16, DType::float32};
  return kTypes.at(field.choice({"auto", "bfloat16", "float16", "float32"}));
}

std::optional<DType> read_kv_cache_dtype(const Field& field) {
  if (field.choice({"auto", "fp8", "fp8_e4m3"}) == 0) return std::nullopt;
  return DType::fp8;
}

template <class T>
Json json_of(const T& value) {
  if constexpr (requires { value.has_value(); }) {
    return value ? Json(*value) : Json();
  } else {
    return Json(value);
  }
}

}  // namespace

// clang-format off
#define ROW(member, placeholder, arity, value, help) \
  {#member, placeholder, help, SET(s.member = (value)), Arity::arity, [](const auto& s) { return json_of(s.member); }}

const std::vector<Option<SamplingOptions>>& sampling_options() {
  static const std::vector<Option<SamplingOptions>> options{
    ROW(max_tokens, "N", one, v.integer(0), "Tokens to generate at most (until the context's end)"),
    ROW(min_tokens, "N", one, v.integer(0), "Tokens to generate before anything but a limit ends the reply (0)"),
    ROW(temperature, "X", one, v.number(0), "0 is greedy (1)"),
    ROW(top_p, "X", one, v.number(0, 1), "Keep the likeliest tokens that add up to this probability (1)"),
    ROW(top_k, "N", one, v.integer(-1), "Keep this many tokens; 0 and -1 keep all (0)"),
    ROW(min_p, "X", one, v.number(0, 1), "Drop tokens below this fraction of the likeliest (0)"),
    ROW(repetition_penalty, "X", one, v.number(0.01F, 100),
        "Above 1 discourages the tokens of the prompt and the reply (1)"),
    ROW(presence_penalty, "X", one, v.number(-2, 2), "Taken from the logit of each token in the reply (0)"),
    ROW(frequency_penalty, "X", one, v.number(-2, 2), "The same, once for each time that it occurs (0)"),
    ROW(logit_bias, "", one, read_logit_bias(v), ""),
    ROW(seed, "N", one, v.seed(), "Makes sampling repeatable (random, and logged)"),
    ROW(stop, "TEXT...", many, read_stop(v), "End before any of these"),
    ROW(stop_token_ids, "ID...", many, v.tokens(1024), "End at any of these tokens"),
    ROW(ignore_eos, "", one, v.boolean(), "Go on past the model's end tokens"),
    ROW(include_stop_str_in_output, "", one, v.boolean(), "Keep the stop string or stop token in the text"),
    ROW(skip_special_tokens, "", one, v.boolean(), "Leave special tokens out of the text (true)"),
    ROW(cache_salt, "", one, read_cache_salt(v), ""),
  };
  return options;
}

// The limits on counts keep row arithmetic within an int.
const std::vector<Option<EngineOptions>>& engine_options() {
  static const std::vector<Option<EngineOptions>> options{
    {"model", "FOLDER|ID", "A Hugging Face folder or hub id (HuggingFaceTB/SmolLM2-135M-Instruct)", SET(s.model = read_model(v))},
    {"dtype", "TYPE", "auto (the checkpoint's), bfloat16, float16, or on the CPU float32", SET(s.dtype = read_dtype(v))},
    {"quantization", "TYPE", "auto (the checkpoint's), or fp8 to quantize a dense checkpoint as it loads",
     SET(s.quantization = read_quantization_method(v))},
    {"random_weights", "", "Needs only config.json; for benchmarks", SET(s.random_weights = v.boolean())},
    {"max_model_len", "N", "Tokens in one sequence (the model's, or what fits)",
     SET(s.max_model_len = read_context(v))},
    {"gpu_memory_utilization", "X", "The share of free memory to take (0.9)",
     SET(s.gpu_memory_utilization = v.positive(1))},
    {"kv_cache_tokens", "N", "An upper bound on the KV cache (what fits)",
     SET(s.kv_cache_tokens = read_token_count(v, std::numeric_limits<int>::max()))},
    {"kv_cache_dtype", "TYPE", "auto (dtype), or fp8, which rounds keys and values to 8 bits",
     SET(s.kv_cache_dtype = read_kv_cache_dtype(v))},
    {"max_num_seqs", "N", "Sequences in one step (256)", SET(s.max_num_seqs = v.integer(1, kMaxSequences))},
    {"max_num_batched_tokens", "N", "Tokens in one step; longer prompts are chunked (2048; with experts 8192; on a CPU 512)",
     SET(s.max_num_batched_tokens = read_token_count(v, 1 << 17))},
    {"enable_prefix_caching", "", "Reuse the KV pages of a prompt's known start (true)",
     SET(s.enable_prefix_caching = v.boolean())},
    {"deterministic", "MODE", "What a request's bits do not depend on: run, batch or ranks; each includes those before (run)",
     SET(s.deterministic = static_cast<Determinism>(v.choice({"run", "batch", "ranks"})))},
    {"run_ahead", "", "Queue a step before the last one's tokens are known (true on CUDA)",
     SET(s.run_ahead = v.boolean())},
    {"speculative_method", "NAME", "Guess tokens ahead and verify them together: ngram, draft_model or none (none)",
     SET(s.speculation.asked_method = static_cast<DraftMethod>(v.choice({"none", "ngram", "draft_model"})))},
    {"speculative_model", "FOLDER|ID", "The draft model: a smaller one with the same vocabulary",
     SET(s.speculation.model = read_model(v))},
    {"num_speculative_tokens", "N", "Tokens in a draft at most (7 for ngram, 4 for draft_model)",
     SET(s.speculation.tokens = v.integer(1, kMaxDraftTokens))},
    {"prompt_lookup_min", "N", "The fewest tokens that ngram must match (2)",
     SET(s.speculation.lookup_min = v.integer(1, kMaxLookup))},
    {"prompt_lookup_max", "N", "The most that it compares, to choose among matches (16)",
     SET(s.speculation.lookup_max = v.integer(1, kMaxLookup))},
    {"chat_template", "FILE|JINJA", "A chat template in place of the model's",
     SET(s.chat.chat_template = read_template(v))},
    {"default_chat_template_kwargs", "JSON", "Variables of the chat template, for requests that do not set them",
     SET(s.chat.default_variables = read_variables(v)), Arity::repeatable},
    {"tool_call_parser", "NAME", "The dialect of tool calls, or none (auto: the chat template's)",
     SET(s.chat.tool_call_parser = read_name(v, call_parser_names()))},
    {"reasoning_parser", "NAME", "The dialect of reasoning, or none to leave it in the content (auto)",
     SET(s.chat.reasoning_parser = read_name(v, reasoning_parser_names()))},
    {"special_tokens_in_messages", "", "Let a message's text spell control tokens; only for messages that you trust",
     SET(s.chat.special_tokens_in_messages = v.boolean())},
  };
  return options;
}

const std::vector<Option<JobOptions>>& job_options() {
  static const std::vector<Option<JobOptions>> options{
    {"device", "KIND", "auto, cuda or cpu; auto is cpu only on a host with no NVIDIA GPU",
     SET(s.device = static_cast<DeviceKind>(v.choice({"auto", "cuda", "cpu"})))},
    {"data_parallel_size", "N", "Replicas, each a copy of the model (1, or what --tensor-parallel-size leaves)",
     SET(s.data_parallel_size = v.integer(1, 1 << 16))},
    {"tensor_parallel_size", "N", "Ranks that share each layer; without a launcher, yoke starts them (all of a stage)",
     SET(s.tensor_parallel_size = v.integer(1, 1 << 12))},
    {"pipeline_parallel_size", "N", "Stages, each with its own layers and ranks (1)",
     SET(s.pipeline_parallel_size = v.integer(1, 1 << 12))},
    {"standalone", "", "Run as one rank, whatever launcher started it", SET(s.standalone = v.boolean())},
    {"share_gpu", "", "Let several ranks use one GPU, for testing", SET(s.share_gpu = v.boolean())},
    {"cuda_graphs", "", "Replay decode steps as CUDA graphs (true)", SET(s.cuda_graphs = v.boolean())},
    {"all_reduce", "PATH", "nccl, peer for the fused path through peer memory, or auto to choose by topology (auto)",
     SET(s.all_reduce = static_cast<AllReduce>(v.choice({"auto", "nccl", "peer"})))},
    {"threads", "N", "Of each CPU rank (its share of the cores)", SET(s.threads = v.integer(0, 4096))},
    {"step_timeout", "SECONDS", "End the job after this long without progress (60)",
     SET(s.step_timeout = std::chrono::duration<double>(v.positive(kMaxSeconds)))},
    {"log_level", "LEVEL", "debug, info, warning or error (info)",
     SET(s.log_level = static_cast<log::Level>(v.choice({"debug", "info", "warning", "error"})))},
  };
  return options;
}
// clang-format on

Json sampling_json(const SamplingOptions& sampling) {
  Json object = Json::object();
  for (const auto& option : sampling_options()) {
    if (Json value = option.write(sampling); value != option.write({})) object[option.name] = std::move(value);
  }
  return object;
}

void refuse_key(std::string_view name, std::vector<std::string_view> other_names) {
  for (const auto& option : sampling_options()) other_names.push_back(option.name);
  const std::string_view nearest = nearest_name(name, other_names);
  throw UnknownKey(name, fmt::format("'{}' is not a supported key{}", excerpt(name),
                                     nearest.empty() ? "" : fmt::format("; the nearest is '{}'", nearest)));
}

std::uint64_t random_seed() { return std::random_device{}(); }

}  // namespace yoke
