#pragma once
#include <string>
#include <vector>

namespace yoke {

// One line a row, in columns that are aligned on the left.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace yoke
