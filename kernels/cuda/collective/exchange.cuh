#pragma once
// The protocol of peer.h, for one kernel.
#include <algorithm>

#include "kernels/cuda/collective/peer.h"
#include "kernels/cuda/device.cuh"

namespace yoke::cuda {

// One vector from each rank.
struct Parts {
  uint4 of[kMaxPeers];
};

// A message lies in an inbox as [ranks, part_vectors]. Construct it after the wait for the previous kernel.
class Exchange {
 public:
  __device__ Exchange(const Peers& peers, int part_vectors)
      : peers_(peers),
        part_vectors_(part_vectors),
        half_(__ldcg(&peers.state->clock) / kTicks % 2 * (kPeerInboxBytes / 2 / sizeof(uint4))),
        silenced_(__ldcg(&peers.state->silenced) != 0) {}

  // The unrolled loop keeps Parts in registers.
  template <class Body>
  __device__ void for_each_other(Body body) const {
#pragma unroll
    for (int rank = 0; rank < kMaxPeers; ++rank) {
      if (rank < peers_.size && rank != peers_.rank) body(rank);
    }
  }

  __device__ void send(int to, int message, int vector, uint4 values) const {
    const auto escape = [](unsigned word) { return word == kEmpty ? kEmpty >> 1 : word; };
    if (silenced_) return;
    store(slot(to, message, peers_.rank, vector),
          {escape(values.x), escape(values.y), escape(values.z), escape(values.w)});
  }

  __device__ void send_to_all(int message, int vector, uint4 values) const {
    for_each_other([&](int to) { send(to, message, vector, values); });
  }

  // This rank's own part is `own`. After a wait has expired the others are arbitrary.
  __device__ Parts receive(int message, int vector, uint4 own) {
    Parts parts;
    for (uint4& part : parts.of) part = own;
    await(message, [&](auto body) { for_each_other([&](int from) { body(from, vector, parts.of[from]); }); });
    return parts;
  }

  // For a vector that only one other rank sends.
  __device__ uint4 receive_from(int from, int message, int vector) {
    uint4 part{};
    await(message, [&](auto body) { body(from, vector, part); });
    return part;
  }

  // The same for a lane's vectors of a stretch: every 32nd from `first`, before `end`.
  template <int kCount>
  __device__ void receive_from(int from, int message, int first, int end, uint4 (&parts)[kCount]) {
    await(message, [&](auto body) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first + 32 * i < end) body(from, first + 32 * i, parts[i]);
      }
    });
  }

  template <class T>
  __device__ uint4 sum(const Parts& parts) const {
    Eight total = unpack<T>(parts.of[0]);
#pragma unroll
    for (int rank = 1; rank < kMaxPeers; ++rank) {
      if (rank >= peers_.size) break;
      const Eight values = unpack<T>(parts.of[rank]);
#pragma unroll
      for (int i = 0; i < 8; ++i) total.at[i] += values.at[i];
    }
    return pack<T>(total);
  }

  // Every thread calls it, after its last receive(). The blocks of a kernel add kTicks in all, so one that starts late
  // still finds the same half.
  __device__ void close() const {
    __syncthreads();
    release_next_kernel();
    if (threadIdx.x == 0) atomicAdd(&peers_.state->clock, blockIdx.x == 0 ? kTicks - (gridDim.x - 1) : 1);
  }

 private:
  static constexpr unsigned kEmpty = ~0U;
  static constexpr unsigned kTicks = 1U << 16;
  static constexpr unsigned kPollsPerCheck = 1024;

  // for_each_part(body) calls body(sender, vector, where it goes).
  template <class ForEachPart>
  __device__ void await(int message, ForEachPart for_each_part) {
    std::uint64_t deadline = 0;
    for (unsigned polls = 1; !silenced_; ++polls) {
      for_each_part([&](int from, int vector, uint4& part) { part = load(slot(peers_.rank, message, from, vector)); });
      int missing = -1;
      for_each_part([&](int from, int, uint4 part) {
        if (max(max(part.x, part.y), max(part.z, part.w)) == kEmpty) missing = from;
      });
      if (missing < 0) break;
      if (polls % kPollsPerCheck == 0) silenced_ = gives_up(missing, deadline);
    }
    for_each_part([&](int from, int vector, uint4) {
      store(slot(peers_.rank, message, from, vector), {kEmpty, kEmpty, kEmpty, kEmpty});
    });
  }

  __device__ bool gives_up(int awaited, std::uint64_t& deadline) const {
    std::uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (deadline == 0) deadline = now + peers_.timeout_nanoseconds;
    if (*peers_.failure == 0) {
      if (now < deadline) return false;
      *peers_.failure = 1 + awaited;
    }
    peers_.state->silenced = 1;
    return true;
  }

  __device__ uint4* slot(int owner, int message, int sender, int vector) const {
    return static_cast<uint4*>(peers_.inboxes[owner]) +
           (half_ + (message * peers_.size + sender) * part_vectors_ + vector);
  }

  __device__ static void store(uint4* address, uint4 words) {
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(address), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
                 : "memory");
  }

  __device__ static uint4 load(const uint4* address) {
    uint4 words;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address)
                 : "memory");
    return words;
  }

  const Peers& peers_;
  int part_vectors_;
  unsigned half_;
  bool silenced_;
};

template <class Body>
__device__ void for_each_vector(int vectors, Body body) {
  for (int vector = blockIdx.x * blockDim.x + threadIdx.x; vector < vectors; vector += gridDim.x * blockDim.x) {
    body(vector);
  }
}

inline constexpr int kMaxExchangeThreads = 1024;

// Spreads a part over as many blocks as are allowed, with a thread for each vector while there are enough.
template <class Kernel, class... Arguments>
void start_over_part(const Launch& launch, Kernel kernel, const Peers& peers, int part_vectors,
                     Arguments... arguments) {
  const int threads = std::min(round_up(ceil_div(part_vectors, peers.max_blocks), 128), kMaxExchangeThreads);
  start(launch, kernel, std::min(ceil_div(part_vectors, threads), peers.max_blocks), threads, 0, peers, arguments...,
        part_vectors);
}

}  // namespace yoke::cuda
