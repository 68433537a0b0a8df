#pragma once
#include <vector>

namespace yoke {

// The hardware threads that the calling thread may run on, by number and in order. Never empty.
std::vector<int> allowed_cores();

}  // namespace yoke
