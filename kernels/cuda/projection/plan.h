#pragma once
// Which kernel runs a projection, and in what tiles. Pure, and free of CUDA.
#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/weight_format.h"

namespace yoke::cuda {

inline constexpr int kWeightRowAlignment = 16;
inline constexpr std::size_t kPartialSumBytes = std::size_t{32} << 20;
// Quantized weights are expanded this much at a time.
inline constexpr std::size_t kDequantizedBytes = std::size_t{128} << 20;

inline constexpr int kWholeRowShift = 30;

struct WeightShape {
  WeightFormat format;
  int rows;         // A multiple of kWeightRowAlignment.
  int columns;      // A multiple of kRowAlignment.
  int group_shift;  // Column c has the scale of group c >> group_shift.

  [[nodiscard]] constexpr bool has_row_scales() const { return group_shift == kWholeRowShift; }
  [[nodiscard]] constexpr int group_count() const { return ((columns - 1) >> group_shift) + 1; }
  [[nodiscard]] constexpr std::size_t row_bytes() const { return std::size_t{1} * columns * bits_of(format) / 8; }
  // Whether a plan's `cut` leaves more than one part.
  [[nodiscard]] constexpr bool has_parts(int cut) const { return cut > 0 && cut < columns; }
};

struct Card {
  int multiprocessors;
  bool wgmma;    // Hopper's warpgroup MMA, and TMA.
  bool fp8_mma;  // Its sums keep about 14 bits, which is enough only for bfloat16.
};

// What becomes of a projection's sums.
enum class EpilogueKind : std::uint8_t { plain, float32, gated, rotated };

// The batched kernels walk K in tiles of this many columns, or 128 bytes of codes. They hold the sums of up to
// kMaxTiles tiles of row pairs.
inline constexpr int kTileK = 256, kTilePairs = 32, kMaxTiles = 4;
// The large kernel's K tile. A band is the input rows of one MMA, and a tile has two to four.
inline constexpr int kPanel = 64, kBandRows = 64, kMaxBands = 4;
inline constexpr int kLargeWidths[] = {96, 112, 128, 144, 160, 192, 224};
// The sums of its widest tiles leave no registers for a warp that only fetches, so there the first warp does both.
constexpr bool has_producer_warp(int large_width) { return large_width <= 160; }
// Blocks of a large kernel that take the same inputs, and each fetch a part of them for all. That saves power, which
// is what limits their speed. It needs a producer warp.
inline constexpr int kLargeCluster = 2;
constexpr int large_cluster(int width) { return has_producer_warp(width) ? kLargeCluster : 1; }
// Of the large quantized kernel. Where K has several parts, half of its registers hold their total.
inline constexpr int kQuantizedLargeTiles = 2;
constexpr int quantized_large_rows(bool has_parts) { return has_parts ? 128 : 256; }
// Of the tiled int4 kernel.
inline constexpr int kTiledWidth = 128, kTiledColumns = 128, kTiledResidentBlocks = 2;

// Cuts divide K into up to this many parts, each of whole K tiles.
inline constexpr int kMaxParts = 8;
inline constexpr int kRouterSplits = 4;

struct ProjectionPlan {
  enum class Kernel : std::uint8_t {
    skinny,
    cut_skinny,
    batched,
    large,
    quantized_batched,
    quantized_large,
    int4_tiled,
    blas
  };
  Kernel kernel;
  int tile_rows = 0;             // Input rows that a block takes at a time.
  int tile_width = 0;            // Weight rows that it takes at a time.
  int block_width = 0;           // Weight rows that a batched block takes in all.
  int splits = 1;                // Blocks that share K. If several, they leave partial sums and apply no epilogue.
  bool quantizes_input = false;  // To FP8, for FP8 MMAs.
  bool rotates = false;          // Whether the kernel can apply RoPE.
  // If not 0, each part of this many columns is summed alone, and the parts are added to the bias in order. There is
  // one split, or one for each part. The codes lie as lane_order.cuh has it.
  int cut = 0;

  // Whether the kernel itself can apply the epilogue.
  [[nodiscard]] constexpr bool fuses(EpilogueKind kind) const {
    if (kind == EpilogueKind::rotated) return rotates;
    return splits == 1 && (kind != EpilogueKind::gated || kernel != Kernel::blas);
  }
};

ProjectionPlan plan_projection(const WeightShape& weights, int rows, EpilogueKind kind, const Card& card);

// Gives a row the same bits whatever `rows` is.
ProjectionPlan plan_invariant_projection(const WeightShape& weights, int rows, EpilogueKind kind, const Card& card);
// The same for a router, whose reader adds up the splits. It may have up to kRouterSplits, however many the rows.
ProjectionPlan plan_invariant_router(const WeightShape& weights, int rows, const Card& card);

}  // namespace yoke::cuda
