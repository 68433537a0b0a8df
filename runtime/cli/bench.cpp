#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "runtime/base/log.h"
#include "runtime/cli/bench_load.h"
#include "runtime/cli/bench_steps.h"
#include "runtime/cli/commands.h"
#include "runtime/devices/choice.h"
#include "runtime/engine/memory_plan.h"

namespace yoke {
namespace {

// With three decimals.
std::string json_line(Json row) {
  for (Json& value : row) {
    if (value.is_number_float()) value = std::round(value.get<double>() * 1e3) / 1e3;
  }
  return dump_json(row) + "\n";
}

// Greedy unless the user asks otherwise, whatever the model's own defaults are, and nothing ends a sequence early.
SamplingOptions bench_sampling(SamplingOptions sampling) {
  sampling.temperature = sampling.temperature.value_or(sampling.top_p || sampling.top_k || sampling.min_p ? 1 : 0);
  sampling.top_p = sampling.top_p.value_or(1);
  sampling.top_k = sampling.top_k.value_or(0);
  sampling.min_p = sampling.min_p.value_or(0);
  sampling.repetition_penalty = sampling.repetition_penalty.value_or(1);
  sampling.stop.clear();
  sampling.stop_token_ids.clear();
  sampling.ignore_eos = true;
  return sampling;
}

EngineOptions with_room_for(EngineOptions options, int sequences) {
  options.max_num_seqs = std::max(options.max_num_seqs, sequences);
  if (sequences > options.step_rows(false, false)) options.max_num_batched_tokens = sequences;
  return options;
}

// What this rank must move in one step: its weights, the keys and values that attention may see, and each recurrent
// state both ways.
double step_bytes(const ModelInfo& info, int batch, StepTime time) {
  const Footprint& rank = info.footprint;
  const double experts = time.experts_read * rank.expert_layers * static_cast<double>(rank.expert);
  const double in_window = std::min<double>(longest_window(info.config), time.context);
  const double cache = time.context * static_cast<double>(rank.kv_page - rank.windowed_kv_page) +
                       in_window * static_cast<double>(rank.windowed_kv_page);
  return static_cast<double>(rank.weights_read_per_step) + experts +
         batch * (cache / kPageTokens + 2 * static_cast<double>(rank.state_slot));
}

void bench_steps(Job& job, const Settings& settings) {
  BenchOptions cases = settings.bench;
  if (cases.decode.empty() && cases.prefill.empty()) cases.decode = {{1, 256}};
  EngineOptions options = settings.engine;
  options.prefill_first = true;
  if (cases.drafts > 0) {
    if (options.speculation.method() != DraftMethod::none)
      throw InputError("give either --drafts or a speculative_method");
    options.speculation = {.asked_method = DraftMethod::blind, .tokens = cases.drafts};
  }
  for (const DecodeCase shape : cases.decode) options = with_room_for(options, shape.batch);

  Engine engine(job, options);
  if (job.rank() != 0) return engine.close();
  // On one rank alone: ranks that share a device would each see a part of its bandwidth.
  const double bandwidth = job.backend().measure_read_bandwidth();
  StepTimer timer(job, engine, bench_sampling(settings.sampling));
  for (const DecodeCase shape : cases.decode) timer.check(shape);
  for (const int tokens : cases.prefill) timer.check_prefill(tokens);
  const int sharers = job.on_cuda() ? job.device().ranks_on_device : 1;
  log::info("{} reads {:.1f} GB/s", engine.info().device_name, bandwidth / 1e9);

  if (!settings.json) print_result("phase    batch  context         ms    tokens/s  ceiling\n");
  const auto report = [&](std::string_view phase, int batch, int context, StepTime time) {
    const double tokens_per_second = (phase == "decode" ? batch : context) / time.milliseconds * 1e3;
    const double bytes = step_bytes(engine.info(), batch, time) * sharers;
    const double fraction = bytes / (time.milliseconds / 1e3) / bandwidth;
    const Json row{{"gpu", engine.info().device_name},
                   {"model", settings.engine.model},
                   {"ranks", job.size()},
                   {"phase", phase},
                   {"batch", batch},
                   {"context", context},
                   {"ms", time.milliseconds},
                   {"tokens_per_s", tokens_per_second},
                   {"ceiling_fraction", fraction},
                   {"mean_context", time.context},
                   {"experts_read", time.experts_read},
                   {"drafted_per_token", time.drafted},
                   {"accepted_per_token", time.accepted},
                   {"step_bytes", std::llround(bytes)},
                   {"read_gb_per_s", bandwidth / 1e9}};
    print_result(settings.json ? json_line(row)
                               : fmt::format("{:<8}{:>6}{:>9}{:>11.3f}{:>12.1f}{:>9.3f}\n", phase, batch, context,
                                             time.milliseconds, tokens_per_second, fraction));
  };
  for (const DecodeCase shape : cases.decode) report("decode", shape.batch, shape.context, timer.decode(shape));
  for (const int tokens : cases.prefill) report("prefill", 1, tokens, timer.prefill(tokens));
  engine.close();
}

void report_load(const Settings& settings, const std::string& model, const LoadRunner& runner) {
  Json row{{"model", model}, {"phase", settings.bench.url.empty() ? "offline" : "http"}};
  row.update(measure_load(settings.bench, bench_sampling(settings.sampling), runner));
  if (settings.json) return print_result(json_line(row));
  const auto figure = [&](const char* name) { return row.at(name).get<double>(); };
  print_result(
      fmt::format("{} requests, {} at once, in {:.2f} s\n"
                  "throughput           {:.1f} generated tokens/s\n"
                  "time to first token  p50 {:.2f} ms, p99 {:.2f} ms\n"
                  "between tokens       p50 {:.2f} ms, p99 {:.2f} ms\n",
                  figure("requests"), figure("concurrency"), figure("seconds"), figure("tokens_per_s"),
                  figure("ttft_p50_ms"), figure("ttft_p99_ms"), figure("itl_p50_ms"), figure("itl_p99_ms")));
}

void bench_engine_load(Job& job, const Settings& settings) {
  const EngineOptions options = with_room_for(settings.engine, concurrency_of(settings.bench));
  if (job.rank() != 0) return void(follow(job, options));
  Engine engine(job, options);
  const int length = settings.bench.prefix_len + settings.bench.input_len + settings.bench.output_len;
  if (length > engine.info().max_model_len) {
    throw InputError(
        fmt::format("a request has {} tokens, but max_model_len is {}", length, engine.info().max_model_len));
  }
  report_load(settings, options.model, engine_runner(job, engine));
  engine.close();
}

void bench_server(Job& job, const Settings& settings) {
  if (job.size() > 1) throw InputError("bench --url is a client: run it without a launcher");
  std::string model;
  const LoadRunner runner = http_runner(job, settings, model);
  report_load(settings, model, runner);
}

}  // namespace

int run_bench(Job& job, const Settings& settings) {
  const BenchOptions& options = settings.bench;
  const BenchOptions defaults;
  const bool is_load = !options.url.empty() || options.num_prompts || options.max_concurrency ||
                       options.prefix_len != defaults.prefix_len || options.input_len != defaults.input_len ||
                       options.output_len != defaults.output_len;
  if (is_load && (!options.decode.empty() || !options.prefill.empty() || options.drafts > 0)) {
    throw InputError("--decode, --prefill and --drafts time single steps, and do not go with the settings of a load");
  }
  if (job.replicas() > 1 && options.url.empty()) {
    throw InputError(fmt::format(
        "bench times one replica, and this job has {}. Give it the ranks of one, or load `yoke serve` with bench --url",
        job.replicas()));
  }
  try {
    (!is_load ? bench_steps : options.url.empty() ? bench_engine_load : bench_server)(job, settings);
  } catch (const Interrupted&) {
    return status_after_signal(job.stop_signal());
  }
  return 0;
}

}  // namespace yoke
