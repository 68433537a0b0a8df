// yokerun's arguments (the first line), with the rest as both its hostfile and its appfile.
#include <cstdint>
#include <cstdlib>

#include "launcher/interface_choice.h"
#include "runtime/base/error.h"
#include "runtime/base/strings.h"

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
    const Words program = line.contexts.back().program;
    use_gpus_as_slots(line, cluster);
    choose_network(line, cluster, file);
    if (line.contexts.back().program != program) std::abort();
  } catch (const yoke::InputError&) {
    return 0;
  }
  return 0;
}
