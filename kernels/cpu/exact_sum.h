#pragma once
// Sums that no order of adding changes. Each term is rounded to a multiple of 2^-30, and float64 adds those exactly
// while a sum stays below 2^23. Unlike an integer, it then rounds rather than wraps, and it keeps NaN and infinity.

namespace yoke::cpu {

constexpr double exact_term(float value) {
  constexpr double kRounder = 0x1.8p22;  // Its last bit is worth 2^-30.
  return value + kRounder - kRounder;
}

}  // namespace yoke::cpu
