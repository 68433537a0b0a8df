#pragma once
// mpirun's command line, taken apart far enough to edit. What yokerun does not know passes through as typed.
#include <chrono>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace yoke::launcher {

using Words = std::vector<std::string>;
using Names = std::initializer_list<std::string_view>;

struct Option {
  std::string name;  // Without dashes, and the same for all synonyms: "np", "host", "hostfile", "mca".
  Words values;
  Words typed;
  // Of a hostfile that could be read. Where it is `edited`, mpirun gets this text instead of the file.
  std::optional<std::string> file_text;
  bool edited = false;

  [[nodiscard]] bool is_one_of(Names names) const;
};

Option make_option(const std::string& flag, const Words& values = {});

// The part of the line between two colons.
struct Context {
  std::vector<Option> options;
  Words program;

  [[nodiscard]] const Option* find(std::string_view name) const;
};

struct CommandLine {
  std::vector<Context> contexts;
  // Changes to mpirun's environment. No value means unset.
  std::map<std::string, std::optional<std::string>> environment;
  // MCA parameters from the environment and from Open MPI's files.
  std::map<std::string, std::string> inherited_mca;

  // yokerun's own options.
  bool dry_run = false;
  bool share_gpu = false;
  std::chrono::duration<double> grace{30};
  std::string iface;

  [[nodiscard]] bool has(Names names) const;
  // An MCA parameter's value, wherever it was given.
  [[nodiscard]] std::optional<std::string> mca(const std::string& name) const;
  // Replaces it through the environment, which unlike --mca is the same in Open MPI 4 and 5.
  void set_mca(const std::string& name, const std::optional<std::string>& value);
  // Each NAME or NAME=VALUE that the user asked mpirun to export.
  [[nodiscard]] Words exports() const;
  // Puts an option before the first program.
  void add(const std::string& flag, const Words& values = {});

  // False where mpirun will only print a complaint, its help or its version.
  [[nodiscard]] bool starts_programs() const;
  [[nodiscard]] bool chooses_mapping() const;
  [[nodiscard]] bool chooses_binding() const;
};

// Throws InputError on a bad value for one of yokerun's own options. mpirun judges the rest.
CommandLine parse_command_line(const Words& arguments);

// The blank-separated words of each line of one of Open MPI's files, without comments, empty lines or a BOM.
std::vector<Words> lines_of_words(std::string_view text);
// Replaces the programs with those of an --app file.
void expand_appfile(CommandLine& line, std::string_view text);

}  // namespace yoke::launcher
