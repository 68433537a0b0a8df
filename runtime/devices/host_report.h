#pragma once
// What one process sees of its host, in a form that can be sent to others.
#include <string>
#include <string_view>
#include <vector>

#include "runtime/devices/gpus.h"
#include "runtime/devices/network.h"

namespace yoke {

struct HostReport {
  std::string host;
  GpuInventory gpus;
  std::vector<Interface> interfaces;
  std::string given_gpu;  // The UUID that yokerun gave this rank, if any.
};

std::string host_name();

// One line, without its end.
std::string encode(const HostReport& report);
// Throws RunError on other text.
HostReport decode_host_report(std::string_view line);

}  // namespace yoke
