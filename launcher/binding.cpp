#include "launcher/binding.h"

#include <hwloc.h>
#include <hwloc/linux.h>

#include <cstdlib>
#include <memory>

#include "launcher/placement.h"
#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/base/strings.h"

namespace yoke::launcher {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

CpuSet empty_set() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

// Only cores are wanted. hwloc's plugins, its visit to every core and its scan of the PCI bus would each take longer
// than the rest of the launch.
Topology load_topology() {
  const bool has_plugin_path = environment("HWLOC_PLUGINS_PATH").has_value();
  setenv("HWLOC_PLUGINS_PATH", "", 0);
  hwloc_topology_t raw = nullptr;
  const int failed = hwloc_topology_init(&raw);
  if (!has_plugin_path) unsetenv("HWLOC_PLUGINS_PATH");
  if (failed != 0) throw RunError("hwloc cannot start");
  Topology topology(raw, hwloc_topology_destroy);
  hwloc_topology_set_components(raw, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
  hwloc_topology_set_cache_types_filter(raw, HWLOC_TYPE_FILTER_KEEP_NONE);
  if (environment("HWLOC_XMLFILE")) hwloc_topology_set_io_types_filter(raw, HWLOC_TYPE_FILTER_KEEP_ALL);
  if (hwloc_topology_load(raw) != 0) throw RunError("hwloc cannot read the topology");
  return topology;
}

std::vector<Core> allowed_cores(hwloc_topology_t topology) {
  const CpuSet allowed = empty_set();
  if (hwloc_get_cpubind(topology, allowed.get(), HWLOC_CPUBIND_THREAD) != 0) throw RunError(errno_text());
  std::vector<Core> cores;
  hwloc_obj_t last_core = nullptr;
  for (hwloc_obj_t thread = nullptr;
       (thread = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, thread)) != nullptr;) {
    if (hwloc_bitmap_isset(allowed.get(), thread->os_index) == 0) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, thread);
    if (core == nullptr || core != last_core) cores.emplace_back();
    cores.back().push_back(static_cast<int>(thread->os_index));
    last_core = core;
  }
  return cores;
}

std::vector<int> cores_near(const Gpu& gpu, const std::vector<Core>& cores, hwloc_topology_t topology) {
  const CpuSet near = empty_set();
  if (hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(topology, gpu.pci_address.c_str())) {
    hwloc_bitmap_copy(near.get(), hwloc_get_non_io_ancestor_obj(topology, device)->cpuset);
  } else {
    hwloc_linux_read_path_as_cpumask(("/sys/bus/pci/devices/" + gpu.pci_address + "/local_cpus").c_str(), near.get());
  }
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(cores); ++index) {
    if (hwloc_bitmap_isset(near.get(), cores[index].front()) != 0) indices.push_back(index);
  }
  return indices;
}

}  // namespace

std::string bind_near_gpu(const std::vector<Gpu>& gpus, int rank, int ranks) {
  const Topology topology = load_topology();
  const std::vector<Core> cores = allowed_cores(topology.get());
  std::vector<std::vector<int>> nearby(ranks);
  for (std::size_t other = 0; other < nearby.size() && !gpus.empty(); ++other) {
    nearby[other] = cores_near(gpus[other % gpus.size()], cores, topology.get());
  }
  const CpuSet share = empty_set();
  for (const int thread : share_of_cores(cores, nearby, rank)) hwloc_bitmap_set(share.get(), thread);
  if (hwloc_set_cpubind(topology.get(), share.get(), HWLOC_CPUBIND_THREAD) != 0) throw RunError(errno_text());
  std::string list(hwloc_bitmap_list_snprintf(nullptr, 0, share.get()), '\0');
  hwloc_bitmap_list_snprintf(list.data(), list.size() + 1, share.get());
  return list;
}

}  // namespace yoke::launcher
