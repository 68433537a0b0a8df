#pragma once

namespace yoke::launcher {

// Leaves a small process, "yoke-guard", in this rank's process group, for as long as the rank lives. It turns
// kStopSignal into SIGTERM for the group, and kills the group on kKillSignal or when the rank's parent (mpirun or its
// daemon) dies. It signals nothing outside the group. `arguments` is main's argv.
void start_guard(char** arguments);

}  // namespace yoke::launcher
