// Says where a run's GPU time goes. Load it with CUDA_INJECTION64_PATH.
//
// Kernels overlap, so each is charged from the end of the one before it to its own end: the charges add up to the step.
#include <cupti.h>
#include <cxxabi.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <string>
#include <vector>

namespace {

struct Kernel {
  std::uint64_t start;
  std::uint64_t end;
  const char* name;
  int blocks;
  unsigned graph;
};

std::mutex kernels_mutex;
std::vector<Kernel> kernels;

void lend_buffer(std::uint8_t** buffer, std::size_t* size, std::size_t* max_records) {
  *size = std::size_t{16} << 20;
  *buffer = new std::uint8_t[*size];
  *max_records = 0;
}

void take_buffer(CUcontext /*context*/, std::uint32_t /*stream*/, std::uint8_t* buffer, std::size_t /*size*/,
                 std::size_t used) {
  const std::scoped_lock lock(kernels_mutex);
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
    const auto& kernel = *reinterpret_cast<CUpti_ActivityKernel9*>(record);
    kernels.push_back(
        {kernel.start, kernel.end, kernel.name, kernel.gridX * kernel.gridY * kernel.gridZ, kernel.graphId});
  }
  delete[] buffer;
}

std::string name_of(const Kernel& kernel) {
  const std::unique_ptr<char, decltype(&std::free)> plain(abi::__cxa_demangle(kernel.name, nullptr, nullptr, nullptr),
                                                          &std::free);
  std::string name = plain ? plain.get() : kernel.name;
  for (const std::string noise : {"void ", "yoke::cuda::", "(anonymous namespace)::", "__nv_bfloat16", "__half"}) {
    for (std::size_t at = 0; (at = name.find(noise)) != std::string::npos;) name.erase(at, noise.size());
  }
  return name.substr(0, std::min<std::size_t>(name.find('('), 52));
}

void report() {
  cuptiActivityFlushAll(1);
  std::ranges::sort(kernels, {}, &Kernel::end);
  struct Site {
    std::size_t first = 0;
    std::vector<double> charged, lead;
  };
  // One kernel can serve two places in a layer. What runs before it tells them apart.
  std::map<std::tuple<unsigned, const char*, int, const char*, int>, Site> sites;
  for (std::size_t i = 1; i < kernels.size(); ++i) {
    const Kernel& kernel = kernels[i];
    const Kernel& before = kernels[i - 1];
    Site& site = sites[{kernel.graph, kernel.name, kernel.blocks, before.name, before.blocks}];
    if (site.first == 0) site.first = i;
    site.charged.push_back(static_cast<double>(kernel.end - before.end) / 1e3);
    site.lead.push_back(static_cast<double>(static_cast<std::int64_t>(before.end - kernel.start)) / 1e3);
  }
  std::map<std::size_t, Site*> in_order;
  for (auto& entry : sites) in_order[entry.second.first] = &entry.second;
  const auto median = [](std::vector<double>& values) {
    std::ranges::sort(values);
    return values[values.size() / 2];
  };
  std::map<std::string, double> totals;
  std::fputs("graph  calls  median us  started early by  kernel\n", stderr);
  for (const auto& [first, site] : in_order) {
    const std::string name = name_of(kernels[first]);
    totals[name] += std::reduce(site->charged.begin(), site->charged.end()) / 1e3;
    if (site->charged.size() < 16) continue;
    std::fprintf(stderr, "%5u %6zu %10.2f %10.2f  %s x%d\n", kernels[first].graph, site->charged.size(),
                 median(site->charged), median(site->lead), name.c_str(), kernels[first].blocks);
  }
  std::fputs("ms in all  kernel\n", stderr);
  for (const auto& [name, milliseconds] : totals) std::fprintf(stderr, "%9.1f  %s\n", milliseconds, name.c_str());
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the driver looks for this name.
extern "C" [[gnu::visibility("default")]] int InitializeInjection() {
  return static_cast<int>(cuptiActivityRegisterCallbacks(lend_buffer, take_buffer) == CUPTI_SUCCESS &&
                          cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS &&
                          std::atexit(report) == 0);
}
