#include "runtime/backend/cpu/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/cpu/convert.h"
#include "kernels/noise.h"
#include "runtime/backend/cpu/memory.h"

namespace yoke::cpu {
namespace {

// Uniform values that never hit zero.
DenseSource random_dense(const RandomSource& random, std::size_t columns, DType dtype) {
  return {dtype, [=](int first_row, int count, std::byte* out) {
            const std::uint64_t key = mix_bits(random.seed);
            const float step = random.deviation * std::sqrt(12.0F) / 256;
            for (std::size_t i = 0; i < count * columns; ++i) {
              const auto level = static_cast<float>(random_bits(key, first_row * columns + i) & 255);
              store_element(out, dtype, i, (level - 127.5F) * step);
            }
          }};
}

int rows_in_panel(int rows, int panel) { return std::min(kPanelWidth, rows - panel * kPanelWidth); }

// The sizes of one row of a QuantizedPanel.
struct QuantizedRow {
  QuantizedRow(const MatrixShape& shape, int stored_columns)
      : columns(round_up(stored_columns, 32)),
        group_size(shape.group_size > 0 ? shape.group_size : columns),
        words(columns * bits_of(shape.format) / 32),
        scales(shape.format == WeightFormat::mxfp4 ? 0 : ceil_div(columns, group_size)),
        bytes(shape.format == WeightFormat::fp8 ? 0 : ceil_div(columns, group_size)) {}

  int columns;
  int group_size;
  std::size_t words;
  std::size_t scales;
  std::size_t bytes;
};

// Some rows of any quantized format, each of a QuantizedRow's sizes. `zeros` holds the bytes.
using QuantizedRows = Int4Values;

void fill_random(const MatrixShape& shape, const RandomSource& random, std::size_t first_row, QuantizedRows& rows) {
  const std::uint64_t key = random_bits(mix_bits(random.seed), first_row);
  // Without the exponent's third bit, E4M3 has no NaN.
  const std::uint32_t mask = shape.format == WeightFormat::fp8 ? 0xdfdfdfdf : 0xffffffff;
  const float code_deviation = shape.format == WeightFormat::fp8     ? 9.56F
                               : shape.format == WeightFormat::mxfp4 ? 2.93F
                                                                     : 4.64F;
  const float scale = random.deviation / code_deviation;
  for (std::size_t i = 0; i < rows.codes.size(); ++i) rows.codes[i] = random_bits(key, i) >> 32 & mask;
  std::ranges::fill(rows.scales, scale);
  // Two neighbouring zero points or exponents, mixed so that the mean or the deviation comes out right.
  const bool int4 = shape.format == WeightFormat::int4;
  const int exponent = std::ilogb(scale);
  const double share_of_higher = int4 ? 0.5 : (std::pow(std::ldexp(scale, -exponent), 2) - 1) / 3;
  for (std::size_t i = 0; i < rows.zeros.size(); ++i) {
    rows.zeros[i] = (int4 ? 7 : 127 + exponent) + ((random_bits(key, i) & 0xffff) < share_of_higher * 0x10000);
  }
}

QuantizedRows read_quantized(const MatrixSource& source, const QuantizedRow& row, int first, int count) {
  QuantizedRows rows{std::vector<std::uint32_t>(count * row.words), std::vector<float>(count * row.scales),
                     std::vector<std::uint8_t>(count * row.bytes)};
  auto* codes = reinterpret_cast<std::uint8_t*>(rows.codes.data());
  if (const auto* mxfp4 = std::get_if<Mxfp4Source>(&source.values)) {
    mxfp4->read_rows(first, count, codes, rows.zeros.data());
  } else if (const auto* fp8 = std::get_if<Fp8Source>(&source.values)) {
    fp8->read_rows(first, count, codes, rows.scales.data());
    const std::size_t columns = source.shape.columns;
    for (std::ptrdiff_t i = count - 1; i > 0; --i) std::memmove(codes + i * row.columns, codes + i * columns, columns);
  } else {
    fill_random(source.shape, std::get<RandomSource>(source.values), first, rows);
  }
  return rows;
}

// Moves rows [first, first + count) of from[:, width] to to[width, kPanelWidth].
template <class T>
void interleave(const std::vector<T>& from, int first, int count, std::size_t width, T* to) {
  for (std::size_t i = 0; i < width; ++i) {
    for (int row = 0; row < count; ++row) to[i * kPanelWidth + row] = from[(first + row) * width + i];
  }
}

}  // namespace

PanelMatrix::PanelMatrix(const std::vector<MatrixSource>& parts, DType dtype, ThreadPool& pool) {
  for (const MatrixSource& part : parts) {
    const auto& [shape, values, bias, edges] = part;
    if (shape.format != WeightFormat::dense) {
      add_quantized(part, pool);
    } else if (const auto* dense = std::get_if<DenseSource>(&values)) {
      add_dense(shape, *dense, dtype == DType::float32 ? dense->dtype : dtype, pool);
    } else {
      add_dense(shape, random_dense(std::get<RandomSource>(values), shape.columns, dtype), dtype, pool);
    }
    outputs_ += shape.rows;
    bias_.insert(bias_.end(), bias.begin(), bias.end());
    bias_.resize(outputs_);
  }
  bias_.resize(outputs_ + kPanelWidth);
  input_edges = parts.at(0).input_edges;
}

std::size_t PanelMatrix::bytes(const MatrixShape& shape, DType dtype) {
  const std::size_t rows = round_up(shape.rows, kPanelWidth);
  if (shape.format == WeightFormat::dense) return rows * shape.columns * size_of(dtype);
  const QuantizedRow row(shape, shape.columns);
  return rows * (4 * row.words + 4 * row.scales + row.bytes) + 4 * row.columns;
}

template <class T>
T* PanelMatrix::reserve(std::size_t count) {
  return static_cast<T*>(storage_.emplace_back(allocate(count * sizeof(T))).get());
}

void PanelMatrix::add_dense(const MatrixShape& shape, const DenseSource& source, DType dtype, ThreadPool& pool) {
  const int rows = shape.rows;
  const int columns = shape.columns;
  const int panels = ceil_div(rows, kPanelWidth);
  const std::size_t panel_size = std::size_t{kPanelWidth} * columns;
  auto* data = reserve<std::byte>(panels * panel_size * size_of(dtype));
  const auto weights = [&](int panel) { return data + panel * panel_size * size_of(dtype); };
  std::vector<std::vector<std::byte>> staging(pool.size());
  pool.for_each(panels, [&](int panel, int thread) {
    staging[thread].resize(panel_size * size_of(source.dtype));
    source.read_rows(panel * kPanelWidth, rows_in_panel(rows, panel), staging[thread].data());
    pack_dense_panel(staging[thread].data(), source.dtype, rows_in_panel(rows, panel), columns, weights(panel), dtype);
  });
  for (int panel = 0; panel < panels; ++panel) {
    panels_.push_back(
        {outputs_ + panel * kPanelWidth, rows_in_panel(rows, panel), DensePanel{weights(panel), dtype, columns}});
  }
}

void PanelMatrix::add_quantized(const MatrixSource& source, ThreadPool& pool) {
  const MatrixShape& shape = source.shape;
  const auto* int4 = std::get_if<Int4Source>(&source.values);
  const QuantizedRow row(shape, int4 != nullptr ? int4->stored_columns : shape.columns);
  const int panels = ceil_div(shape.rows, kPanelWidth);
  auto* codes = reserve<std::uint32_t>(panels * row.words * kPanelWidth);
  auto* scales = reserve<float>(panels * row.scales * kPanelWidth);
  auto* bytes = reserve<std::uint8_t>(panels * row.bytes * kPanelWidth);
  auto* inputs = reserve<std::int32_t>(row.columns);
  for (int c = 0; c < row.columns; ++c) inputs[c] = c < shape.columns ? c : -1;
  if (int4 != nullptr) std::ranges::copy(int4->input_of_column, inputs);

  const QuantizedRows all = int4 != nullptr ? int4->read() : QuantizedRows{};
  pool.for_each(panels, [&](int panel, int /*thread*/) {
    const int first = panel * kPanelWidth;
    const int count = rows_in_panel(shape.rows, panel);
    const auto place = [&](const QuantizedRows& rows, int from) {
      interleave(rows.codes, from, count, row.words, codes + first * row.words);
      interleave(rows.scales, from, count, row.scales, scales + first * row.scales);
      interleave(rows.zeros, from, count, row.bytes, bytes + first * row.bytes);
    };
    int4 != nullptr ? place(all, first) : place(read_quantized(source, row, first, count), 0);
  });
  for (int first = 0; first < shape.rows; first += kPanelWidth) {
    panels_.push_back({outputs_ + first, std::min(kPanelWidth, shape.rows - first),
                       QuantizedPanel{shape.format, codes + first * row.words, scales + first * row.scales,
                                      bytes + first * row.bytes, inputs, row.columns, row.group_size}});
  }
}

void PanelMatrix::multiply_panel(const Panel& panel, Rows input, int rows, Rows output) const {
  for (int first = 0; first < rows; first += kTileRows) {
    float sums[kTileRows][kPanelWidth];
    const PanelProduct product{input[first], input.stride, std::min(kTileRows, rows - first), sums[0]};
    for (int row = 0; row < product.rows; ++row) std::copy_n(&bias_[panel.first_output], kPanelWidth, sums[row]);
    if (const auto* dense = std::get_if<DensePanel>(&panel.weights)) {
      multiply_dense_panel(*dense, product);
    } else {
      multiply_quantized_panel(std::get<QuantizedPanel>(panel.weights), product);
    }
    for (int row = 0; row < product.rows; ++row) {
      std::copy_n(sums[row], panel.outputs, output[first + row] + panel.first_output);
    }
  }
}

void PanelMatrix::multiply(Rows input, int rows, Rows output, ThreadPool& pool) const {
  // A block of rows stays in cache while a run of panels streams past it. Several runs a thread even out the load.
  constexpr int kBlockRows = 8 * kTileRows;
  constexpr int kRunsPerThread = 8;
  const auto panels = std::ssize(panels_);
  const int runs = std::min(static_cast<int>(panels), kRunsPerThread * pool.size());
  pool.for_each(ceil_div(rows, kBlockRows) * runs, [&](int task, int /*thread*/) {
    const int first = task / runs * kBlockRows;
    const int run = task % runs;
    const int count = std::min(kBlockRows, rows - first);
    for (auto panel = panels * run / runs; panel < panels * (run + 1) / runs; ++panel) {
      multiply_panel(panels_[panel], input.from(first), count, output.from(first));
    }
  });
}

void PanelMatrix::copy_row(int row, float* output) const {
  const Panel& panel = *std::prev(std::ranges::upper_bound(panels_, row, {}, &Panel::first_output));
  const auto& dense = std::get<DensePanel>(panel.weights);
  for (std::ptrdiff_t column = 0; column < dense.columns; ++column) {
    output[column] = load_element(dense.weights, dense.dtype, column * kPanelWidth + row - panel.first_output);
  }
}

}  // namespace yoke::cpu
