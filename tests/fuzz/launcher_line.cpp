// yokerun's arguments (the first line), with the rest as both its hostfile and its appfile.
#include <cstdint>
#include <cstdlib>

#include "launcher/interface_choice.h"
#include "launcher/rank_protocol.h"
#include "launcher/secrets.h"
#include "runtime/base/error.h"
#include "runtime/base/strings.h"

namespace {

// A rank's side must leave no carrier's name among its program's arguments, unless the user typed one.
void carry_secrets(yoke::launcher::CommandLine line, bool typed_a_carrier) {
  using namespace yoke::launcher;
  CommandLine plain = line;
  move_secrets_to_environment(plain);
  move_secrets_to_carriers(line);
  for (Context& context : line.contexts) {
    for (const auto& [name, value] : line.environment) setenv(name.c_str(), value.value_or("").c_str(), 1);
    take_secrets_from_carriers(context.program);
    if (!typed_a_carrier && yoke::join(context.program, " ").find(kCarrierPrefix) != std::string::npos) std::abort();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace yoke::launcher;
  const std::string text(reinterpret_cast<const char*>(data), size);
  const std::string arguments = text.substr(0, text.find('\n'));
  const std::string file = text.substr(arguments.size());
  const Cluster cluster{.hosts = {{"a", {.gpus = {.visible = {{}, {}}}, .interfaces = {{"eth0", 0x0A000001, 8}}}},
                                  {"b", {.interfaces = {{"eth1", 0x0A000002, 8}}}}}};
  try {
    CommandLine line = parse_command_line(yoke::split(arguments, ' '));
    if (line.has({"app"})) expand_appfile(line, file);
    for (Option& option : line.contexts[0].options) {
      if (option.name == "hostfile") option.file_text = file;
    }
    carry_secrets(line, text.find(kCarrierPrefix) != std::string::npos);
    const Words program = line.contexts.back().program;
    use_gpus_as_slots(line, cluster);
    choose_network(line, cluster, file);
    if (line.contexts.back().program != program) std::abort();
  } catch (const yoke::InputError&) {
    return 0;
  }
  return 0;
}
