#pragma once
// How weights reach a back end. A source is already this rank's slice, shaped [outputs, inputs].
// The read functions may be called from any thread, concurrently, until Backend::finish_loading() returns.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <variant>
#include <vector>

#include "kernels/dtype.h"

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
  int group_size;      // A multiple of 32.
  // [stored_columns]: the input that each column multiplies, or -1. Empty when column c multiplies input c.
  std::vector<std::int32_t> input_of_column;
  std::function<Int4Values()> read;
};

// Non-zero values of mean zero, made on the device.
struct RandomSource {
  std::uint64_t seed;
  float deviation;
  int int4_group_size = 0;  // 0 is dense; otherwise a multiple of 32.
};

struct MatrixSource {
  int rows;
  int columns;
  std::variant<DenseSource, Int4Source, RandomSource> values;
};

}  // namespace yoke
