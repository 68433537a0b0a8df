#include "runtime/engine/stop_strings.h"

#include <algorithm>

namespace yoke {

std::string StopStrings::push(std::string_view piece) {
  held_ += piece;
  std::size_t cut = std::string::npos;
  for (const std::string& stop : stops_) cut = std::min(cut, held_.find(stop));
  found_ = cut != std::string::npos;
  if (!found_) {
    const auto may_begin_stop = [&](std::string_view tail) {
      return std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(tail); });
    };
    cut = 0;
    while (cut < held_.size() && !may_begin_stop(std::string_view(held_).substr(cut))) ++cut;
  }
  std::string safe = held_.substr(0, cut);
  held_.erase(0, found_ ? std::string::npos : cut);
  return safe;
}

}  // namespace yoke
