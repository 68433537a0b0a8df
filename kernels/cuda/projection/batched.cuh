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
  int part_tiles;  // K tiles between two cuts, or 0.
  int block_pairs;
  int pass_pairs;  // A pass over the columns holds the sums of up to kMaxTiles tiles.
  StripOutput output;

  __device__ int first_pair() const { return blockIdx.z * block_pairs; }
  __device__ int end_pair() const { return min(first_pair() + block_pairs, weights.rows / 2); }
  __device__ int pairs_from(int pair) const { return min(pass_pairs, end_pair() - pair); }
  __device__ int first_k_tile(int split) const {
    return part_tiles > 0 && split < gridDim.y ? split * part_tiles : k_tiles * split / gridDim.y;
  }

  __device__ int input_bytes(int panels) const { return panels * output.tile_rows * 128; }
#if YOKE_WGMMA
  // A K tile of this block's inputs, as a SharedTile<kRows>. Rows past the tile's keep what they held.
  template <int kRows, int kPanels>
  __device__ void fetch_inputs(uint4* tile, int k_tile, Barrier& landed) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      tma_load<false>(tile + panel * kRows * 8, input_map, output.first_row(), k_tile * kPanels + panel, landed);
      if (output.tile_rows == kRows) break;  // Then one copy brings all panels.
    }
  }
#endif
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
  // TMA takes several times as long over a row that does not exist as over one that does, so the rows are spread evenly
  // and tiles are not filled up. A cluster's blocks each fetch whole groups of eight.
  const int row_tiles = ceil_div(input.count, plan.tile_rows);
  const int tile_rows = round_up(ceil_div(input.count, row_tiles), kernel.cluster > 1 ? 8 * kernel.cluster : 1);
  const int copy_input_panels = tile_rows == plan.tile_rows ? kernel.copy_input_panels : 1;
  const int k_tile_columns = kernel.k_tile_panels * 128 * 8 / bits_of(weights.format);
  // The last panel of an int4 row may run on into the next row, or the slack, and meets inputs of zero.
  BatchedWork work{
      .weight_map = make_tensor_map(
          weights.values,
          {{{pairs, row_bytes, kernel.copy_pairs}, {panels, 128, kernel.k_tile_panels}, {2, pairs * row_bytes, 2}}}),
      .input_map =
          make_tensor_map(input.data, {{{input.count, std::size_t{2} * input.stride, tile_rows / kernel.cluster},
                                        {weights.columns * input_bits / 8 / 128, 128, copy_input_panels},
                                        {1, 128, 1}}}),
      .weights = weights,
      .input_scales = input_scales,
      .k_tiles = ceil_div(panels, kernel.k_tile_panels),
      .part_tiles = plan.cut / k_tile_columns,
      .block_pairs = plan.block_width / 2,
      .pass_pairs = plan.tile_width / 2,
      .output = StripOutput::of(projection, tile_rows)};
  if (projection.has_parts()) work.output.bias = nullptr;  // It comes before the parts.
  const dim3 grid(row_tiles, plan.splits, round_up(ceil_div(weights.rows, plan.block_width), kernel.cluster));
  start_clusters(launch, kernel.function, grid, dim3(1, 1, kernel.cluster), kernel.threads, kernel.shared_bytes, work);
}

}  // namespace yoke::cuda
