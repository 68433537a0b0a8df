// The value check and timing of each all-reduce path.
#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "kernels/noise.h"
#include "runtime/backend/cuda/collectives.h"
#include "runtime/base/error.h"

namespace yoke::cuda {
namespace {

constexpr int kMessageElements = 8192;  // 16 KiB: one decoded token of a 70B model.
constexpr int kMaxBurst = 32;

// Zeros and ones, whose sums bfloat16 holds exactly. They differ with every round, so a stale value shows.
float contribution(int rank, int round, std::size_t index) {
  return static_cast<float>(random_bits(round, index) >> (rank % 64) & 1U);
}

}  // namespace

std::vector<AllReduceTiming> Collectives::check_all_reduce(int rounds, bool graphs) {
  const DType dtype = stream_.dtype();
  stream_.set_dtype(DType::bfloat16);
  std::vector<AllReduceTiming> timings;
  const auto check_both_ways = [&](Communicator& communicator, bool through_peers) {
    timings.push_back(check_path(communicator, through_peers, false, rounds));
    if (graphs) timings.push_back(check_path(communicator, through_peers, true, rounds));
  };
  if (tensor_.is_connected()) check_both_ways(tensor_, false);
  if (pipeline_.is_connected()) check_both_ways(pipeline_, false);
  if (peer_memory_) check_both_ways(tensor_, true);
  check_memory_.reset();
  stream_.set_dtype(dtype);
  return timings;
}

AllReduceTiming Collectives::check_path(Communicator& communicator, bool through_peers, bool captured, int rounds) {
  const int burst = std::clamp(rounds, 1, kMaxBurst);
  const std::size_t elements = static_cast<std::size_t>(burst) * kMessageElements;
  check_memory_ = stream_.allocate_zeroed(elements * 8 + kMessageElements * sizeof(float));
  auto* messages = static_cast<std::uint16_t*>(check_memory_.get());
  auto* normed = messages + elements;
  auto* peer_sums = reinterpret_cast<float*>(normed + elements);
  const float* norm_weight = peer_sums + elements;

  const auto queue_burst = [&] {
    for (std::size_t at = 0; at < elements; at += kMessageElements) {
      if (through_peers) {
        reduce_and_normalize({messages + at,
                              false,
                              peer_sums + at,
                              norm_weight,
                              kMessageElements,
                              1,
                              {normed + at, 1, kMessageElements}});
      } else {
        communicator.all_reduce(messages + at, kMessageElements, DType::bfloat16, stream_.handle());
      }
    }
  };
  if (captured) check_graph_ = stream_.capture(queue_burst);

  AllReduceTiming timing{through_peers ? "peer" : "nccl", captured, 0};
  Group& group = communicator.group();
  std::vector<std::uint16_t> halves(elements);
  std::vector<float> sums(elements);
  std::vector<double> times;
  for (int round = 0; round < std::max(rounds, 1); round += burst) {
    for (std::size_t i = 0; i < elements; ++i) {
      halves[i] = std::bit_cast<std::uint32_t>(contribution(group.rank(), round, i)) >> 16;
    }
    stream_.copy(messages, halves.data(), elements * 2);
    group.barrier();
    times.push_back(stream_.microseconds([&] {
      captured ? check(cudaGraphLaunch(check_graph_.get(), stream_.handle()), "launching a graph") : queue_burst();
    }));
    throw_if_failed();
    if (through_peers) {
      stream_.copy(sums.data(), peer_sums, elements * sizeof(float));
    } else {
      stream_.copy(halves.data(), messages, elements * 2);
      std::ranges::transform(halves, sums.begin(), [](std::uint32_t half) { return std::bit_cast<float>(half << 16); });
    }
    for (std::size_t i = 0; i < elements; ++i) {
      float expected = 0;
      for (int rank = 0; rank < group.size(); ++rank) expected += contribution(rank, round, i);
      if (sums[i] == expected) continue;
      throw RunError(fmt::format("the {} {} all-reduce gave {} where the sum is {}: suspect ACS or the IOMMU",
                                 captured ? "captured" : "eager", timing.path, sums[i], expected));
    }
    progress_.advance();
  }
  check_graph_.reset();
  std::ranges::sort(times);
  timing.microseconds = times[(times.size() - 1) / 2] / burst;
  return timing;
}

}  // namespace yoke::cuda
