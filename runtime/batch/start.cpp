#include "runtime/batch/start.h"

#include <fmt/core.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "runtime/base/log.h"
#include "runtime/base/strings.h"
#include "runtime/batch/ahead_file.h"
#include "runtime/batch/answer.h"
#include "runtime/comm/gather.h"
#include "runtime/request/options.h"

namespace yoke {
namespace {

// Makes the reason that `check` throws into a refusal to resume.
template <class Check>
void check_resumable(const std::filesystem::path& output, const Check& check) {
  try {
    check();
  } catch (const InputError& reason) {
    throw InputError(fmt::format("cannot resume {}: {}. Give another --output, or --overwrite to start again",
                                 output.string(), reason.what()));
  }
}

[[noreturn]] void refuse_record(std::uint64_t number, std::string_view fault) {
  throw InputError(
      fmt::format("its line {} {}; the job can go on once that line and the rest are removed", number, fault));
}

// A host that crashes may leave a hole of NUL bytes among the records.
Json parse_record(std::string_view text, std::uint64_t number) {
  try {
    return parse_json(text, "the record", text.size());
  } catch (const InputError&) {
    refuse_record(number, "is damaged");
  }
}

void require_same_model_name(const StoredRecord& stored, const RequestLine& line) {
  if (!stored.model_name_changed) return;
  throw InputError(fmt::format("served_model_name has changed: the 'model' of line {} was {} when the job began",
                               line.number, stored.is_error ? "refused" : "accepted"));
}

// Those beside the sampling options that shape a record, where they are not the default.
BatchState::Settings shaping_settings(const BatchOptions& options, const EngineOptions& engine) {
  const ChatOptions& chat = engine.chat;
  BatchState::Settings settings;
  const auto note = [&](const char* name, const std::string& value, std::string_view usual) {
    if (value != usual) settings[name] = value;
  };
  const std::set<std::string> columns(options.keep_columns.begin(), options.keep_columns.end());
  note("keep_columns", join({columns.begin(), columns.end()}, ","), "");
  note("quantization", engine.quantization == "fp8" ? "fp8" : "", "");
  note("kv_cache_dtype", engine.kv_cache_dtype ? name_of(*engine.kv_cache_dtype) : "", "");
  note("prompt_column", options.prompt_column, "");
  note("tool_call_parser", chat.tool_call_parser, "auto");
  note("reasoning_parser", chat.reasoning_parser, "auto");
  note("special_tokens_in_messages", chat.special_tokens_in_messages ? "true" : "", "");
  note(kModeSetting, name_of(engine.deterministic), name_of(Determinism::run));
  note("default_chat_template_kwargs", chat.default_variables, "{}");
  ByteDigest source;
  source.add(chat.chat_template);
  note("chat_template", chat.chat_template.empty() ? "" : "the one with digest " + source.hex(), "");
  return settings;
}

Determinism stored_mode(const BatchOptions& options) {
  std::error_code unreadable;
  if (!options.resume || !std::filesystem::exists(options.output, unreadable)) return Determinism::run;
  try {
    return BatchState::read(state_beside(options.output)).mode();
  } catch (const InputError&) {
    return Determinism::run;  // BatchStart says what is wrong, if it matters.
  }
}

}  // namespace

Determinism mode_of_job(Job& job, const BatchOptions& options, Determinism asked) {
  const Determinism stored =
      gather_values(job.mesh().world, job.rank() == 0 ? stored_mode(options) : Determinism::run).front();
  return asked == Determinism::run ? stored : asked;
}

// What the output holds for one line of the input.
struct BatchStart::Answered {
  RequestLine line;
  std::string records;
  bool has_error = false;
  std::int64_t longest_sequence = 0;
};

BatchStart::BatchStart(const BatchOptions& options, const EngineOptions& engine_options,
                       const SamplingOptions& sampling, LineReader& input, BatchOutput& output, Progress& progress)
    : options_(options),
      engine_options_(engine_options),
      input_(input),
      output_(output),
      progress_(progress),
      model_times_(output.is_stream() ? WriteTimes() : write_times(engine_options.model)),
      state_{.sampling = sampling, .settings = shaping_settings(options, engine_options)} {
  if (input.can_rewind()) survey();
  // An empty file may stand beside the state of the job that it replaced. There is then nothing to keep.
  if (options.resume && (!output.was_empty() || output.kept_ahead_file())) {
    check_resumable(output.path(), [&] {
      earlier_ = BatchState::read(output.state_path());
      if (!sampling.seed) state_.sampling.seed = earlier_->sampling.seed;
      earlier_->check_requests(state_);
      read_answers([&](const Answered& answer) {
        output.keep(answer.records);
        ++resumed_.lines;
        resumed_.errors += answer.has_error ? 1 : 0;
        longest_sequence_ = std::max(longest_sequence_, answer.longest_sequence);
      });
    });
  }
  if (!state_.sampling.seed) state_.sampling.seed = random_seed();
}

// Empty only at the end, so this is for input that has one.
std::optional<Line> BatchStart::next_line() {
  while (!input_.exhausted()) {
    progress_.throw_if_failed();
    progress_.advance();
    if (auto line = input_.next()) return line;
  }
  return std::nullopt;
}

void BatchStart::survey() {
  LineDigest digest;
  while (const auto line = next_line()) {
    if (!output_.is_stream()) digest.add(line->text);
    ++input_lines_;
  }
  state_.input_digest = digest.hex();
  input_.rewind();
}

void BatchStart::read_answers(const std::function<void(const Answered&)>& visit) {
  std::ifstream records(output_.path(), std::ios::binary);
  if (!records) throw InputError(errno_text());
  input_.rewind();
  std::optional<Answered> answer;
  int records_due = 0;
  std::uint64_t index = 0;
  std::uint64_t number = 0;
  // A last record without its newline was cut short. Its line is done again, as is one that lacks some of its records.
  for (std::string text; std::getline(records, text) && !records.eof();) {
    const Json record = parse_record(text, ++number);
    if (const auto line = answer ? std::nullopt : next_line())
      answer = {read_line(*line, index++, options_, sampling())};
    const StoredRecord stored = answer ? inspect_record(record, answer->line) : StoredRecord{};
    if (!answer || !stored.answers_line) {
      refuse_record(number, "does not answer the input's next request");
    }
    require_same_model_name(stored, answer->line);
    if (records_due == 0) records_due = stored.records_of_line;
    answer->records += text + '\n';
    answer->has_error |= stored.is_error;
    answer->longest_sequence = std::max(answer->longest_sequence, stored.sequence_length);
    if (--records_due > 0) continue;
    visit(*answer);
    answer.reset();
  }
  if (records.bad()) throw InputError(errno_text());
  if (answer) return_to_line(index - 1);
}

void BatchStart::return_to_line(std::uint64_t index) {
  input_.rewind();
  for (; index > 0; --index) next_line();
}

// The records that wait for their turn must pass the checks that those in the output do.
void BatchStart::check_waiting_records() {
  AheadFile ahead(output_.ahead_path(), {}, identity(), resumed_.lines);
  const std::uint64_t end = resumed_.lines + ahead.load(progress_).size();
  for (std::uint64_t index = resumed_.lines; index < end; ++index, ahead.pop()) {
    const std::optional<Line> text = next_line();
    const std::optional<AheadFile::Entry> entry = ahead.front();
    if (!text || !entry) continue;
    const RequestLine line = read_line(*text, index, options_, sampling());
    for (const std::string& record : split(trimmed(entry->records), '\n')) {
      const StoredRecord stored = inspect_record(parse_json(record, "a waiting record", record.size()), line);
      require_same_model_name(stored, line);
      longest_sequence_ = std::max(longest_sequence_, stored.sequence_length);
    }
  }
  return_to_line(resumed_.lines);
}

// Whether the resumed records would have been the same in the engine's context.
bool BatchStart::records_fit(const Engine& engine, int earlier_context) {
  const int context = engine.info().max_model_len;
  if (longest_sequence_ >= std::min(context, earlier_context)) return false;
  if (context <= earlier_context || resumed_.errors == 0) return true;
  bool refuses_the_same = true;
  read_answers([&](const Answered& answer) {
    if (!answer.has_error) return;
    RequestLine line = answer.line;
    prepare_line(line, engine);
    refuses_the_same &= line.failure.has_value();
  });
  return refuses_the_same;
}

void BatchStart::finish(const Engine& engine, int tensor_ranks) {
  if (output_.is_stream()) return output_.start({});
  const ModelInfo& model = engine.info();
  state_.model = {.sampled_digest = sampled_model_digest(model),
                  .whole_digest = whole_model_digest(model, engine_options_.random_weights, progress_),
                  .dtype = name_of(model.dtype),
                  .random_weights = engine_options_.random_weights,
                  .max_model_len = model.max_model_len,
                  .max_model_len_given = engine_options_.max_model_len.has_value(),
                  .tensor_ranks = state_.mode() == Determinism::batch ? tensor_ranks : 0};
  if (write_times(engine_options_.model) != model_times_) {
    throw RunError(fmt::format("the files in {} changed while the model loaded", engine_options_.model));
  }
  if (earlier_) {
    check_resumable(output_.path(), [&] {
      if (output_.kept_ahead_file()) check_waiting_records();
      earlier_->check_model(state_.model, records_fit(engine, earlier_->model.max_model_len));
    });
  }
  output_.start(state_.text());
  if (earlier_) log::info("resuming after {} of {} requests", resumed_.lines, input_lines_);
}

}  // namespace yoke
