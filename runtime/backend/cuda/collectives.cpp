#include "runtime/backend/cuda/collectives.h"

#include <algorithm>
#include <thread>

#include "kernels/cuda/collective/join.h"
#include "kernels/cuda/collective/ordered.h"
#include "runtime/backend/cuda/peer_links.h"
#include "runtime/backend/cuda_sizes.h"
#include "runtime/base/error.h"
#include "runtime/base/log.h"

namespace yoke::cuda {
namespace {

// Calls move(offset, bytes) for this tensor rank's slice, and for what equal slices leave over, which every rank moves.
// Returns the size of a slice.
template <class Move>
std::size_t move_slice(const Group& tensor, std::size_t bytes, Move move) {
  const std::size_t slice = bytes / 16 / tensor.size() * 16;
  const std::size_t sliced = slice * tensor.size();
  if (slice > 0) move(slice * tensor.rank(), slice);
  if (sliced < bytes) move(sliced, bytes - sliced);
  return slice;
}

}  // namespace

Collectives::Collectives(const Mesh& mesh, Stream& stream, Progress& progress)
    : stream_(stream),
      progress_(progress),
      tensor_(mesh.tensor, progress),
      uncaptured_(mesh.tensor, progress),
      pipeline_(mesh.pipeline, progress) {}

void Collectives::connect(const Device& device, const CudaOptions& options) {
  use_graphs_ = options.graphs;
  tensor_.connect();
  pipeline_.connect();
  if (tensor_.is_connected() && options.all_reduce != AllReduce::nccl) connect_peers(device, options);
  // Peer memory leaves NCCL only messages that take longer than a call.
  if (!peers_checked_) uncaptured_.connect(/*blocking=*/true);
}

void Collectives::connect_peers(const Device& device, const CudaOptions& options) {
  Group& group = tensor_.group();
  const bool asked = options.all_reduce == AllReduce::peer;
  const std::string obstacle = why_not_peer_memory(find_links(group, options.device), group.size(), asked);
  if (!obstacle.empty()) return log::info("all-reduces go through NCCL, not peer memory: {}", obstacle);

  peer_memory_.emplace(group, device, stream_, options.ranks_on_gpu);
  // The check must give up before the watchdog ends the job.
  peer_memory_->set_timeout(options.peer_timeout / 4);
  std::string failure = peer_memory_->connect();
  if (failure.empty()) failure = check_peers();
  peers_checked_ = failure.empty();
  if (peers_checked_) {
    log::debug("all-reduces of up to {} MiB go through peer memory", kMaxPeerBytes >> 20);
    return peer_memory_->set_timeout(options.peer_timeout);
  }
  peer_memory_->disconnect();
  peer_memory_.reset();
  if (asked) throw RunError(failure + ": use --all-reduce nccl");
  if (group.rank() == 0) log::warning("all-reduces go through NCCL, not peer memory: {}", failure);
}

void Collectives::reduce_and_normalize(const NormArgs& args, Path path) {
  if (path == Path::peer) return peer_add_and_normalize(stream_.launch(), peer_memory_->peers(), args);
  if (gathered_) {
    gather_and_sum(static_cast<std::byte*>(args.update), update_bytes(args));
  } else if (tensor_.is_connected()) {
    tensor_communicator().all_reduce(args.update, update_bytes(args) / 2, stream_.dtype(), stream_.handle());
  }
  add_and_normalize(stream_.launch(), args);
}

void Collectives::always_add_in_rank_order() {
  if (tensor_.is_connected() && !gathered_) gathered_ = allocate_device(kGatheredBytes);
}

void Collectives::gather_and_sum(std::byte* values, std::size_t bytes) {
  const Group& group = tensor_.group();
  const std::size_t most = kGatheredBytes / 16 / group.size() * 16;
  for (std::size_t first = 0; first < bytes; first += most) {
    const std::size_t part = std::min(most, bytes - first);
    tensor_communicator().all_gather(values + first, gathered_.get(), part, stream_.handle());
    sum_in_rank_order(stream_.launch(), gathered_.get(), group.size(), part, values + first);
  }
}

void Collectives::join(Rows own, std::span<const int> edges, Rows whole) {
  const int ranks = tensor_.group().size();
  const int rank = tensor_.group().rank();
  const int stride = 8 * part_vectors(whole, edges);
  // Messages that stay in L2 cross the inboxes about twice as fast.
  const std::size_t room = peers_checked_ ? kMaxPeerBytes / 4 : kGatheredBytes;
  // The widest row, of logits, may be over. An inbox has room for it.
  const int most_rows = std::max(static_cast<int>(room / 2 / stride / ranks), 1);
  for (int first = 0; first < whole.count; first += most_rows) {
    const int count = std::min(most_rows, whole.count - first);
    const Rows from = own.slice(first, count);
    const Rows to = whole.slice(first, count);
    if (peers_checked_) {
      peer_join(stream_.launch(), peer_memory_->peers(), from, edges, to);
      continue;
    }
    const auto part_of = [&](int other) { return Rows{gathered_.get(), 0, stride}.slice(other * count, count); };
    copy_columns(stream_.launch(), from, edges[rank + 1] - edges[rank], {part_of(rank), 0, stride});
    all_gather(gathered_.get(), std::size_t{2} * count * stride, Path::nccl);
    for (int other = 0; other < ranks; ++other)
      copy_columns(stream_.launch(), part_of(other), stride, joined_columns(to, edges.data(), ranks, other));
  }
}

bool Collectives::try_join_and_normalize(const Splits& own, std::span<const int> edges, const NormArgs& args) {
  if (!peers_checked_ || !can_join_and_normalize(peer_memory_->peers(), edges, args)) return false;
  peer_join_and_normalize(stream_.launch(), peer_memory_->peers(), own, edges, args);
  return true;
}

Communicator& Collectives::tensor_communicator() {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream_.handle(), &capture), "asking whether a capture runs");
  return capture == cudaStreamCaptureStatusNone && uncaptured_.is_connected() ? uncaptured_ : tensor_;
}

void Collectives::all_gather(void* all, std::size_t bytes, Path path) {
  if (path == Path::peer) return peer_all_gather(stream_.launch(), peer_memory_->peers(), all, bytes);
  const std::byte* mine = static_cast<std::byte*>(all) + tensor_.group().rank() * bytes;
  if (tensor_.is_connected()) tensor_communicator().all_gather(mine, all, bytes, stream_.handle());
}

void Collectives::send_to_next_stage(const void* data, std::size_t bytes) {
  move_slice(tensor_.group(), bytes, [&](std::size_t offset, std::size_t size) {
    pipeline_.send(static_cast<const std::byte*>(data) + offset, size, pipeline_.group().rank() + 1, stream_.handle());
  });
}

void Collectives::receive_from_previous_stage(void* data, std::size_t bytes) {
  const std::size_t slice = move_slice(tensor_.group(), bytes, [&](std::size_t offset, std::size_t size) {
    pipeline_.receive(static_cast<std::byte*>(data) + offset, size, pipeline_.group().rank() - 1, stream_.handle());
  });
  if (slice > 0) all_gather(data, slice);
}

void Collectives::throw_if_failed() const {
  if (peers_checked_) peer_memory_->throw_if_failed();
  tensor_.throw_if_failed();
  uncaptured_.throw_if_failed();
  pipeline_.throw_if_failed();
}

// NCCL's finalize, destroy and abort all wait until every graph that captured the communicator is gone. Only the
// finalize of a non-blocking communicator returns before that, so only this order closes the communicator first.
void Collectives::close(const std::function<void()>& destroy_graphs) {
  log::debug("teardown: drain the stream");
  stream_.drain();
  log::debug("teardown: ncclCommFinalize");
  tensor_.finalize();
  pipeline_.finalize();
  log::debug("teardown: destroy the graphs");
  destroy_graphs();
  log::debug("teardown: wait for the finalize, then ncclCommDestroy");
  tensor_.destroy();
  pipeline_.destroy();
  uncaptured_.finalize();
  uncaptured_.destroy();
  if (peer_memory_) peer_memory_->disconnect();
}

// The abort frees the kernels that wait for a dead peer, and then waits for the graphs: it needs a thread of its own.
void Collectives::abort(const Device& device, const std::function<void()>& destroy_graphs) noexcept {
  log::debug("teardown: ncclCommAbort, while the stream drains and the graphs are destroyed");
  if (peer_memory_) peer_memory_->release_waits();
  const auto abort_aside = [&](Communicator& communicator) {
    return std::jthread([&device, &communicator] {
      const Device::Scope scope(device);
      communicator.abort();
    });
  };
  const std::jthread tensor = abort_aside(tensor_);
  const std::jthread uncaptured = abort_aside(uncaptured_);
  const std::jthread pipeline = abort_aside(pipeline_);
  cudaStreamSynchronize(stream_.handle());
  check_graph_.reset();
  destroy_graphs();
}

}  // namespace yoke::cuda
