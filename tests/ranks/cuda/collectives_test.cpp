// The collectives by value, and the choice between their paths.
#include "runtime/backend/cuda/collectives.h"

#include <deque>
#include <set>
#include <thread>

#include "kernels/cpu/convert.h"
#include "kernels/noise.h"
#include "runtime/backend/cuda/peer_links.h"
#include "tests/ranks/cuda/rank_rig.h"
#include "tests/support/catch.h"

namespace yoke::testing {
namespace {

using namespace std::chrono_literals;
using cuda::Link;

TEST_CASE("topology decides on peer memory") {
  const auto is_used = [](std::vector<Link> links, int ranks, bool asked = false) {
    return cuda::why_not_peer_memory(links, ranks, asked).empty();
  };
  CHECK(is_used({Link::nvlink}, 8));
  CHECK(is_used({Link::pcie}, 2));
  CHECK(is_used({Link::same_gpu_under_mps, Link::nvlink}, 4));
  for (const Link link : {Link::pcie, Link::same_gpu_in_turns, Link::no_peer_access}) {
    CHECK_FALSE(is_used({Link::nvlink, link}, 4));
    CHECK(is_used({Link::nvlink, link}, 4, true));
  }
  CHECK_FALSE(is_used({Link::no_peer_access}, 2));
  CHECK_FALSE(is_used({Link::nvlink}, 9, true));
  CHECK_FALSE(is_used({Link::hidden}, 2, true));
  CHECK_FALSE(is_used({Link::nvlink, Link::remote}, 4, true));
}

// One all-reduce, its memory and what it must give. Rows of different sizes begin with the same terms.
class Sum {
 public:
  Sum(RankRig& rig, int rows, int width)
      : rig_(rig),
        count_(static_cast<std::size_t>(rows) * width),
        update_(cuda::allocate_device(2 * count_)),
        normed_(cuda::allocate_device(2 * count_)),
        residual_(cuda::allocate_device(4 * count_)),
        weight_(rig.stream.allocate_zeroed(sizeof(float) * width)),
        args{.update = update_.get(),
             .accumulate = false,
             .residual = static_cast<float*>(residual_.get()),
             .weight = static_cast<float*>(weight_.get()),
             .hidden = width,
             .epsilon = 1,
             .normed = {normed_.get(), rows, width}} {}

  // `exact` terms are small integers, whose sum is the same in any order and precision.
  void write(std::uint64_t seed, bool exact) {
    seed_ = seed;
    exact_ = exact;
    std::vector<std::uint16_t> terms(count_);
    for (std::size_t i = 0; i < count_; ++i) terms[i] = term(rig_.tensor.rank(), i % kPeriod);
    rig_.stream.copy(update_.get(), terms.data(), 2 * count_);
  }

  // Against the float32 sum in rank order, rounded once.
  [[nodiscard]] std::size_t wrong_values() const {
    const DType dtype = rig_.stream.dtype();
    std::vector<float> expected(kPeriod);
    for (std::size_t i = 0; i < kPeriod; ++i) {
      std::uint16_t half = 0;
      for (int rank = 0; rank < rig_.tensor.size(); ++rank) {
        half = term(rank, i);
        expected[i] += cpu::load_element(&half, dtype, 0);
      }
      cpu::store_element(&half, dtype, 0, expected[i]);
      expected[i] = cpu::load_element(&half, dtype, 0);
    }
    std::vector<float> sums(count_);
    rig_.stream.copy(sums.data(), residual_.get(), 4 * count_);
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count_; ++i) {
      const float wanted = expected[i % kPeriod];
      wrong += sums[i] == wanted || (std::isnan(sums[i]) && std::isnan(wanted)) ? 0 : 1;
    }
    return wrong;
  }

 private:
  static constexpr std::size_t kPeriod = 10007;

  [[nodiscard]] std::uint16_t term(int rank, std::size_t index) const {
    if (index / 2 == 3 && rank == 1) return 0xffff;  // A word of all ones, which is what an empty inbox holds.
    const std::uint64_t bits = random_bits(mix_bits(seed_ * 64 + rank), index);
    const float value = exact_ ? static_cast<float>(bits % 8)
                               : std::ldexp(static_cast<float>(bits % 2001) - 1000, -static_cast<int>(bits >> 60));
    std::uint16_t half = 0;
    cpu::store_element(&half, rig_.stream.dtype(), 0, value);
    return half;
  }

  RankRig& rig_;
  std::size_t count_;
  std::uint64_t seed_ = 0;
  bool exact_ = false;
  cuda::DeviceMemory update_, normed_, residual_, weight_;

 public:
  const cuda::NormArgs args;
};

// Queues the sums end to end: twice eagerly, and then twice as one graph.
void check_sums(RankRig& rig, const std::vector<std::pair<int, int>>& shapes, bool exact,
                const std::function<void(const cuda::NormArgs&)>& reduce) {
  std::deque<Sum> sums;
  for (const auto& [rows, width] : shapes) sums.emplace_back(rig, rows, width);
  const auto queue = [&] {
    for (const Sum& sum : sums) reduce(sum.args);
  };
  for (int round = 0; round < 4; ++round) {
    for (Sum& sum : sums) sum.write(round, exact);
    if (round == 2) rig.graph = rig.stream.capture(queue);
    round < 2 ? queue() : cuda::check(cudaGraphLaunch(rig.graph.get(), rig.stream.handle()), "launching");
    for (const Sum& sum : sums) {
      CAPTURE(round, sum.args.normed.count, sum.args.hidden);
      CHECK(sum.wrong_values() == 0);
    }
  }
}

TEST_CASE("all-reduces of every size give the sum, and peer memory that of rank order", "[gpu]") {
  if (!runs_on_gpu()) return;
  const AllReduce path = GENERATE(AllReduce::nccl, AllReduce::peer);
  if (path == AllReduce::peer && (!gpus_are_peers() || world_size() > cuda::kMaxPeers)) return;
  on_gpu_ranks({.all_reduce = path}, [&](RankRig& rig) {
    for (const DType dtype : {DType::bfloat16, DType::float16}) {
      CAPTURE(path, dtype);
      rig.stream.set_dtype(dtype);
      check_sums(
          rig, {{1, 128}, {1, 4096}, {3, 8192}, {2, 16384}, {17, 896}, {1, 640}, {64, 4096}, {133, 128}, {513, 2048}},
          path == AllReduce::nccl, [&](const cuda::NormArgs& args) { rig.collectives.reduce_and_normalize(args); });
    }
  });
}

// Small enough that, on one card, the kernels which start early leave room for every rank. Other jobs on that card can
// still keep a rank off it until a wait expires.
TEST_CASE("the peer kernels as separate cards run them", "[gpu]") {
  if (!runs_on_gpu() || !gpus_are_peers() || world_size() > cuda::kMaxPeers) return;
  on_gpu_ranks({.all_reduce = AllReduce::nccl}, [&](RankRig& rig) {
    cuda::PeerMemory memory(rig.tensor, rig.context, rig.stream, 1);
    memory.set_timeout(20s);
    REQUIRE(memory.connect().empty());
    check_sums(rig, {{1, 1024}, {40, 128}, {memory.peers().max_blocks + 1, 128}, {2, 256}}, false,
               [&](const cuda::NormArgs& args) { peer_add_and_normalize(rig.stream.launch(), memory.peers(), args); });
    CHECK_NOTHROW(memory.throw_if_failed());
    memory.disconnect();
  });
}

// Rank r has `width + r * growth` columns. The memory past them, and that of the whole, starts out as NaN.
std::size_t wrong_after_join(RankRig& rig, int rows, int width, int growth) {
  Edges edges{0};
  for (int rank = 0; rank < rig.tensor.size(); ++rank)
    edges.push_back(edges.back() + std::max(width + rank * growth, 0));
  const auto value = [](std::size_t row, std::size_t column) { return (31 * row + column) % 0x7000 + 1; };
  const int first = edges[rig.tensor.rank()];
  const int own_width = edges[rig.tensor.rank() + 1] - first;
  const int own_stride = padded_width(own_width + 1);
  const int stride = padded_width(edges.back());
  std::vector<std::uint16_t> own(std::size_t{1} * rows * own_stride, 0xffff);
  std::vector<std::uint16_t> whole(std::size_t{1} * rows * stride, 0xffff);
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (std::cmp_less(i % own_stride, own_width)) own[i] = value(i / own_stride, first + i % own_stride);
  }
  const cuda::DeviceMemory from = cuda::allocate_device(2 * own.size());
  const cuda::DeviceMemory to = cuda::allocate_device(2 * whole.size());
  rig.stream.copy(from.get(), own.data(), 2 * own.size());
  rig.stream.copy(to.get(), whole.data(), 2 * whole.size());
  rig.collectives.join({from.get(), rows, own_stride}, edges, {to.get(), rows, stride});
  rig.stream.copy(whole.data(), to.get(), 2 * whole.size());
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < whole.size(); ++i)
    wrong += whole[i] == (std::cmp_less(i % stride, edges.back()) ? value(i / stride, i % stride) : 0) ? 0 : 1;
  return wrong;
}

TEST_CASE("a join places every rank's columns, and pads them with zeros", "[gpu]") {
  if (!runs_on_gpu()) return;
  const AllReduce path = GENERATE(AllReduce::nccl, AllReduce::peer);
  if (path == AllReduce::peer && (!gpus_are_peers() || world_size() > cuda::kMaxPeers)) return;
  on_gpu_ranks({.all_reduce = path}, [&](RankRig& rig) {
    rig.collectives.always_add_in_rank_order();
    // The third leaves ranks with nothing, and the last takes several messages.
    for (const auto& [rows, width, growth] : {std::tuple{1, 1024, 0}, {7, 13, 3}, {33, 10, -10}, {2100, 4096, 128}}) {
      CAPTURE(path, rows, width);
      CHECK(wrong_after_join(rig, rows, width, growth) == 0);
    }
  });
}

TEST_CASE("every collective passes its check in each layout", "[gpu]") {
  if (!runs_on_gpu()) return;
  for (const int stages : std::set{1, 2, world_size()}) {
    if (world_size() % stages != 0) continue;
    const AllReduce path = gpus_are_peers() ? AllReduce::peer : AllReduce::automatic;
    on_every_rank({.pipeline_parallel_size = stages, .device = DeviceKind::cuda, .all_reduce = path},
                  [&](Job& job) { CHECK(job.start_backend().check_collectives(2).empty() == (stages == job.size())); });
  }
}

// Rank 1 leaves each barrier late.
class LateGroup final : public Group {
 public:
  explicit LateGroup(Group& group) : group_(group) {}

  [[nodiscard]] int rank() const override { return group_.rank(); }
  [[nodiscard]] int size() const override { return group_.size(); }
  void barrier() override {
    group_.barrier();
    if (is_late && rank() == 1) std::this_thread::sleep_for(500ms);
  }
  void broadcast(std::span<std::byte> bytes, int root) override { group_.broadcast(bytes, root); }
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override { group_.all_gather(mine, all); }
  void all_reduce_sum(std::span<float> values) override { group_.all_reduce_sum(values); }
  void all_reduce_sum(std::span<double> values) override { group_.all_reduce_sum(values); }
  void send(std::span<const std::byte> bytes, int to) override { group_.send(bytes, to); }
  void receive(std::span<std::byte> bytes, int from) override { group_.receive(bytes, from); }

  bool is_late = true;

 private:
  Group& group_;
};

TEST_CASE("peer memory that fails its check is not used", "[gpu]") {
  if (!runs_on_gpu() || !gpus_are_peers() || world_size() > cuda::kMaxPeers) return;
  on_every_rank({}, [](Job& job) {
    LateGroup late(job.mesh().world);
    const Mesh mesh{job.mesh().world, late, job.mesh().pipeline};
    CudaOptions options = place_rank(job, {.all_reduce = AllReduce::peer, .peer_timeout = 400ms});
    CHECK_THROWS_WITH(make_cuda_device(mesh, job.progress(), options),
                      HAS_TEXT("did not arrive: use --all-reduce nccl"));
    options.all_reduce = AllReduce::automatic;
    const auto device = make_cuda_device(mesh, job.progress(), options);
    late.is_late = false;
    for (const AllReduceTiming& timing : device->check_collectives(1)) CHECK(timing.path == "nccl");
    device->close();
  });
}

}  // namespace
}  // namespace yoke::testing
