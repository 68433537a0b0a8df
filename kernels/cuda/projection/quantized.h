#pragma once
// Quantized weights. A word of int4 or MXFP4 holds eight codes, in the order 0 2 4 6 1 3 5 7 from its low bits, so that
// one mask yields two neighbours. FP8 codes lie in column order. The word of an int4 group holds its scale, and above
// that its zero point plus a constant, both of the launch's dtype. That of the other formats is a float32 scale.
#include <cstddef>

#include "kernels/cuda/projection/projection.h"

namespace yoke::cuda {

// Kernels may read this far past the last row.
inline constexpr std::size_t kInt4SlackBytes = 512;

// In place, from codes in column order.
void interleave_codes(const Launch& launch, std::uint32_t* codes, std::size_t words);
// In place, for the kernels with cuts. No others can read it then.
void put_in_lane_order(const Launch& launch, const Weights& weights);
// Host code: the word of one group.
std::uint32_t group_word(DType dtype, float scale, int zero);

// dense: [weights.rows, weights.columns]
void dequantize(const Launch& launch, const Weights& weights, void* dense);

// For FP8 MMAs: input = codes * scale, with one scale a row. codes: [input.count, columns] E4M3
void quantize_rows(const Launch& launch, Rows input, int columns, void* codes, float* scales);

// output[row, c] = input[row, source[c]], or zero where that is -1, for c below output.stride.
void gather_columns(const Launch& launch, Rows input, const std::int32_t* source, Rows output);

}  // namespace yoke::cuda
