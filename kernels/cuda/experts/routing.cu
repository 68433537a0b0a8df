// What comes before and after the grouped projections.
#include "kernels/cuda/experts/choose.cuh"
#include "kernels/cuda/norm/norm.cuh"

namespace yoke::cuda {
namespace {

constexpr int kRouteWarps = 4;

template <class T>
__global__ void route_kernel(Router router, Assignments assignments) {
  release_next_and_wait();
  const int token = blockIdx.x * kRouteWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= router.logits.first.count) return;
  const Choice choice = choose_experts<T>(router, token, router.per_token);
  const int assignment = token * router.per_token + lane;
  if (lane < router.per_token) assignments.weights[assignment] = choice.expert >= 0 ? choice.weight : 0;
  if (choice.expert < 0) return;
  const int place = atomicAdd(assignments.counts + choice.expert * kCounterStride, 1);
  assignments.of_expert[choice.expert * assignments.capacity + place] = assignment;
}

__device__ void clear_counts(const ExpertArgs& args) {
  int read = 0;
  for (int expert = threadIdx.x; expert < args.router.held; expert += blockDim.x) {
    int& count = args.assignments.counts[expert * kCounterStride];
    read += count > 0 ? 1 : 0;
    count = 0;
  }
  if (threadIdx.x < 2) args.assignments.turns[threadIdx.x] = 0;
  read = __reduce_add_sync(kAllLanes, read);
  if (threadIdx.x % 32 == 0) atomicAdd(args.experts_read, static_cast<unsigned long long>(read));
}

template <class T>
__device__ uint4 weighted_sum(const ExpertArgs& args, int vector) {
  constexpr int kBatch = 4;  // Loads in flight.
  const int per_token = args.router.per_token;
  Eight sum{};
  for (int first = 0; first < per_token; first += kBatch) {
    float weights[kBatch];
    uint4 outputs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int assignment = blockIdx.x * per_token + min(first + i, per_token - 1);
      weights[i] = args.assignments.weights[assignment];
      outputs[i] = row_of<uint4>(args.outputs, assignment)[vector];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // The row of another rank's expert holds anything.
      if (first + i >= per_token || weights[i] == 0) continue;
      const Eight values = unpack<T>(outputs[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum.at[j] = fmaf(weights[i], values.at[j], sum.at[j]);
    }
  }
  return pack<T>(sum);
}

// A block takes a token, and one more tidies up.
template <class T, int kVectors>
__global__ void __launch_bounds__(kMaxNormThreads, kVectors == 1 ? 2 : 1)
    combine_kernel(const __grid_constant__ ExpertArgs args, const __grid_constant__ NormArgs norm, bool normalizes) {
  release_next_kernel();
  RowNorm<T, kVectors> row(norm);
  wait_for_previous_kernel();
  if (blockIdx.x == args.update.count) return clear_counts(args);
  if (normalizes) row.load_residual();
  row.for_each_vector([&](int i, int vector) {
    if (8 * vector >= args.update.stride) return;
    const uint4 update = weighted_sum<T>(args, vector);
    if (normalizes) row.add(i, update);
    if (!normalizes) row_of<uint4>(args.update, blockIdx.x)[vector] = update;
  });
  if (normalizes) row.finish();
}

}  // namespace

void route(const Launch& launch, const ExpertArgs& args) {
  with_element(launch.dtype, [&]<class T>(T) {
    start(launch, route_kernel<T>, ceil_div(args.input.count, kRouteWarps), kRouteWarps * 32, 0, args.router,
          args.assignments);
  });
}

void combine_experts(const Launch& launch, const ExpertArgs& args, const NormArgs& norm, bool normalizes) {
  with_element(launch.dtype, [&]<class T>(T) {
    with_norm_shape(norm.normed.stride, [&]<class Vectors>(Vectors, int threads) {
      start(launch, combine_kernel<T, Vectors::value>, args.update.count + 1, threads, 0, args, norm, normalizes);
    });
  });
}

}  // namespace yoke::cuda
