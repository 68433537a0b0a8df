#include "runtime/comm/gather.h"

#include <algorithm>
#include <cstdint>

namespace yoke {

std::vector<Bytes> gather_bytes(Group& group, Bytes mine) {
  const std::vector<std::uint64_t> sizes = gather_values<std::uint64_t>(group, mine.size());
  mine.resize(std::max<std::uint64_t>(1, *std::ranges::max_element(sizes)));
  Bytes all(mine.size() * sizes.size());
  group.all_gather(mine, all);
  std::vector<Bytes> messages;
  for (std::size_t rank = 0; rank < sizes.size(); ++rank) {
    const std::byte* start = &all[rank * mine.size()];
    messages.emplace_back(start, start + sizes[rank]);
  }
  return messages;
}

}  // namespace yoke
