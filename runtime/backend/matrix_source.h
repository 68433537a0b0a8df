#pragma once
// How weights reach a back end. A source is already this rank's slice, shaped [outputs, inputs].
// The read functions may be called from any thread, concurrently, until Executor::load_weights() returns.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <variant>
#include <vector>

#include "kernels/dtype.h"
#include "kernels/weight_format.h"
#include "runtime/backend/joins.h"

namespace yoke {

struct DenseSource {
  DType dtype;
  // Fills out[count, columns], unpadded.
  std::function<void(int first_row, int count, std::byte* out)> read_rows;
};

// weight[r, c] = (code[r, c] - zero[r, g]) * scale[r, g], with g = c / group_size.
struct Int4Values {
  std::vector<std::uint32_t> codes;  // [rows, stored_columns / 8]; column c is bits 4 * (c % 8) and up.
  std::vector<float> scales;         // [rows, groups], groups = ceil(stored_columns / group_size)
  std::vector<std::uint8_t> zeros;   // [rows, groups], 0 to 16
};

struct Int4Source {
  int stored_columns;  // A multiple of 32. Columns that match no input are padding: they meet zeros.
  // [stored_columns]: the input that each column multiplies, or -1. Empty when column c multiplies input c.
  std::vector<std::int32_t> input_of_column;
  std::function<Int4Values()> read;
};

// weight[r, c] = code[r, c] * scale[r, c / group_size]. A block's or a tensor's scale is repeated for each row.
struct Fp8Source {
  // Fills codes[count, columns], E4M3, and scales[count, ceil(columns / group_size)], unpadded.
  std::function<void(int first_row, int count, std::uint8_t* codes, float* scales)> read_rows;
};

// weight[r, c] = code[r, c] * 2^(exponent[r, c / 32] - 127). The columns are a multiple of 32.
struct Mxfp4Source {
  // Fills codes[count, columns / 2], E2M1 with the low nibble first, and exponents[count, columns / 32].
  std::function<void(int first_row, int count, std::uint8_t* codes, std::uint8_t* exponents)> read_rows;
};

// Non-zero values of mean zero, made on the device.
struct RandomSource {
  std::uint64_t seed;
  float deviation;
};

// A matrix's format and size, which are known without its values.
struct MatrixShape {
  int rows;
  int columns;
  WeightFormat format = WeightFormat::dense;
  int group_size = 0;  // Columns that share a scale: a multiple of 32, or 0 for FP8 with one scale a row.
};

struct MatrixSource {
  MatrixShape shape;
  std::variant<DenseSource, Int4Source, Fp8Source, Mxfp4Source, RandomSource> values;
  std::vector<float> bias;  // [rows], or empty
  Edges input_edges{};      // As in Matrix.
};

struct ExpertSource {
  MatrixSource gate;  // [ffn, hidden]
  MatrixSource up;    // [ffn, hidden]
  MatrixSource down;  // [hidden, ffn]
};

}  // namespace yoke
