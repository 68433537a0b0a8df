#pragma once
// A matrix with cuts keeps its codes as the lanes of an MMA want them. A span is 64 bytes of a row: eight steps of 16
// columns in int4, or four in FP8. Lane t of a row's four has vector t, with columns 2t, 2t + 1, 2t + 8 and 2t + 9 of
// each step in turn.
#include "kernels/cuda/projection/quantized.cuh"

namespace yoke::cuda {

// A run is the columns of 16 bytes: kRun is 32 in int4, and 16 in FP8. kGroupRuns runs share a scale.
template <int kRun, int kGroupRuns>
struct CodeRuns {};

template <class Body>
auto with_code_runs(const WeightShape& weights, Body body) {
  if (weights.format == WeightFormat::fp8) return body(CodeRuns<16, 4>{});
  return weights.group_shift >= 7 ? body(CodeRuns<32, 4>{}) : body(CodeRuns<32, 1>{});
}

// The left operands of a run, from a word of each of a lane's two rows.
template <class T, int kRun>
__device__ __forceinline__ void expand_words(unsigned low, unsigned high, unsigned low_group, unsigned high_group,
                                             uint4* operands) {
  if constexpr (kRun == 32) {
    const uint4 of_low = expand_codes<T>(low, low_group), of_high = expand_codes<T>(high, high_group);
    operands[0] = {of_low.x, of_high.x, of_low.y, of_high.y};
    operands[1] = {of_low.z, of_high.z, of_low.w, of_high.w};
  } else {
    const auto pair = [](unsigned codes, int first, unsigned group) {
      return expand_e4m3<T>(codes, 0, e4m3_selector(first, first + 1), e4m3_factor<T>(__uint_as_float(group)));
    };
    operands[0] = {pair(low, 0, low_group), pair(high, 0, high_group), pair(low, 2, low_group),
                   pair(high, 2, high_group)};
  }
}

}  // namespace yoke::cuda
