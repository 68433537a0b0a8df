// Each case starts MPI, so a process runs one. tests/end_to_end/test_ranks.py starts them under mpirun.
#include <atomic>
#include <cstdlib>
#include <thread>

#include "runtime/engine/engine.h"
#include "tests/support/catch.h"

namespace yoke {
namespace {

using namespace std::chrono_literals;

void on_every_rank(JobOptions options, const std::function<void(Job&)>& body) {
  options.device = DeviceKind::cpu;
  options.threads = 1;
  const auto run = [&](Job& job) {
    body(job);
    return 0;
  };
  CHECK(run_job([&] { return options; }, run) == 0);
}

EngineOptions tiny_model() {
  const char* folder = std::getenv("TINY_SHAPE");
  REQUIRE(folder != nullptr);
  return {.model = folder, .random_weights = true, .kv_cache_tokens = 256, .run_ahead = true};
}

TEST_CASE("four ranks form two stages of two") {
  on_every_rank({.pipeline_parallel_size = 2}, [](Job& job) {
    job.start_backend();
    const Mesh& mesh = job.mesh();
    CHECK(mesh.pipeline.rank() * 2 + mesh.tensor.rank() == job.rank());
    CHECK(job.gather(std::string(job.rank(), 'x')) == std::vector<std::string>{"", "x", "xx", "xxx"});

    // Long enough to leave MPI's eager protocol.
    std::vector<float> values(100'000, static_cast<float>(job.rank()));
    mesh.tensor.all_reduce_sum(values);
    CHECK(values.back() == (mesh.pipeline.rank() == 0 ? 1 : 5));
    if (mesh.pipeline.rank() == 0) {
      mesh.pipeline.send(std::as_bytes(std::span(values)), 1);
      values.assign(values.size(), 9);
    } else {
      mesh.pipeline.receive(std::as_writable_bytes(std::span(values)), 0);
      CHECK(values.back() == 1);
    }
  });
}

TEST_CASE("slow work and idleness outlast the deadline") {
  on_every_rank({.step_timeout = 1.5s}, [](Job& job) {
    for (int i = 0; job.rank() == 1 && i < 20; ++i) {
      std::this_thread::sleep_for(100ms);
      job.progress().advance();
    }
    Engine engine(job, tiny_model());
    std::this_thread::sleep_for(2s);
    CHECK(job.healthy());
    engine.close();
  });
}

TEST_CASE("a cancelled request ends and frees its pages within two steps") {
  on_every_rank({}, [](Job& job) {
    int tokens = 0;
    std::optional<FinishReason> finish;
    Engine engine(job, tiny_model());
    if (job.rank() != 0) return engine.close();
    const auto listener = [&](Event&& event) {
      if (event.token && ++tokens == 5) engine.cancel(1);
      finish = event.finish;
    };
    CHECK(engine.submit({{{1, 2, 3}}, {.ignore_eos = true}, listener}) == 1);
    engine.drain();
    CHECK(finish == FinishReason::cancelled);
    CHECK(engine.stats().steps <= 5 + 2);
    CHECK(engine.stats().used_pages == 0);
    engine.close();
    CHECK_THROWS_AS(engine.submit({{{1}}}), RunError);
  });
}

TEST_CASE("threads submit and cancel at once and each request ends once") {
  on_every_rank({}, [](Job& job) {
    constexpr int kThreads = 4;
    constexpr int kEach = 25;
    std::vector<std::atomic<int>> endings(std::size_t{kThreads} * kEach);
    Engine engine(job, tiny_model());
    if (job.rank() != 0) return engine.close();
    const auto client = [&](int first) {
      for (int i = first; i < first + kEach; ++i) {
        const auto count = [&endings, i](Event&& event) { endings[i] += event.finish ? 1 : 0; };
        const RequestId id = engine.submit({{std::vector<std::int32_t>(1 + i % 40, i % 3)}, {.max_tokens = 30}, count});
        std::this_thread::sleep_for(1ms);
        if (i % 3 == 0) engine.cancel(id);
      }
    };
    std::vector<std::jthread> clients;
    clients.reserve(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) clients.emplace_back(client, thread * kEach);
    clients.clear();
    engine.drain();
    for (const std::atomic<int>& count : endings) CHECK(count == 1);
    CHECK(engine.stats().used_pages == 0);
    engine.close();
  });
}

}  // namespace
}  // namespace yoke
