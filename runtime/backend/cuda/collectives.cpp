#include "runtime/backend/cuda/collectives.h"

#include <thread>

#include "runtime/base/log.h"

namespace yoke::cuda {

Collectives::Collectives(const Mesh& mesh, Stream& stream, Progress& progress)
    : stream_(stream), progress_(progress), tensor_(mesh.tensor, progress), pipeline_(mesh.pipeline, progress) {}

void Collectives::connect(const Device& device, const CudaOptions& options) {
  tensor_.connect();
  pipeline_.connect();
  if (options.peer_all_reduce && tensor_.is_connected()) {
    peer_memory_ = PeerMemory::connect(tensor_.group(), device, stream_, options.peer_timeout);
  }
}

void Collectives::reduce_and_normalize(const NormArgs& args) {
  if (peer_memory_ && args.normed.count <= peer_memory_->peers().channels()) {
    peer_add_and_normalize(stream_.launch(), peer_memory_->peers(), args);
    return;
  }
  if (tensor_.is_connected()) {
    const std::size_t count = static_cast<std::size_t>(args.normed.count) * args.normed.stride;
    tensor_.all_reduce(args.update, count, stream_.dtype(), stream_.handle());
  }
  add_and_normalize(stream_.launch(), args);
}

void Collectives::all_gather(void* all, std::size_t bytes) {
  if (peer_memory_ && bytes <= peer_memory_->peers().max_gather_bytes()) {
    peer_all_gather(stream_.launch(), peer_memory_->peers(), all, bytes);
  } else if (tensor_.is_connected()) {
    tensor_.all_gather(all, bytes, stream_.handle());
  }
}

void Collectives::send_to_next_stage(const void* data, std::size_t bytes) {
  pipeline_.send(data, bytes, pipeline_.group().rank() + 1, stream_.handle());
}

void Collectives::receive_from_previous_stage(void* data, std::size_t bytes) {
  pipeline_.receive(data, bytes, pipeline_.group().rank() - 1, stream_.handle());
}

void Collectives::throw_if_failed() const {
  if (peer_memory_) peer_memory_->throw_if_failed();
  tensor_.throw_if_failed();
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
  const std::jthread pipeline = abort_aside(pipeline_);
  cudaStreamSynchronize(stream_.handle());
  check_graph_.reset();
  destroy_graphs();
}

}  // namespace yoke::cuda
