#pragma once
// Where ranks go: pure functions of the command line and of what the hosts have.
#include <cstdint>
#include <string>
#include <vector>

#include "launcher/command_line.h"
#include "runtime/devices/host_report.h"

namespace yoke::launcher {

struct Host {
  std::string name;  // As mpirun knows it.
  HostReport report;
  bool is_alias = false;  // Another name of an earlier host.
};

enum class Scheduler : std::uint8_t { none, gave_hosts, gave_slots };

struct Cluster {
  std::vector<Host> hosts;
  Scheduler scheduler = Scheduler::none;
  bool is_local = false;      // Every rank runs on the launching host.
  std::string lacks_yokerun;  // A host on which yokerun is not at the launching host's path, if any.
};

// Makes each host's slots its GPUs. The line stays as it is, for mpirun to judge, where the user chose the slots or a
// mapping, where there is no GPU, and where it asks for more ranks than that gives without --oversubscribe.
void use_gpus_as_slots(CommandLine& line, const Cluster& cluster);

// The operating system's numbers of one core's hardware threads.
using Core = std::vector<int>;

// The hardware threads for local rank `rank`. `cores` are those allowed, in the topology's order, and nearby[r] has the
// indices of those nearest to rank r's GPU. Ranks with the same nearby cores divide them, or share them all where there
// are too few. If some rank has none nearby, the ranks divide all cores.
std::vector<int> share_of_cores(const std::vector<Core>& cores, std::vector<std::vector<int>> nearby, int rank);

}  // namespace yoke::launcher
