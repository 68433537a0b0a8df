#include "kernels/cuda/norm.cuh"

namespace yoke::cuda {
namespace {

template <class T, int kVectors>
__global__ void __launch_bounds__(kMaxNormThreads) norm_kernel(NormArgs args) {
  release_next_kernel();
  RowNorm<T, kVectors> row(args);
  wait_for_previous_kernel();
  row.load_residual();
  if (args.update != nullptr) row.for_each_vector([&](int i, int vector) { row.add(i, row.own_update(vector)); });
  row.finish();
}

}  // namespace

void add_and_normalize(const Launch& launch, const NormArgs& args) {
  with_element(launch.dtype, [&]<class T>(T) {
    with_norm_shape(args.normed.stride, [&]<class Vectors>(Vectors, int threads) {
      start(launch, norm_kernel<T, Vectors::value>, args.normed.count, threads, 0, args);
    });
  });
}

}  // namespace yoke::cuda
