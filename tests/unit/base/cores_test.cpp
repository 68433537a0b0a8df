#include "runtime/base/cores.h"

#include <sched.h>

#include <future>

#include "tests/support/catch.h"

TEST_CASE("the allowed cores are those of the affinity mask") {
  const std::vector<int> all = yoke::allowed_cores();
  cpu_set_t mask{};
  REQUIRE(sched_getaffinity(0, sizeof(mask), &mask) == 0);
  REQUIRE(std::ssize(all) == CPU_COUNT(&mask));

  auto after_binding = std::async(std::launch::async, [&] {
    CPU_ZERO(&mask);
    CPU_SET(all.back(), &mask);
    sched_setaffinity(0, sizeof(mask), &mask);
    return yoke::allowed_cores();
  });
  CHECK(after_binding.get() == std::vector{all.back()});
}
