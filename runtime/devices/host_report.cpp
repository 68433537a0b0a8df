#include "runtime/devices/host_report.h"

#include <sys/utsname.h>

#include <algorithm>
#include <charconv>

#include "runtime/base/error.h"
#include "runtime/base/strings.h"

namespace yoke {
namespace {

constexpr std::string_view kFormat = "yoke-host-1";
constexpr std::size_t kHeadFields = 5;
constexpr std::size_t kRecordFields = 4;  // A tag and three values.

}  // namespace

std::string host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

std::string encode(const HostReport& report) {
  std::vector<std::string> fields{std::string(kFormat), report.host, report.given_gpu,
                                  report.gpus.installed ? "1" : "0", report.gpus.why_none};
  for (const Gpu& gpu : report.gpus.visible) fields.insert(fields.end(), {"gpu", gpu.uuid, gpu.name, gpu.pci_address});
  for (const Interface& interface : report.interfaces) {
    fields.insert(fields.end(),
                  {"net", interface.name, std::to_string(interface.address), std::to_string(interface.prefix_length)});
  }
  for (std::string& field : fields) {
    std::ranges::replace_if(
        field, [](char letter) { return letter == '\t' || letter == '\n'; }, ' ');
  }
  return join(fields, "\t");
}

HostReport decode_host_report(std::string_view line) {
  const std::vector<std::string> fields = split(line, '\t');
  if (fields.size() < kHeadFields || fields[0] != kFormat || (fields.size() - kHeadFields) % kRecordFields != 0) {
    throw RunError("a host described itself in an unknown form; install the same release of Yoke on every host");
  }
  HostReport report{
      .host = fields[1], .gpus = {.installed = fields[3] == "1", .why_none = fields[4]}, .given_gpu = fields[2]};
  for (std::size_t i = kHeadFields; i < fields.size(); i += kRecordFields) {
    if (fields[i] == "gpu") {
      report.gpus.visible.push_back({fields[i + 1], fields[i + 2], fields[i + 3]});
      continue;
    }
    Interface interface { .name = fields[i + 1], .prefix_length = to_count(fields[i + 3]).value_or(0) };
    std::from_chars(fields[i + 2].data(), fields[i + 2].data() + fields[i + 2].size(), interface.address);
    report.interfaces.push_back(interface);
  }
  return report;
}

}  // namespace yoke
