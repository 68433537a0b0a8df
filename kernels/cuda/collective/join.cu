#include <algorithm>

#include "kernels/cuda/collective/exchange.cuh"
#include "kernels/cuda/collective/join.h"
#include "kernels/cuda/norm/norm.cuh"

namespace yoke::cuda {
namespace {

constexpr int kCopyThreads = 256;

using Elements = Run<std::uint16_t, 8>;

// Zeros from column `width` on.
__device__ uint4 read_vector(Rows from, int width, int row, int vector) {
  const int left = width - 8 * vector;
  const uint4 words = left > 0 ? row_of<uint4>(from, row)[vector] : uint4{};
  const auto mask = [&](int first) { return left > first + 1 ? ~0U : left > first ? 0xffffU : 0; };
  return {words.x & mask(0), words.y & mask(2), words.z & mask(4), words.w & mask(6)};
}

__device__ void write_vector(const Columns& to, int row, int vector, uint4 values) {
  std::uint16_t* first = row_of<std::uint16_t>(to.rows, row) + to.first + 8 * vector;
  const int left = to.count - 8 * vector;
  if (left <= 0) return;
  if (left >= 8 && to.first % 8 == 0) {
    *reinterpret_cast<uint4*>(first) = values;
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < left) first[i] = bits_as<Elements>(values).at[i];
  }
}

__global__ void copy_kernel(Rows from, int width, Columns to, int row_vectors) {
  wait_for_previous_kernel();
  for_each_vector(to.rows.count * row_vectors, [&](int i) {
    write_vector(to, i / row_vectors, i % row_vectors, read_vector(from, width, i / row_vectors, i % row_vectors));
  });
}

struct Join {
  Rows own, whole;
  int edges[kMaxPeers + 1];
  int row_vectors;
};

// A warp takes a stretch of a row at a time. Few blocks may wait, so each needs many loads in flight.
constexpr int kLaneVectors = 4, kStretchVectors = 32 * kLaneVectors;

__global__ void __launch_bounds__(kMaxExchangeThreads)
    join_kernel(const __grid_constant__ Peers peers, const __grid_constant__ Join join, int part_vectors) {
  if (!peers.share_a_gpu) release_next_kernel();
  const unsigned row_stretches = ceil_div(join.row_vectors, kStretchVectors), others = peers.size - 1;
  const unsigned first_turn = threadIdx.x / 32 * gridDim.x + blockIdx.x, warps = blockDim.x / 32 * gridDim.x;
  // Its row, and this lane's first vector there.
  const auto start_of = [&](unsigned stretch) {
    return make_int2(stretch / row_stretches, stretch % row_stretches * kStretchVectors + threadIdx.x % 32);
  };
  uint4 values[kLaneVectors];
  const auto place = [&](int rank, int row, int first) {
    const Columns to = joined_columns(join.whole, join.edges, peers.size, rank);
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) write_vector(to, row, first + 32 * i, values[i]);
  };
  const int width = join.edges[peers.rank + 1] - join.edges[peers.rank];
  wait_for_previous_kernel();
  Exchange exchange(peers, part_vectors);
  for (unsigned turn = first_turn; turn < join.whole.count * row_stretches; turn += warps) {
    const auto [row, first] = start_of(turn);
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) values[i] = read_vector(join.own, width, row, first + 32 * i);
    for (int to = 0; to < peers.size; ++to) {
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        if (to != peers.rank && first + 32 * i < join.row_vectors)
          exchange.send(to, 0, row * join.row_vectors + first + 32 * i, values[i]);
      }
    }
    place(peers.rank, row, first);
  }
  __syncwarp();  // Or some lanes could wait for a rank that waits for the others.
  for (unsigned turn = first_turn; turn < others * join.whole.count * row_stretches; turn += warps) {
    const auto [row, first] = start_of(turn / others);
    const int other = turn % others, from = other + (other >= peers.rank ? 1 : 0);
    exchange.receive_from(from, 0, row * join.row_vectors + first, (row + 1) * join.row_vectors, values);
    place(from, row, first);
  }
  exchange.close();
}

// A block takes a row. join.own is the first of `splits`.
template <class T, int kVectors>
__global__ void __launch_bounds__(kMaxNormThreads)
    join_and_norm_kernel(const __grid_constant__ Peers peers, const __grid_constant__ Join join, int splits,
                         const __grid_constant__ NormArgs args) {
  if (!peers.share_a_gpu) release_next_kernel();
  RowNorm<T, kVectors> row(args);
  wait_for_previous_kernel();
  Exchange exchange(peers, args.normed.count * join.row_vectors);
  // Calls body(i, the rank that has the vector, its column there) for this thread's vectors before the padding.
  const auto for_each_owned = [&](auto body) {
    row.for_each_vector([&](int i, int vector) {
      int owner = 0;
      while (owner < peers.size && 8 * vector >= join.edges[owner + 1]) ++owner;
      if (owner < peers.size) body(i, owner, 8 * vector - join.edges[owner]);
    });
  };
  const auto place_of = [&](int column) { return blockIdx.x * join.row_vectors + column / 8; };
  row.load_residual();
  for_each_owned([&](int i, int owner, int column) {
    if (owner != peers.rank) return;
    const uint4 own = splits > 1 ? pack<T>(sum_splits<T, 8, true>({join.own, splits}, blockIdx.x, {column})[0])
                                 : row_of<uint4>(join.own, blockIdx.x)[column / 8];
    exchange.send_to_all(0, place_of(column), own);
    row.add(i, own);
  });
  __syncwarp();  // Or some lanes could wait for a rank that waits for the others.
  for_each_owned([&](int i, int owner, int column) {
    if (owner != peers.rank) row.add(i, exchange.receive_from(owner, 0, place_of(column)));
  });
  exchange.close();
  row.finish();
}

Join join_of(Rows own, std::span<const int> edges, Rows whole) {
  Join join{.own = own, .whole = whole, .row_vectors = part_vectors(whole, edges)};
  std::ranges::copy(edges, join.edges);
  return join;
}

}  // namespace

int part_vectors(Rows whole, std::span<const int> edges) {
  const int ranks = static_cast<int>(edges.size()) - 1;
  int widest = 0;
  for (int rank = 0; rank < ranks; ++rank)
    widest = std::max(widest, joined_columns(whole, edges.data(), ranks, rank).count);
  return ceil_div(widest, 8);
}

void copy_columns(const Launch& launch, Rows from, int width, const Columns& to) {
  const int row_vectors = ceil_div(to.count, 8);
  if (row_vectors == 0) return;
  start(launch, copy_kernel, ceil_div(to.rows.count * row_vectors, kCopyThreads), kCopyThreads, 0, from, width, to,
        row_vectors);
}

void peer_join(const Launch& launch, const Peers& peers, Rows own, std::span<const int> edges, Rows whole) {
  const Join join = join_of(own, edges, whole);
  start_over_part(launch, join_kernel, peers, whole.count * join.row_vectors, join);
}

bool can_join_and_normalize(const Peers& peers, std::span<const int> edges, const NormArgs& args) {
  const std::size_t bytes = sizeof(uint4) * args.normed.count * part_vectors(args.normed, edges) * peers.size;
  return args.is_plain() && args.normed.count <= peers.max_blocks && bytes <= kMaxPeerBytes &&
         std::ranges::all_of(edges.first(peers.size), [](int edge) { return edge % 8 == 0; });
}

void peer_join_and_normalize(const Launch& launch, const Peers& peers, const Splits& own, std::span<const int> edges,
                             const NormArgs& args) {
  with_element(launch.dtype, [&]<class T>(T) {
    with_norm_shape(args.normed.stride, [&]<class Vectors>(Vectors, int threads) {
      start(launch, join_and_norm_kernel<T, Vectors::value>, args.normed.count, threads, 0, peers,
            join_of(own.first, edges, args.normed), own.count, args);
    });
  });
}

}  // namespace yoke::cuda
