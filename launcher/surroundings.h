#pragma once
// What passes between a command line and the files and variables around it.
#include "launcher/command_line.h"

namespace yoke::launcher {

// Parses the arguments, and reads the appfile, hostfiles and MCA parameters that go with them.
CommandLine load_command_line(const Words& arguments);

// Points a bare `yoke` at the one beside yokerun, which other hosts may not have in PATH, unless PATH has another.
void find_yoke(CommandLine& line);
// Keeps this host's CUDA_VISIBLE_DEVICES from other hosts, unless the user exports it.
void keep_visible_devices_here(CommandLine& line);
// Has mpirun export HF_*, NCCL_* and YOKE_*, by name.
void export_variables(CommandLine& line);
// The value that the ranks will see.
std::optional<std::string> exported_value(const CommandLine& line, const std::string& name);

}  // namespace yoke::launcher
