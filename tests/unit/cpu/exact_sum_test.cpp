#include "kernels/cpu/exact_sum.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/noise.h"
#include "tests/support/catch.h"

namespace yoke::cpu {
namespace {

double sum_of(const std::vector<float>& terms) {
  double sum = 0;
  for (const float term : terms) sum += exact_term(term);
  return sum;
}

}  // namespace

TEST_CASE("an exact sum depends on neither order nor grouping") {
  std::vector<float> terms;
  long double expected = 0;
  for (int i = 0; i < 400; ++i) {
    const auto fraction = static_cast<float>(random_bits(1, i) % 0xffffff) * 0x1p-24F - 0.5F;
    expected += terms.emplace_back(std::ldexp(fraction, i % 60 - 40));
  }
  const double sum = sum_of(terms);
  CHECK(std::abs(sum - expected) <= 400 * 0x1p-31);
  std::ranges::sort(terms);
  CHECK(sum_of(terms) == sum);
  CHECK(sum_of({terms.begin(), terms.begin() + 77}) + sum_of({terms.begin() + 77, terms.end()}) == sum);
}

TEST_CASE("an exact sum keeps NaN, infinity and huge terms") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  CHECK(std::isnan(sum_of({1, std::nanf(""), 2})));
  CHECK(std::isnan(sum_of({kInfinity, -kInfinity})));
  CHECK(sum_of({1, -kInfinity}) == -kInfinity);
  CHECK(sum_of({0x1p127F, 0x1p127F, -0x1p100F}) == 0x1p128 - 0x1p100);
}

}  // namespace yoke::cpu
