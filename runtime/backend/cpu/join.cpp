#include "runtime/backend/cpu/join.h"

#include <algorithm>

namespace yoke::cpu {

void join_columns(Group& ranks, Rows own, int rows, const Edges& edges, Rows whole) {
  const auto width_of = [&](int rank) { return edges[rank + 1] - edges[rank]; };
  std::size_t widest = 0;
  for (int rank = 0; rank < ranks.size(); ++rank) widest = std::max<std::size_t>(widest, width_of(rank));
  constexpr std::size_t kMessageFloats = std::size_t{1} << 20;
  const auto most_rows = static_cast<int>(ceil_div(kMessageFloats, widest * ranks.size()));
  for (int first = 0; first < rows; first += most_rows) {
    const int count = std::min(most_rows, rows - first);
    std::vector<float> mine(count * widest);
    std::vector<float> all(ranks.size() * mine.size());
    for (int row = 0; row < count; ++row) std::copy_n(own[first + row], width_of(ranks.rank()), &mine[row * widest]);
    ranks.all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
    for (int rank = 0; rank < ranks.size(); ++rank) {
      for (int row = 0; row < count; ++row)
        std::copy_n(&all[rank * mine.size() + row * widest], width_of(rank), whole[first + row] + edges[rank]);
    }
  }
}

}  // namespace yoke::cpu
