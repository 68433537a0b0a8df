#pragma once
// The hosts that a command line names with --host and --hostfile.
#include <optional>
#include <string>
#include <vector>

#include "launcher/command_line.h"

namespace yoke::launcher {

struct ListedHost {
  std::string name;
  std::optional<int> slots;  // Where the user gave a number, or repeated the name.
};

// Each host once, in order. Nothing for a list that only mpirun can resolve, such as "+n0" or an unreadable file.
std::optional<std::vector<ListedHost>> listed_hosts(const Option& option);
// Those of its --host options, or else of its hostfile. Empty where it has neither.
std::optional<std::vector<ListedHost>> listed_hosts(const Context& context);

// Gives these slots to the hosts of a --host or --hostfile option that have none. A host given 0 is left out.
void fill_in_slots(Option& option, const std::map<std::string, int>& slots);

}  // namespace yoke::launcher
