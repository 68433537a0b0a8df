#pragma once
#include "launcher/command_line.h"
#include "launcher/placement.h"

namespace yoke::launcher {

// Makes MPI and NCCL use one interface between hosts, within what --iface, MPI's own parameters or `nccl_filter` (the
// user's NCCL_SOCKET_IFNAME) allow. Throws InputError if a host lacks the --iface.
void choose_network(CommandLine& line, const Cluster& cluster, const std::optional<std::string>& nccl_filter);

}  // namespace yoke::launcher
