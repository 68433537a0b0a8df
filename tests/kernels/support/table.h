#pragma once
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace yoke::testing {

// Float64 values, row by row.
struct Table {
  int rows = 0;
  int columns = 0;
  std::vector<double> values;

  Table() = default;
  Table(int row_count, int column_count)
      : rows(row_count), columns(column_count), values(static_cast<std::size_t>(rows) * columns) {}

  double* operator[](std::ptrdiff_t row) { return values.data() + row * columns; }
  const double* operator[](std::ptrdiff_t row) const { return values.data() + row * columns; }
  void append(const Table& other, int first, int count);
};

// A result may differ from `value` by `slack` times the unit roundoff of the type that it was computed in.
struct Expected {
  Table value;
  Table slack;

  Expected() = default;
  Expected(int rows, int columns) : value(rows, columns), slack(rows, columns) {}
};

// The same numbers with every compiler. Real values are exact in bfloat16 and in float16, so that one reference serves
// every type.
class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t bits();
  int below(int bound) { return static_cast<int>(bits() % bound); }
  // Bell-shaped.
  float value(double deviation, double mean = 0);
  std::vector<float> vector(int count, double deviation, double mean = 0);
  Table table(int rows, int columns, double deviation);
  std::vector<std::int32_t> permutation(int count);

 private:
  std::uint64_t seed_;
  std::uint64_t index_ = 0;
};

}  // namespace yoke::testing
