#include <algorithm>
#include <chrono>
#include <ctime>
#include <limits>
#include <span>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/quantize.h"
#include "runtime/backend/cpu/thread_pool.h"
#include "runtime/base/error.h"
#include "tests/support/catch.h"

namespace yoke::cpu {
namespace {

struct Format {
  int fraction_bits;
  int exponent_bias;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);

  [[nodiscard]] int infinity() const { return (2 * exponent_bias + 1) << fraction_bits; }
  // By IEEE 754's definition. For infinity's bits it gives the power of two that would come next.
  [[nodiscard]] double value(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int significand = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(significand, std::max(exponent, 1) - exponent_bias - fraction_bits);
  }
};

class CountingProgress final : public Progress {
 public:
  void advance() override { ++advances; }
  void throw_if_failed() override {
    if (failed) throw RunError("a peer died");
  }

  std::atomic<int> advances = 0;
  std::atomic<bool> failed = false;
};

}  // namespace

TEST_CASE("every 16-bit value converts exactly, and every midpoint rounds to even", "[cpu]") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Format format = GENERATE(Format{7, 127, from_bfloat16, to_bfloat16}, Format{10, 15, from_float16, to_float16});
  int wrong = 0;
  for (int bits = 0; bits < format.infinity(); ++bits) {
    const auto value = static_cast<float>(format.value(bits));
    const auto middle = static_cast<float>((format.value(bits) + format.value(bits + 1)) / 2);
    wrong += format.widen(bits) != value || format.widen(bits | 0x8000) != -value;
    wrong += format.narrow(value) != bits || format.narrow(-value) != (bits | 0x8000);
    wrong += format.narrow(middle) != bits + bits % 2;
    wrong += format.narrow(std::nextafter(middle, 0.0F)) != bits;
    wrong += format.narrow(std::nextafter(middle, kInfinity)) != bits + 1;
  }
  CHECK(wrong == 0);
  CHECK(format.widen(format.narrow(-kInfinity)) == -kInfinity);
  CHECK(std::isnan(format.widen(format.narrow(std::bit_cast<float>(0x7f800001)))));
}

TEST_CASE("every E4M3 value converts exactly, and every midpoint rounds to even", "[cpu]") {
  const Format e4m3{3, 7};
  std::vector<float> row{448};  // So that the scale is 1. It gets no code.
  std::vector<std::uint8_t> expected;
  for (int bits = 0; bits < 126; ++bits) {
    REQUIRE(from_e4m3(bits | 0x80) == -e4m3.value(bits));
    const auto middle = static_cast<float>((e4m3.value(bits) + e4m3.value(bits + 1)) / 2);
    row.insert(row.end(), {-from_e4m3(bits), middle, std::nextafter(middle, 0.0F), std::nextafter(middle, 448.0F)});
    for (const int code : {bits | 0x80, bits + bits % 2, bits, bits + 1}) expected.push_back(code);
  }
  CHECK(std::ranges::equal(std::span(row).subspan(1), expected, {}, to_e4m3));
  CHECK(from_e4m3(to_e4m3(-1e9F)) == -448);
  CHECK(std::isnan(from_e4m3(to_e4m3(INFINITY))));
  std::vector<std::uint8_t> codes(expected.size());
  const auto width = static_cast<int>(row.size());
  const RowToQuantize task{row.data(), DType::float32, width, 1, width - 1, codes.data()};
  CHECK(quantize_row(task) == 1);
  CHECK(codes == expected);
  row[9] = NAN;
  CHECK(std::isnan(quantize_row(task)));
}

TEST_CASE("the thread pool runs each task once, with more threads than cores too", "[cpu][threads]") {
  CountingProgress progress;
  ThreadPool pool(GENERATE(1, 2, 13), progress);
  int wrong = 0;
  int tasks = 0;
  for (int loop = 0; loop < 2000; ++loop) {
    std::vector<int> runs(loop % 23);
    std::vector<int> runs_on_thread(pool.size());
    pool.for_each(loop % 23, [&](int index, int thread) {
      ++runs.at(index);
      ++runs_on_thread.at(thread);
    });
    wrong += std::ranges::count(runs, 1) != loop % 23;
    tasks += loop % 23;
    if (loop % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  CHECK(wrong == 0);
  CHECK(progress.advances == tasks);
}

TEST_CASE("an idle thread pool sleeps, and wakes for work", "[cpu][threads]") {
  Unwatched progress;
  ThreadPool pool(4, progress);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  CHECK(std::clock() - before < CLOCKS_PER_SEC / 200);

  // No task can end until all four threads hold one.
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  pool.for_each(4, [&](int /*index*/, int /*thread*/) {
    ++arrived;
    while (arrived < 4 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    met += arrived == 4;
  });
  CHECK(met == 4);
}

TEST_CASE("a failure ends the pool's loop and reaches the caller", "[cpu][threads]") {
  CountingProgress progress;
  ThreadPool pool(3, progress);
  const auto damaged = [](int index, int /*thread*/) {
    if (index >= 5) throw InputError("damaged");
  };
  CHECK_THROWS_AS(pool.for_each(1000, damaged), InputError);

  std::atomic<int> runs = 0;
  const auto count = [&](int /*index*/, int /*thread*/) { ++runs; };
  pool.for_each(10, count);
  progress.failed = true;
  CHECK_THROWS_WITH(pool.for_each(10, count), "a peer died");
  CHECK(runs == 10);
}

}  // namespace yoke::cpu
