#pragma once
#include <optional>
#include <span>
#include <vector>

#include "runtime/backend/cuda/communicator.h"
#include "runtime/backend/cuda/peer_memory.h"
#include "runtime/backend/device.h"

namespace yoke::cuda {

// A rank's links to the others, and the choice between NCCL and peer memory for each message.
class Collectives {
 public:
  Collectives(const Mesh& mesh, Stream& stream, Progress& progress);

  // Collective. Peer memory comes into use only once it has passed its check.
  void connect(const Device& device, const CudaOptions& options);

  // NCCL's order of adding depends on a value's place in the message. From now on it only gathers.
  void always_add_in_rank_order();
  // add_and_normalize() of the sum of the tensor ranks' updates, which it may overwrite.
  void reduce_and_normalize(const NormArgs& args) { reduce_and_normalize(args, path_for(update_bytes(args))); }
  // Over the tensor ranks. all: [ranks, bytes] of floats, or of integers that are not -1, with this rank's part in
  // place. Here and below, `bytes` is a multiple of 16.
  void all_gather(void* all, std::size_t bytes) { all_gather(all, bytes, path_for(bytes * tensor_.group().size())); }
  // As join.h has it. It needs always_add_in_rank_order().
  void join(Rows own, std::span<const int> edges, Rows whole);
  // add_and_normalize() of the joined update, if one kernel can do both. All ranks get the same answer.
  bool try_join_and_normalize(const Splits& own, std::span<const int> edges, const NormArgs& args);
  // For floats that are the same on all of a stage's tensor ranks. Each sends one slice.
  void send_to_next_stage(const void* data, std::size_t bytes);
  void receive_from_previous_stage(void* data, std::size_t bytes);

  // See Device::check_collectives().
  std::vector<AllReduceTiming> check_collectives(int rounds);
  void throw_if_failed() const;

  // The two ends. `destroy_graphs` is called at the one point where NCCL can take it.
  void close(const std::function<void()>& destroy_graphs);
  void abort(const Device& device, const std::function<void()>& destroy_graphs) noexcept;

 private:
  enum class Path : std::uint8_t { nccl, peer };
  class Check;

  static std::size_t update_bytes(const NormArgs& args) {
    return std::size_t{2} * args.update_rows() * args.normed.stride;
  }
  [[nodiscard]] Path path_for(std::size_t bytes) const {
    return peers_checked_ && bytes <= kMaxPeerBytes ? Path::peer : Path::nccl;
  }
  void connect_peers(const Device& device, const CudaOptions& options);
  // Collective. Returns what failed, the same on every tensor rank, or nothing.
  std::string check_peers();
  void reduce_and_normalize(const NormArgs& args, Path path);
  void gather_and_sum(std::byte* values, std::size_t bytes);
  Communicator& tensor_communicator();
  void all_gather(void* all, std::size_t bytes, Path path);

  Stream& stream_;
  Progress& progress_;
  Communicator tensor_;
  // A blocking twin of tensor_, for calls outside graphs: a non-blocking communicator starts a thread for each call,
  // which takes longer than a short step's layer.
  Communicator uncaptured_;
  Communicator pipeline_;
  std::optional<PeerMemory> peer_memory_;
  bool peers_checked_ = false;
  bool use_graphs_ = false;
  // Members, as freeing them would wait for a stream that a failed check may have left stuck.
  DeviceMemory check_memory_, gathered_;
  Graph check_graph_;
};

}  // namespace yoke::cuda
