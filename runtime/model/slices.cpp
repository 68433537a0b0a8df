#include "runtime/model/slices.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/quantize.h"
#include "runtime/model/int4.h"

namespace yoke {
namespace {

using ReadRows = std::function<void(int, int, std::byte*)>;

Range part_of(Range rows, int first, int count) { return {rows.begin + first, rows.begin + first + count}; }

// For rows that are cheap to make only all together. They are kept until as many have been read as there are.
ReadRows rows_made_at_once(int rows, std::size_t row_bytes, std::function<void(std::byte*)> make) {
  struct State {
    std::mutex mutex;
    std::vector<std::byte> values;
    int unread = 0;
  };
  return [=, state = std::make_shared<State>()](int first, int count, std::byte* out) {
    const std::scoped_lock lock(state->mutex);
    if (state->unread <= 0) {
      state->values.resize(rows * row_bytes);
      make(state->values.data());
      state->unread = rows;
    }
    std::copy_n(state->values.data() + first * row_bytes, count * row_bytes, out);
    if ((state->unread -= count) <= 0) state->values = std::vector<std::byte>();
  };
}

template <class T>
void read_transposed(const StoredMatrix& matrix, Range rows, Range columns, T* out) {
  constexpr int kBand = 64;  // Columns at a time: what they write of a row fills cache lines.
  const std::size_t width = (rows.size() - 1) * matrix.row_step + 1;
  std::vector<T> band(kBand * width);
  for (int first = 0; first < columns.size(); first += kBand) {
    const int count = std::min(kBand, columns.size() - first);
    matrix.values->read_block(
        matrix.slab_rows * sizeof(T), static_cast<std::size_t>(matrix.slab) * matrix.columns + columns.begin + first,
        count, matrix.slab_row(rows.begin) * sizeof(T), width * sizeof(T), reinterpret_cast<std::byte*>(band.data()));
    for (std::ptrdiff_t row = 0; row < rows.size(); ++row) {
      for (int i = 0; i < count; ++i) out[row * columns.size() + first + i] = band[i * width + row * matrix.row_step];
    }
  }
}

DenseSource dense_source(const StoredMatrix& matrix, Range rows, Range columns) {
  const DType dtype = matrix.values->float_type();
  const std::size_t size = size_of(dtype);
  if (matrix.transposed) {
    return {dtype, rows_made_at_once(rows.size(), columns.size() * size, [=](std::byte* out) {
              if (size == 2) return read_transposed(matrix, rows, columns, reinterpret_cast<std::uint16_t*>(out));
              read_transposed(matrix, rows, columns, reinterpret_cast<std::uint32_t*>(out));
            })};
  }
  const Range bytes = columns.elements(static_cast<int>(size));
  return {dtype, [=](int first, int count, std::byte* out) {
            matrix.read(*matrix.values, matrix.columns * size, part_of(rows, first, count), bytes, out);
          }};
}

// Gives each `group_size` columns of the slice the scale of the block in which they start.
Fp8Source fp8_source(const StoredMatrix& matrix, Range rows, Range columns, int group_size) {
  return {[=](int first, int count, std::uint8_t* codes, float* scales) {
    if (count == 0) return;
    const Range wanted = part_of(rows, first, count);
    matrix.read(*matrix.values, matrix.columns, wanted, columns, codes);

    const auto block_of = [&](int row) { return matrix.slab_row(row) / matrix.block_rows; };
    const StoredMatrix blocks{.slab = matrix.slab, .slab_rows = ceil_div(matrix.slab_rows, matrix.block_rows)};
    const int width = matrix.group_count();
    const std::vector<float> stored =
        blocks.read_floats(*matrix.scales, width, {block_of(wanted.begin), block_of(wanted.end - 1) + 1});
    const int step = group_size > 0 ? group_size : columns.size();
    for (int row = wanted.begin; row < wanted.end; ++row) {
      const float* row_scales = &stored[static_cast<std::size_t>(block_of(row) - block_of(wanted.begin)) * width];
      for (int column = columns.begin; column < columns.end; column += step) {
        *scales++ = row_scales[matrix.group_size > 0 ? column / matrix.group_size : 0];
      }
    }
  }};
}

Mxfp4Source mxfp4_source(const StoredMatrix& matrix, Range rows, Range columns) {
  return {[=](int first, int count, std::uint8_t* codes, std::uint8_t* exponents) {
    const Range wanted = part_of(rows, first, count);
    matrix.read(*matrix.values, matrix.columns / 2, wanted, {columns.begin / 2, columns.end / 2}, codes);
    matrix.read(*matrix.scales, matrix.columns / 32, wanted, {columns.begin / 32, columns.end / 32}, exponents);
  }};
}

// The exact weights of one row of a quantized matrix.
std::vector<float> widen_row(const StoredMatrix& matrix, int row) {
  const Range all{0, matrix.columns};
  std::vector<float> weights(matrix.columns);
  std::vector<std::uint8_t> codes(matrix.columns);
  if (matrix.is_int4()) {
    const MatrixSource slice = int4_source(matrix, {{row, row + 1}}, {all});
    const auto& source = std::get<Int4Source>(slice.values);
    const Int4Values values = source.read();
    for (int c = 0; c < source.stored_columns; ++c) {
      const int input = source.input_of_column.empty() ? c : source.input_of_column[c];
      const int group = c / slice.shape.group_size;
      const int code = static_cast<int>(values.codes[c / kCodesPerWord] >> 4 * (c % kCodesPerWord) & 15);
      if (input >= 0 && input < matrix.columns)
        weights[input] = static_cast<float>(code - values.zeros[group]) * values.scales[group];
    }
  } else if (matrix.format == Quantization::Format::fp8) {
    fp8_source(matrix, {row, row + 1}, all, 1).read_rows(0, 1, codes.data(), weights.data());
    for (int c = 0; c < matrix.columns; ++c) weights[c] *= cpu::from_e4m3(codes[c]);
  } else {
    std::vector<std::uint8_t> exponents(matrix.columns / 32);
    mxfp4_source(matrix, {row, row + 1}, all).read_rows(0, 1, codes.data(), exponents.data());
    for (int c = 0; c < matrix.columns; ++c) {
      weights[c] = cpu::from_e2m1(codes[c / 2] >> 4 * (c % 2) & 15) * cpu::from_e8m0(exponents[c / 32]);
    }
  }
  return weights;
}

MatrixSource widened_slice(const StoredMatrix& matrix, Range rows, Range columns) {
  const auto read_rows = [=](int first, int count, std::byte* out) {
    const std::size_t bytes = columns.size() * sizeof(float);
    for (int i = 0; i < count; ++i)
      std::memcpy(out + i * bytes, &widen_row(matrix, rows.begin + first + i)[columns.begin], bytes);
  };
  return {{rows.size(), columns.size()}, DenseSource{DType::float32, read_rows}};
}

}  // namespace

int aligned_group_size(int group_size, int first_column) {
  return std::gcd(std::gcd(group_size, first_column), kRowAlignment);
}

MatrixSource slice_matrix(const StoredMatrix& matrix, Range rows, Range columns) {
  if (!matrix.format) return {{rows.size(), columns.size()}, dense_source(matrix, rows, columns)};
  if (matrix.is_int4()) return int4_source(matrix, {rows}, {columns});
  const int group_size = matrix.group_size > 0 ? aligned_group_size(matrix.group_size, columns.begin) : 0;
  const bool fp8 = matrix.format == Quantization::Format::fp8;
  if (group_size % 32 != 0 || (!fp8 && columns.size() % 32 != 0)) return widened_slice(matrix, rows, columns);
  if (fp8)
    return {{rows.size(), columns.size(), WeightFormat::fp8, group_size},
            fp8_source(matrix, rows, columns, group_size)};
  return {{rows.size(), columns.size(), WeightFormat::mxfp4, 32}, mxfp4_source(matrix, rows, columns)};
}

MatrixSource dense_matrix(const StoredMatrix& matrix) {
  const Range rows{0, matrix.rows};
  const Range columns{0, matrix.columns};
  return matrix.format ? widened_slice(matrix, rows, columns) : slice_matrix(matrix, rows, columns);
}

MatrixSource quantize_slice(const StoredMatrix& matrix, Range rows, Range columns) {
  const DenseSource dense = dense_source(matrix, rows, {0, matrix.columns});
  const auto read_rows = [=, width = matrix.columns](int first, int count, std::uint8_t* codes, float* scales) {
    constexpr std::size_t kBatchBytes = std::size_t{256} << 10;  // Stays in a core's own cache.
    const std::size_t row_bytes = width * size_of(dense.dtype);
    const int batch = std::min(count, static_cast<int>(ceil_div(kBatchBytes, row_bytes)));
    std::vector<std::byte> values(batch * row_bytes);
    for (std::ptrdiff_t row = 0; row < count; ++row) {
      if (row % batch == 0) dense.read_rows(first + row, std::min<int>(batch, count - row), values.data());
      scales[row] = cpu::quantize_row({.values = &values[row % batch * row_bytes],
                                       .dtype = dense.dtype,
                                       .width = width,
                                       .first = columns.begin,
                                       .count = columns.size(),
                                       .codes = codes + row * columns.size()});
    }
  };
  return {{rows.size(), columns.size(), WeightFormat::fp8}, Fp8Source{read_rows}};
}

}  // namespace yoke
