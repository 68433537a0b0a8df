#include "runtime/backend/cuda/peer_memory.h"

#include <algorithm>
#include <array>
#include <climits>
#include <span>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/comm/gather.h"
#include "runtime/devices/host_report.h"

namespace yoke::cuda {
namespace {

struct Offer {
  std::array<char, HOST_NAME_MAX + 1> host;
  std::array<char, sizeof(cudaUUID_t)> gpu;
  cudaIpcMemHandle_t inbox;
};

}  // namespace

std::unique_ptr<PeerMemory> PeerMemory::connect(Group& group, const Device& device, Stream& stream,
                                                std::chrono::milliseconds timeout) {
  std::unique_ptr<PeerMemory> memory(new PeerMemory(group));
  memory->inbox_ = stream.allocate_zeroed(peer_inbox_bytes(std::min(group.size(), kMaxPeers)));
  memory->state_ = stream.allocate_zeroed(sizeof(PeerState));
  memory->failure_ = allocate_pinned(sizeof(std::int32_t));

  Offer mine{.gpu = std::to_array(device.properties().uuid.bytes)};
  host_name().copy(mine.host.data(), mine.host.size() - 1);
  check(cudaIpcGetMemHandle(&mine.inbox, memory->inbox_.get()), "sharing memory with peers");
  const std::vector<Offer> offers = gather_values(group, mine);
  if (group.size() > kMaxPeers || std::ranges::any_of(offers, [&](const Offer& o) { return o.host != mine.host; })) {
    log::info("the peer all-reduce serves up to {} ranks on one host, so NCCL carries this job's", kMaxPeers);
    return nullptr;
  }

  Peers& peers = memory->peers_;
  peers = {.rank = group.rank(),
           .size = group.size(),
           .state = static_cast<PeerState*>(memory->state_.get()),
           .failure = static_cast<std::int32_t*>(memory->failure_.get()),
           .timeout_nanoseconds = static_cast<std::uint64_t>(std::chrono::nanoseconds(timeout).count())};
  *peers.failure = 0;
  peers.share_a_gpu =
      std::ranges::any_of(offers, [&](const Offer& o) { return std::ranges::count(offers, o.gpu, &Offer::gpu) > 1; });
  cudaError_t status = cudaSuccess;
  const std::span inboxes(peers.inboxes);
  inboxes[group.rank()] = memory->inbox_.get();
  for (int rank = 0; rank < group.size() && status == cudaSuccess; ++rank) {
    if (rank == group.rank()) continue;
    status = cudaIpcOpenMemHandle(&inboxes[rank], offers[rank].inbox, cudaIpcMemLazyEnablePeerAccess);
    if (status == cudaSuccess) memory->mappings_.emplace_back(inboxes[rank]);
  }
  cudaGetLastError();
  const std::vector<cudaError_t> statuses = gather_values(group, status);
  const auto failed = std::ranges::find_if(statuses, [](cudaError_t s) { return s != cudaSuccess; });
  if (failed == statuses.end()) return memory;
  memory->disconnect();
  throw RunError(fmt::format("tensor rank {} cannot map a peer's GPU memory ({}): use --all-reduce nccl",
                             failed - statuses.begin(), cudaGetErrorString(*failed)));
}

void PeerMemory::throw_if_failed() const {
  if (const int failure = *peers_.failure; failure > 0) {
    throw RunError(fmt::format("the peer all-reduce waited {:.1f} s for tensor rank {} and gave up",
                               static_cast<double>(peers_.timeout_nanoseconds) / 1e9, failure - 1));
  }
}

void PeerMemory::release_waits() const { *peers_.failure = -1; }

void PeerMemory::disconnect() {
  mappings_.clear();
  group_.barrier();
}

}  // namespace yoke::cuda
