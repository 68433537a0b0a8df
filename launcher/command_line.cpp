#include "launcher/command_line.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "runtime/base/error.h"
#include "runtime/base/strings.h"

namespace yoke::launcher {
namespace {

bool contains(Names names, std::string_view name) { return std::ranges::find(names, name) != names.end(); }

std::string canonical_name(std::string_view flag) {
  const std::string_view name = flag.substr(std::min(flag.find_first_not_of('-'), flag.size()));
  if (contains({"n", "c"}, name)) return "np";
  if (name == "H") return "host";
  if (name == "machinefile") return "hostfile";
  if (name == "rf") return "rankfile";
  if (name == "mapby") return "map-by";
  if (name == "bindto") return "bind-to";
  if (contains({"gmca", "omca", "gomca", "prtemca", "pmixmca", "gpmixmca"}, name)) return "mca";
  return std::string(name);
}

// In Open MPI 4.1 or 5. An option that is not listed is taken to have none.
std::size_t value_count(std::string_view name) {
  static const Words kTakeOne = split(
      "np N x am app add-host add-hostfile bind-to cf cartofile cpu-list cpu-set cpus-per-proc cpus-per-rank debugger "
      "default-hostfile display dvm-uri exec-agent forward-signals grace hnp host hostfile iface initial-errhandler "
      "keepalive launch-agent map-by max-restarts max-vm-size memory-alloc-kinds mpi-memory-alloc-kinds npernode "
      "npersocket ompi-server output output-directory output-filename path personality pmix-prefix app-prefix ppr "
      "prefix preload-files pset rank-by rankby rankfile report-events report-pid report-uri rtos runtime-options "
      "set-env unset-env soft spawn-timeout stdin stream-buffering timeout tmpdir tune wd wdir with-ft xml-file xterm "
      "arch file gpu-support",
      ' ');
  if (contains({"mca", "append-env", "prepend-env"}, name)) return 2;
  return static_cast<std::size_t>(std::ranges::count(kTakeOne, name));
}

// Reads the option at `next`, and moves past it.
Option read_option(const Words& words, std::size_t& next) {
  const std::string& flag = words[next++];
  if (const std::size_t equals = flag.find('='); equals != std::string::npos) {
    return {.name = canonical_name(flag.substr(0, equals)), .values = {flag.substr(equals + 1)}, .typed = {flag}};
  }
  Option option = make_option(flag);
  for (std::size_t count = value_count(option.name); count > 0 && next < words.size(); --count) {
    option.values.push_back(words[next]);
    option.typed.push_back(words[next++]);
  }
  return option;
}

std::chrono::duration<double> read_grace(const std::string& text) {
  constexpr double kLongest = 86400;
  const double seconds = parse_number<double>(text).value_or(-1);
  if (seconds >= 0 && seconds <= kLongest) return std::chrono::duration<double>(seconds);
  throw InputError(fmt::format("--grace takes a number of seconds from 0 to {}, not \"{}\"", kLongest, text));
}

bool read_switch(const Option& option) {
  if (option.values.empty() || option.values[0] == "true") return true;
  if (option.values[0] == "false") return false;
  throw InputError(fmt::format("--{} takes true or false, not \"{}\"", option.name, option.values[0]));
}

// False if the option is mpirun's.
bool take_own_option(const Option& option, CommandLine& line) {
  const std::string value = option.values.empty() ? "" : option.values[0];
  if (option.name == "dry-run") {
    line.dry_run = read_switch(option);
  } else if (option.name == "share-gpu") {
    line.share_gpu = read_switch(option);
  } else if (option.name == "grace") {
    line.grace = read_grace(value);
  } else if (option.name == "iface") {
    if (value.empty() || value.starts_with('-')) throw InputError("--iface takes an interface's name or a subnet");
    line.iface = value;
  } else {
    return false;
  }
  return true;
}

void read_contexts(const Words& words, CommandLine& line) {
  line.contexts.emplace_back();
  bool options_ended = false;
  for (std::size_t next = 0; next < words.size();) {
    Context& context = line.contexts.back();
    if (words[next] == ":") {
      line.contexts.emplace_back();
      options_ended = false;
      ++next;
    } else if (options_ended || !words[next].starts_with('-')) {
      context.program.push_back(words[next++]);
      options_ended = true;
    } else if (words[next] == "--") {
      options_ended = true;
      ++next;
    } else if (Option option = read_option(words, next); !take_own_option(option, line)) {
      context.options.push_back(std::move(option));
    }
  }
}

bool sets_mca(const Option& option, const std::string& name) {
  return option.name == "mca" && option.values.size() == 2 && option.values[0] == name;
}

// In lower case.
std::string mapping_policy(const CommandLine& line) {
  std::string policy = line.mca("rmaps_base_mapping_policy").value_or("");
  policy += line.mca("rmaps_default_mapping_policy").value_or("");
  for (const Context& context : line.contexts) {
    if (const Option* option = context.find("map-by")) policy += option->values[0];
  }
  return lower_case(policy);
}

}  // namespace

bool Option::is_one_of(Names names) const { return contains(names, name); }

Option make_option(const std::string& flag, const Words& values) {
  Option option{.name = canonical_name(flag), .values = values, .typed = {flag}};
  option.typed.insert(option.typed.end(), values.begin(), values.end());
  return option;
}

const Option* Context::find(std::string_view name) const {
  const auto last = std::ranges::find(options.rbegin(), options.rend(), name, &Option::name);
  return last == options.rend() || last->values.size() < value_count(name) ? nullptr : &*last;
}

bool CommandLine::has(Names names) const {
  return std::ranges::any_of(contexts, [&](const Context& context) {
    return std::ranges::any_of(context.options, [&](const Option& option) { return option.is_one_of(names); });
  });
}

std::optional<std::string> CommandLine::mca(const std::string& name) const {
  for (const Context& context : contexts) {
    for (const Option& option : context.options) {
      if (sets_mca(option, name)) return option.values[1];
    }
  }
  const auto inherited = inherited_mca.find(name);
  return inherited == inherited_mca.end() ? std::nullopt : std::optional(inherited->second);
}

void CommandLine::set_mca(const std::string& name, const std::optional<std::string>& value) {
  for (Context& context : contexts) {
    std::erase_if(context.options, [&](const Option& option) { return sets_mca(option, name); });
  }
  environment["OMPI_MCA_" + name] = value;
  inherited_mca.erase(name);
  if (value) inherited_mca[name] = *value;
}

Words CommandLine::exports() const {
  Words entries = split(mca("mca_base_env_list").value_or(""), ';');
  for (const Context& context : contexts) {
    for (const Option& option : context.options) {
      if (option.name == "x") entries.insert(entries.end(), option.values.begin(), option.values.end());
    }
  }
  return entries;
}

void CommandLine::add(const std::string& flag, const Words& values) {
  contexts.front().options.push_back(make_option(flag, values));
}

bool CommandLine::starts_programs() const {
  return !has({"h", "help", "V", "version"}) &&
         std::ranges::any_of(contexts, [](const Context& context) { return !context.program.empty(); });
}

bool CommandLine::chooses_mapping() const {
  const std::string policy = mapping_policy(*this);
  // A policy such as ":oversubscribe" only qualifies the default.
  return (!policy.empty() && !policy.starts_with(':')) || mca("rmaps") ||
         has({"N", "npernode", "pernode", "npersocket", "ppr", "rankfile", "bynode", "byslot", "bycore",
              "cpus-per-proc", "cpus-per-rank"});
}

bool CommandLine::chooses_binding() const {
  const std::string policy = mapping_policy(*this);
  const auto mentions = [&](const char* word) { return policy.find(word) != std::string::npos; };
  return mentions("pe=") || mentions("pe-list=") || mentions("rankfile") || mca("hwloc_base_binding_policy") ||
         mca("hwloc_default_binding_policy") ||
         has({"bind-to", "bind-to-core", "bind-to-socket", "cpu-set", "cpu-list", "cpus-per-proc", "cpus-per-rank",
              "rankfile", "npersocket"});
}

CommandLine parse_command_line(const Words& arguments) {
  CommandLine line;
  read_contexts(arguments, line);
  return line;
}

std::vector<Words> lines_of_words(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::vector<Words> lines;
  std::string unix_text(text);
  std::ranges::replace(unix_text, '\r', '\n');
  for (const std::string& line : split(unix_text, '\n')) {
    std::istringstream stream(line.substr(0, std::min(line.find('#'), line.find("//"))));
    Words words(std::istream_iterator<std::string>{stream}, {});
    if (!words.empty()) lines.push_back(std::move(words));
  }
  return lines;
}

void expand_appfile(CommandLine& line, std::string_view text) {
  const std::vector<Words> programs = lines_of_words(text);
  if (programs.empty()) return;
  std::vector<Option> shared = std::move(line.contexts.front().options);
  std::erase_if(shared, [](const Option& option) { return option.is_one_of({"app", "np"}); });
  line.contexts.clear();
  for (const Words& words : programs) read_contexts(words, line);
  std::vector<Option>& first = line.contexts.front().options;
  first.insert(first.begin(), shared.begin(), shared.end());
}

}  // namespace yoke::launcher
