#pragma once
#include <cstddef>
#include <filesystem>

#include "runtime/backend/cpu/thread_pool.h"
#include "runtime/base/tensor.h"

namespace yoke::cpu {

// Zeros, aligned to a cache line. The system supplies a large buffer's pages only as they are touched.
Buffer allocate(std::size_t bytes);

// What the host, and the cgroups of a container or a batch job, can still give. `root` holds proc/ and sys/.
std::size_t available_memory(const std::filesystem::path& root = "/");

// Bytes a second.
double read_bandwidth(ThreadPool& pool);

}  // namespace yoke::cpu
