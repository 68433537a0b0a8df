#include "tests/kernels/support/table.h"

#include <numeric>

#include "kernels/cpu/convert.h"
#include "kernels/noise.h"

namespace yoke::testing {

void Table::append(const Table& other, int first, int count) {
  values.insert(values.end(), other[first], other[first + count]);
  rows += count;
  columns = other.columns;
}

std::uint64_t Random::bits() { return random_bits(seed_, index_++); }

float Random::value(double deviation, double mean) {
  const std::uint64_t word = bits();
  const auto sum = (word & 0xffff) + (word >> 16 & 0xffff) + (word >> 32 & 0xffff) + (word >> 48);
  const auto exact = static_cast<float>((static_cast<double>(sum) / 0xffff - 2) * std::sqrt(3.0) * deviation + mean);
  return cpu::from_float16(cpu::to_float16(cpu::from_bfloat16(cpu::to_bfloat16(exact))));
}

std::vector<float> Random::vector(int count, double deviation, double mean) {
  std::vector<float> values(count);
  for (float& element : values) element = value(deviation, mean);
  return values;
}

Table Random::table(int rows, int columns, double deviation) {
  Table table(rows, columns);
  for (double& element : table.values) element = value(deviation);
  return table;
}

std::vector<std::int32_t> Random::permutation(int count) {
  std::vector<std::int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = count; i > 1; --i) std::swap(order[i - 1], order[below(i)]);
  return order;
}

}  // namespace yoke::testing
