#pragma once
#include "launcher/command_line.h"

namespace yoke::launcher {

// Arguments -> the hosts' GPUs -> placement -> mpirun -> supervision. Returns the exit status.
int launch(const Words& arguments);

}  // namespace yoke::launcher
