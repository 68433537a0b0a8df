#pragma once
// Int4 weights in the panels of linear.h. They are widened in registers only.
#include <cstdint>

#include "kernels/cpu/linear.h"

namespace yoke::cpu {

inline constexpr int kCodesPerWord = 8;

// weight = (code - zero) * scale
struct Int4Panel {
  const std::uint32_t* codes;           // [columns / kCodesPerWord, kPanelWidth], the first column in the low bits
  const float* scales;                  // [groups, kPanelWidth]
  const std::uint8_t* zeros;            // [groups, kPanelWidth]
  const std::int32_t* input_of_column;  // [columns]; -1 is padding.
  int columns;
  int group_size;  // Both are multiples of kCodesPerWord.
};

void multiply_int4_panel(const Int4Panel& panel, const PanelProduct& product);

}  // namespace yoke::cpu
