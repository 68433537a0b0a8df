#include "runtime/cli/setting_table.h"

#include <algorithm>
#include <array>
#include <limits>

namespace yoke {
namespace {

constexpr int kMaxSequences = 4096;
constexpr int kMaxTokens = 1 << 24;
constexpr double kMaxSeconds = 1e7;

void set_model(Settings& settings, const SettingValue& value) {
  const std::filesystem::path folder = value.path();
  std::error_code unreadable;
  const bool is_hub_id = std::ranges::count(value.typed, '/') == 1 && value.typed.find_first_of("./~") != 0 &&
                         !value.typed.ends_with('/') && !std::filesystem::exists(folder, unreadable);
  settings.engine.model = is_hub_id ? value.typed : folder.string();
  if (settings.server.served_model_name.empty()) settings.server.served_model_name = value.typed;
}

void set_dtype(Settings& settings, const SettingValue& value) {
  if (value.typed == "half" || value.typed == "float") {  // vLLM's short names.
    settings.engine.dtype = value.typed == "half" ? DType::float16 : DType::float32;
    return;
  }
  constexpr std::array<std::optional<DType>, 4> kTypes{std::nullopt, DType::bfloat16, DType::float16, DType::float32};
  settings.engine.dtype = kTypes.at(value.choice({"auto", "bfloat16", "float16", "float32"}));
}

void add_decode_case(Settings& settings, const SettingValue& value) {
  const std::size_t times = value.typed.find('x');
  if (times == std::string::npos) value.refuse("BATCHxCONTEXT, such as 8x1024");
  const SettingValue batch{value.typed.substr(0, times), value.origin + "'s batch"};
  const SettingValue context{value.typed.substr(times + 1), value.origin + "'s context"};
  settings.bench.decode.push_back({batch.integer(1, kMaxSequences), context.integer(1, kMaxTokens)});
}

void add_prompt(Settings& settings, const SettingValue& value) { settings.generate.prompts.push_back(value.text()); }

}  // namespace

// `s` is the Settings and `v` the SettingValue.
#define SET(statement) [](Settings& s, const SettingValue& v) { statement; }

// NOLINTNEXTLINE(readability-function-size): one table.
const std::vector<SettingGroup>& setting_groups() {
  using enum Command;
  // clang-format off
  static const std::vector<SettingGroup> groups{
    {"Input and output", {generate}, {
      {"prompt", "TEXT", "Raw text to continue; may be repeated", add_prompt, Arity::repeatable},
      {"prompts", "TEXT...", "Several raw texts", add_prompt, Arity::many},
      {"chat", "TEXT", "One user turn, put through the chat template; may be repeated",
       SET(s.generate.chats.push_back(v.text())), Arity::repeatable},
      {"system_prompt", "TEXT", "The system message before each --chat", SET(s.generate.system_prompt = v.text())},
      {"input", "FILE", "Requests as JSON Lines; - is stdin", SET(s.generate.input = v.path())},
      {"output", "FILE", "Results as JSON Lines (stdout)", SET(s.generate.output = v.path())},
      {"resume", "", "Finish an interrupted --output", SET(s.generate.resume = v.boolean())},
      {"overwrite", "", "Replace an existing --output", SET(s.generate.overwrite = v.boolean())},
    }},
    {"Server", {serve}, {
      {"host", "ADDRESS", "Where to listen (127.0.0.1)", SET(s.server.host = v.nonempty_text())},
      {"port", "N", "0 takes any free port (8000)", SET(s.server.port = v.integer(0, 65535))},
      {"served_model_name", "NAME", "The model's name in the API (as --model)",
       SET(s.server.served_model_name = v.nonempty_text())},
      {"max_queued_requests", "N", "Sequences that may wait their turn; more get 429 (2048)",
       SET(s.server.max_queued_requests = v.integer(0, 1 << 20))},
      {"max_request_bytes", "N", "A larger body gets 413 (8388608)",
       SET(s.server.max_request_bytes = v.integer(1, 128 << 20))},
      {"max_reply_bytes", "N", "A request for a larger reply gets 400 (268435456)",
       SET(s.server.max_reply_bytes = v.integer(1, std::numeric_limits<int>::max()))},
      {"client_timeout", "SECONDS", "Drop a client that neither sends nor reads for this long (60)",
       SET(s.server.client_timeout = v.positive(kMaxSeconds))},
    }},
    {"Step timing", {bench}, {
      {"decode", "BxC...", "Time a decode step of B sequences of C tokens (1x256)", add_decode_case, Arity::many},
      {"prefill", "TOKENS...", "Time one uncached prompt", SET(s.bench.prefill.push_back(v.integer(1, kMaxTokens))),
       Arity::many},
    }},
    {"Load: whole requests instead of single steps", {bench}, {
      {"url", "URL", "The server to load, such as http://127.0.0.1:8000 (none: the engine itself)",
       SET(s.bench.url = v.nonempty_text())},
      {"max_concurrency", "N", "Streams at once (16)", SET(s.bench.max_concurrency = v.integer(1, kMaxSequences))},
      {"num_prompts", "N", "Requests in all (twice the streams)", SET(s.bench.num_prompts = v.integer(1, 1 << 20))},
      {"input_len", "N", "Random tokens in each prompt (256)", SET(s.bench.input_len = v.integer(1, kMaxTokens))},
      {"prefix_len", "N", "Tokens before those, the same in every prompt (0)",
       SET(s.bench.prefix_len = v.integer(0, kMaxTokens))},
      {"output_len", "N", "Tokens to generate for each (128)", SET(s.bench.output_len = v.integer(1, kMaxTokens))},
    }},
    {"Access", {serve, bench}, {
      {"api_key", "KEY", "The server's bearer token; YOKE_API_KEY keeps it off the command line (none)",
       SET(s.server.api_key = v.nonempty_text())},
    }},
    {"Plan", {plan}, {
      {"ranks", "N", "Ranks to plan for (those of this job)", SET(s.ranks = v.integer(1, 1 << 16))},
      {"gpu_memory", "SIZE", "The memory of one GPU, such as 46GB or 80GiB", SET(s.gpu_memory = v.bytes())},
    }},
    {"Doctor", {doctor}, {
      {"rounds", "N", "All-reduces to check and time on each path", SET(s.rounds = v.integer(1))},
    }},
    {"Sampling (defaults come from the model's generation_config.json)", {generate, serve, bench}, {
      {"max_tokens", "N", "Tokens to generate at most (until the context's end)",
       SET(s.sampling.max_tokens = v.integer(0))},
      {"temperature", "X", "0 is greedy (1)", SET(s.sampling.temperature = static_cast<float>(v.number(0)))},
      {"top_p", "X", "Keep the likeliest tokens that add up to this probability (1)",
       SET(s.sampling.top_p = static_cast<float>(v.number(0, 1)))},
      {"top_k", "N", "Keep this many tokens; 0 and -1 keep all (0)", SET(s.sampling.top_k = v.integer(-1))},
      {"min_p", "X", "Drop tokens below this fraction of the likeliest (0)",
       SET(s.sampling.min_p = static_cast<float>(v.number(0, 1)))},
      {"repetition_penalty", "X", "Above 1 discourages the tokens of the prompt and the reply (1)",
       SET(s.sampling.repetition_penalty = static_cast<float>(v.number(0.01, 100)))},
      {"presence_penalty", "X", "Taken from the logit of each token in the reply (0)",
       SET(s.sampling.presence_penalty = static_cast<float>(v.number(-2, 2)))},
      {"frequency_penalty", "X", "The same, once for each time that it occurs (0)",
       SET(s.sampling.frequency_penalty = static_cast<float>(v.number(-2, 2)))},
      {"seed", "N", "Makes sampling repeatable (random, and logged)", SET(s.sampling.seed = v.seed())},
      {"stop", "TEXT...", "End before any of these", SET(s.sampling.stop.push_back(v.nonempty_text())), Arity::many},
      {"stop_token_ids", "ID...", "End at any of these tokens",
       SET(s.sampling.stop_token_ids.push_back(v.integer(0))), Arity::many},
      {"ignore_eos", "", "Go on past the model's end tokens", SET(s.sampling.ignore_eos = v.boolean())},
    }},
    {"Model", {generate, serve, bench, plan}, {
      {"model", "FOLDER|ID", "A Hugging Face folder or hub id (HuggingFaceTB/SmolLM2-135M-Instruct)", set_model},
      {"dtype", "TYPE", "auto (the checkpoint's), bfloat16, float16, or on the CPU float32", set_dtype},
      {"random_weights", "", "Needs only config.json; for benchmarks", SET(s.engine.random_weights = v.boolean())},
      {"max_model_len", "N", "Tokens in one sequence (the model's, or what fits)",
       SET(s.engine.max_model_len = v.integer(1))},
      {"gpu_memory_utilization", "X", "The share of free memory to take (0.9)",
       SET(s.engine.gpu_memory_utilization = v.positive(1))},
      {"kv_cache_tokens", "N", "An upper bound on the KV cache (what fits)",
       SET(s.engine.kv_cache_tokens = v.integer(1))},
      {"max_num_seqs", "N", "Sequences in one step (256)", SET(s.engine.max_num_seqs = v.integer(1, kMaxSequences))},
      {"max_num_batched_tokens", "N", "Tokens in one step; longer prompts are chunked (2048)",
       SET(s.engine.max_num_batched_tokens = v.integer(1, 1 << 20))},
      {"enable_prefix_caching", "", "Reuse the KV pages of a prompt's known start (true)",
       SET(s.engine.enable_prefix_caching = v.boolean())},
      {"run_ahead", "", "Queue a step before the last one's tokens are known (true on CUDA)",
       SET(s.engine.run_ahead = v.boolean())},
    }},
    {"Job", {generate, serve, bench, plan, doctor}, {
      {"device", "KIND", "auto, cuda or cpu; auto is cpu only on a host with no NVIDIA GPU",
       SET(s.job.device = static_cast<DeviceKind>(v.choice({"auto", "cuda", "cpu"})))},
      {"pipeline_parallel_size", "N", "Stages; the tensor-parallel size is the rank count over this (1)",
       SET(s.job.pipeline_parallel_size = v.integer(1))},
      {"share_gpu", "", "Let several ranks use one GPU, for testing", SET(s.job.share_gpu = v.boolean())},
      {"cuda_graphs", "", "Replay decode steps as CUDA graphs (true)", SET(s.job.cuda_graphs = v.boolean())},
      {"all_reduce", "PATH", "nccl, or peer for the fused path through peer memory (nccl)",
       SET(s.job.peer_all_reduce = v.choice({"nccl", "peer"}) == 1)},
      {"threads", "N", "Of each CPU rank (its share of the cores)", SET(s.job.threads = v.integer(0, 4096))},
      {"step_timeout", "SECONDS", "End the job after this long without progress (60)",
       SET(s.job.step_timeout = std::chrono::duration<double>(v.positive(kMaxSeconds)))},
      {"log_level", "LEVEL", "debug, info, warning or error (info)",
       SET(s.job.log_level = static_cast<log::Level>(v.choice({"debug", "info", "warning", "error"})))},
    }},
    {"Format", {generate, bench, plan, doctor}, {
      {"json", "", "Print results as JSON Lines", SET(s.json = v.boolean())},
    }},
  };
  // clang-format on
  return groups;
}

}  // namespace yoke
