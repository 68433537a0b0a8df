#include "kernels/cpu/int4.h"

#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/int4.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace yoke::cpu::HWY_NAMESPACE {
namespace {

struct Int4Kernel {
  using Words = hn::Rebind<std::int32_t, Floats>;

  // Adds one group's columns, for the outputs from `first`.
  template <int kVectors, class Sums>
  static HWY_INLINE void add_group(const Int4Panel& panel, int group, int first, const PanelProduct& product,
                                   Sums& sums) {
    const Floats d;
    hn::Vec<Floats> scales[kVectors];
    hn::Vec<Floats> offsets[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int at = group * kPanelWidth + first + v * kLanes;
      const auto zeros = hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), panel.zeros + at));
      scales[v] = hn::LoadU(d, panel.scales + at);
      offsets[v] = hn::Mul(hn::ConvertTo(d, zeros), scales[v]);
    }
    const int end = std::min(panel.columns, (group + 1) * panel.group_size);
    for (int column = group * panel.group_size; column < end; column += kCodesPerWord) {
      const std::uint32_t* words = panel.codes + std::ptrdiff_t{column / kCodesPerWord} * kPanelWidth + first;
#pragma GCC unroll 8
      for (int code = 0; code < kCodesPerWord; ++code) {
        const int input = panel.input_of_column[column + code];
        if (input < 0) continue;
        hn::Vec<Floats> weights[kVectors];
#pragma GCC unroll 4
        for (std::ptrdiff_t v = 0; v < kVectors; ++v) {
          const auto packed = hn::BitCast(Words(), hn::LoadU(hn::RebindToUnsigned<Floats>(), words + v * kLanes));
          const auto codes = hn::And(hn::ShiftRightSame(packed, 4 * code), hn::Set(Words(), 15));
          weights[v] = hn::MulSub(hn::ConvertTo(d, codes), scales[v], offsets[v]);
        }
        sums.add(product.input + input, product.input_stride, weights);
      }
    }
  }

  template <int kRows>
  static void run(const Int4Panel& panel, const PanelProduct& product) {
    constexpr int kVectors = tile_vectors(kRows, kPanelWidth);
    for (int first = 0; first < kPanelWidth; first += kVectors * kLanes) {
      Tile<kRows, kVectors> sums(product.sums + first, kPanelWidth);
      for (int group = 0; group * panel.group_size < panel.columns; ++group) {
        add_group<kVectors>(panel, group, first, product, sums);
      }
      sums.store(product.sums + first, kPanelWidth);
    }
  }
};

void multiply_int4(const Int4Panel& panel, const PanelProduct& product) {
  run_with_rows<Int4Kernel, kTileRows>(product.rows, panel, product);
}

}  // namespace
}  // namespace yoke::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace yoke::cpu {

HWY_EXPORT(multiply_int4);

void multiply_int4_panel(const Int4Panel& panel, const PanelProduct& product) {
  HWY_DYNAMIC_DISPATCH(multiply_int4)(panel, product);
}

}  // namespace yoke::cpu
#endif
