#include "runtime/backend/cpu/memory.h"

#include <cstdint>
#include <string>
#include <string_view>

#include "tests/support/catch.h"
#include "tests/support/scratch_folder.h"

namespace yoke::cpu {

TEST_CASE("host buffers are aligned zeros", "[cpu]") {
  const std::size_t bytes = GENERATE(0, 100, 5 << 20);
  const Buffer buffer = allocate(bytes);
  const auto* data = static_cast<const char*>(buffer.get());
  CHECK(reinterpret_cast<std::uintptr_t>(data) % 64 == 0);
  CHECK(std::string_view(data, bytes).find_first_not_of('\0') == std::string_view::npos);
  CHECK(available_memory() > bytes);
}

TEST_CASE("available memory is the least that the host and every cgroup above a rank leave", "[cpu]") {
  const testing::ScratchFolder root;
  root.write("proc/meminfo", "MemTotal: 4000 kB\nMemAvailable: 1000 kB\n");
  const auto version_2 = [&](const std::string& group, std::string_view limit, const std::string& used) {
    root.write("sys/fs/cgroup/" + group + "/memory.max", limit);
    root.write("sys/fs/cgroup/" + group + "/memory.stat", "anon " + used + "\nfile 77777\n");
  };
  const auto version_1 = [&](const std::string& group, std::string_view limit, const std::string& used) {
    root.write("sys/fs/cgroup/memory/" + group + "/memory.limit_in_bytes", limit);
    root.write("sys/fs/cgroup/memory/" + group + "/memory.stat", "cache 77777\nrss 0\ntotal_rss " + used + "\n");
  };

  SECTION("no cgroups") { CHECK(available_memory(root.path()) == 1024000); }
  SECTION("a container") {
    root.write("proc/self/cgroup", "0::/\n");
    version_2(".", "9000000\n", "100");
    CHECK(available_memory(root.path()) == 1024000);
    version_2(".", "9000\n", "100");
    CHECK(available_memory(root.path()) == 8900);
    version_2(".", "9000\n", "9001");
    CHECK(available_memory(root.path()) == 0);
  }
  SECTION("a job whose other steps use memory") {
    root.write("proc/self/cgroup", "0::/job_7/step_0/task_0\n");
    version_2("job_7", "9000\n", "3000");
    version_2("job_7/step_0", "8000\n", "100");
    version_2("job_7/step_0/task_0", "max\n", "100");
    version_2("job_8", "10\n", "0");
    CHECK(available_memory(root.path()) == 6000);
  }
  SECTION("a job under version 1") {
    root.write("proc/self/cgroup", "5:cpuset:/job_8\n4:memory:/job_7/task_0\n0::/\n");
    version_1("job_7", "9000\n", "3000");
    version_1("job_7/task_0", "9223372036854771712\n", "100");
    version_1("job_8", "10\n", "0");
    CHECK(available_memory(root.path()) == 6000);
  }
  SECTION("a sandbox that gives a limit but no statistics") {
    root.write("proc/self/cgroup", "4:memory:/\n");
    root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
    CHECK(available_memory(root.path()) == 9000);
  }
  SECTION("a container under version 1, which has its own group mounted as the root") {
    root.write("proc/self/cgroup", "4:memory:/docker/0a1b\n");
    version_1(".", "9000\n", "100");
    CHECK(available_memory(root.path()) == 8900);
  }
}

}  // namespace yoke::cpu
