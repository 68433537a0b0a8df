#pragma once

namespace yoke {

inline constexpr const char* kVersion = "0.1.0";

}  // namespace yoke
