#pragma once
#include <string>
#include <vector>

#include "runtime/devices/gpus.h"

namespace yoke::launcher {

// Binds this process, one of `ranks` on its host, to its share of the cores that it may use. Rank r has GPU
// r % gpus.size(). Returns the hardware threads as a list such as "0-7,64-71". Throws RunError.
std::string bind_near_gpu(const std::vector<Gpu>& gpus, int rank, int ranks);

}  // namespace yoke::launcher
