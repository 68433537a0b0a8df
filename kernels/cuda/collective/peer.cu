#include "kernels/cuda/collective/exchange.cuh"
#include "kernels/cuda/norm/norm.cuh"

namespace yoke::cuda {
namespace {

// What a rank may push in one shot. Beyond it, fewer bytes are worth a second crossing of the links.
constexpr std::size_t kMaxOneShotBytes = std::size_t{2} << 20;

// Every rank sends its whole row to all the others. One block takes a row.
template <class T, int kVectors>
__global__ void __launch_bounds__(kMaxNormThreads)
    one_shot_kernel(const __grid_constant__ Peers peers, const __grid_constant__ NormArgs args) {
  if (!peers.share_a_gpu) release_next_kernel();
  RowNorm<T, kVectors> row(args);
  const int row_vectors = args.normed.stride / 8, first = blockIdx.x * row_vectors;
  wait_for_previous_kernel();
  Exchange exchange(peers, args.normed.count * row_vectors);
  uint4 own[kVectors];
  row.for_each_vector([&](int i, int vector) { own[i] = row.own_update(vector); });
  row.load_residual();
  row.for_each_vector([&](int i, int vector) { exchange.send_to_all(0, first + vector, own[i]); });
  row.for_each_vector(
      [&](int i, int vector) { row.add(i, exchange.sum<T>(exchange.receive(0, first + vector, own[i]))); });
  exchange.close();
  row.finish();
}

// A reduce-scatter and then an all-gather, in place. Rank r sums part r. Zeros fill the parts past the end.
template <class T>
__global__ void __launch_bounds__(kMaxExchangeThreads)
    two_shot_kernel(const __grid_constant__ Peers peers, uint4* values, int vectors, int part_vectors) {
  constexpr int kTerms = 0, kSums = 1;
  if (!peers.share_a_gpu) release_next_kernel();
  wait_for_previous_kernel();
  Exchange exchange(peers, part_vectors);
  const auto read = [&](int part, int vector) {
    return part * part_vectors + vector < vectors ? values[part * part_vectors + vector] : uint4{};
  };
  const auto write = [&](int part, int vector, uint4 sum) {
    if (part * part_vectors + vector < vectors) values[part * part_vectors + vector] = sum;
  };
  for_each_vector(part_vectors, [&](int vector) {
    Parts terms;
    exchange.for_each_other([&](int to) { terms.of[to] = read(to, vector); });
    exchange.for_each_other([&](int to) { exchange.send(to, kTerms, vector, terms.of[to]); });
  });
  for_each_vector(part_vectors, [&](int vector) {
    const uint4 sum = exchange.sum<T>(exchange.receive(kTerms, vector, read(peers.rank, vector)));
    exchange.send_to_all(kSums, vector, sum);
    write(peers.rank, vector, sum);
  });
  for_each_vector(part_vectors, [&](int vector) {
    const Parts sums = exchange.receive(kSums, vector, {});
    exchange.for_each_other([&](int from) { write(from, vector, sums.of[from]); });
  });
  exchange.close();
}

__global__ void __launch_bounds__(kMaxExchangeThreads)
    gather_kernel(const __grid_constant__ Peers peers, uint4* all, int part_vectors) {
  wait_for_previous_kernel();
  Exchange exchange(peers, part_vectors);
  for_each_vector(part_vectors,
                  [&](int vector) { exchange.send_to_all(0, vector, all[peers.rank * part_vectors + vector]); });
  for_each_vector(part_vectors, [&](int vector) {
    const Parts parts = exchange.receive(0, vector, {});
    exchange.for_each_other([&](int from) { all[from * part_vectors + vector] = parts.of[from]; });
  });
  exchange.close();
}

}  // namespace

void peer_add_and_normalize(const Launch& launch, const Peers& peers, const NormArgs& args) {
  const int vectors = args.update_rows() * (args.normed.stride / 8);
  with_element(launch.dtype, [&]<class T>(T) {
    if (args.is_plain() && args.normed.count <= peers.max_blocks &&
        sizeof(uint4) * vectors * (peers.size - 1) <= kMaxOneShotBytes) {
      with_norm_shape(args.normed.stride, [&]<class Vectors>(Vectors, int threads) {
        start(launch, one_shot_kernel<T, Vectors::value>, args.normed.count, threads, 0, peers, args);
      });
      return;
    }
    start_over_part(launch, two_shot_kernel<T>, peers, ceil_div(vectors, peers.size), static_cast<uint4*>(args.update),
                    vectors);
    add_and_normalize(launch, args);
  });
}

void peer_all_gather(const Launch& launch, const Peers& peers, void* all, std::size_t bytes) {
  start_over_part(launch, gather_kernel, peers, static_cast<int>(bytes / sizeof(uint4)), static_cast<uint4*>(all));
}

}  // namespace yoke::cuda
