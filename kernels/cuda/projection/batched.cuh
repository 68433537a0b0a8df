#pragma once
// What the projections share that have the weights as WGMMA's left operand. One block fills a multiprocessor, and takes
// a range of pairs through a stretch of the columns, in K tiles. A warp multiplies a strip, and a warpgroup a tile of
// four.
#include "kernels/cuda/projection/strip.cuh"
#include "kernels/cuda/tma.cuh"

namespace yoke::cuda {

// Grid: (tiles of input rows, splits of the columns, ranges of pairs).
struct BatchedWork {
  CUtensorMap weight_map, input_map;
  Weights weights;
  const float* input_scales;
  int k_tiles;
  int block_pairs;
  int pass_pairs;  // A pass over the columns holds the sums of up to kMaxTiles tiles.
  StripOutput output;

  __device__ int first_pair() const { return blockIdx.z * block_pairs; }
  __device__ int end_pair() const { return min(first_pair() + block_pairs, weights.rows / 2); }
  __device__ int pairs_from(int pair) const { return min(pass_pairs, end_pair() - pair); }
  __device__ int first_k_tile(int split) const { return k_tiles * split / gridDim.y; }
};

struct BatchedKernel {
  void (*function)(BatchedWork);
  int threads;
  std::size_t shared_bytes;
  int k_tile_panels;  // Of 128 bytes, in a K tile of weights.
  int copy_pairs;     // One copy of weights takes this many pairs, through a K tile.
  int copy_input_panels;
  int cluster = 1;  // Ranges of pairs that each fetch a part of the inputs for all.
};

inline void start_batched(const Launch& launch, const BatchedKernel& kernel, const Projection& projection) {
  const auto& [plan, weights, input, epilogue, input_scales] = projection;
  const std::size_t row_bytes = weights.row_bytes();
  const int pairs = weights.rows / 2, panels = ceil_div(static_cast<int>(row_bytes), 128),
            input_bits = plan.quantizes_input ? 8 : 16;
  // The last panel of an int4 row may run on into the next row, or the slack, and meets inputs of zero.
  const BatchedWork work{
      .weight_map = make_tensor_map(
          weights.values,
          {{{pairs, row_bytes, kernel.copy_pairs}, {panels, 128, kernel.k_tile_panels}, {2, pairs * row_bytes, 2}}}),
      .input_map =
          make_tensor_map(input.data, {{{input.count, std::size_t{2} * input.stride, plan.tile_rows / kernel.cluster},
                                        {weights.columns * input_bits / 8 / 128, 128, kernel.copy_input_panels},
                                        {1, 128, 1}}}),
      .weights = weights,
      .input_scales = input_scales,
      .k_tiles = ceil_div(panels, kernel.k_tile_panels),
      .block_pairs = plan.block_width / 2,
      .pass_pairs = plan.tile_width / 2,
      .output = StripOutput::of(projection)};
  const dim3 grid(ceil_div(input.count, plan.tile_rows), plan.splits,
                  round_up(ceil_div(weights.rows, plan.block_width), kernel.cluster));
  start_clusters(launch, kernel.function, grid, dim3(1, 1, kernel.cluster), kernel.threads, kernel.shared_bytes, work);
}

}  // namespace yoke::cuda
