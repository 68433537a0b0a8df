// The cost models are fitted to timings on an H200.
#include "kernels/cuda/projection/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace yoke::cuda {
namespace {

using Kernel = ProjectionPlan::Kernel;

constexpr int kMostSkinnyRows = 8;
// With more rows it pays to expand the weights to 16 bits first.
constexpr int kMostUnexpandedRows = 512;

struct Problem {
  WeightShape weights;
  int rows;
  EpilogueKind kind;
  int multiprocessors;
  bool may_split = kind != EpilogueKind::float32;  // Nothing sums splits into float32.
  int cut = 0;

  [[nodiscard]] bool has_parts() const { return weights.has_parts(cut); }
  // As many as the scratch holds.
  [[nodiscard]] int most_splits() const {
    if (!may_split) return 0;
    return static_cast<int>(kPartialSumBytes / sizeof(float) / rows / padded_width(weights.rows));
  }
};

int power_of_two_from(int value) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(value))); }

int short_tile_rows(const Problem& problem, int most) { return std::clamp(power_of_two_from(problem.rows), 16, most); }

struct CostedPlan {
  ProjectionPlan plan{};
  double cost = INFINITY;
};

// The plan of least cost(plan, passes, K tiles of a pass) that gives no multiprocessor two blocks.
template <class Cost>
CostedPlan plan_one_wave(const Problem& problem, Kernel kernel, int tile_rows, Cost cost) {
  const int k_tiles = ceil_div(problem.weights.columns, kTileK);
  const int tiles = kernel == Kernel::quantized_large ? kQuantizedLargeTiles : kMaxTiles;
  const int cluster = kernel == Kernel::quantized_large ? kLargeCluster : 1;
  const int clusters = std::max(problem.multiprocessors / cluster / ceil_div(problem.rows, tile_rows), 1);
  const int waves = ceil_div(cluster * ceil_div(problem.rows, tile_rows), problem.multiprocessors);
  CostedPlan best{};
  const int most = std::max(std::min({problem.most_splits(), k_tiles, clusters}), 1);
  for (int splits = 1; splits <= most; ++splits) {
    if (problem.cut > 0 && splits > 1 && splits != ceil_div(problem.weights.columns, problem.cut)) continue;
    const int all = round_up(ceil_div(problem.weights.rows, clusters / splits * cluster), kWeightRowAlignment);
    const int width = round_up(ceil_div(all, ceil_div(all, 2 * tiles * kTilePairs)), kWeightRowAlignment);
    const ProjectionPlan plan{.kernel = kernel,
                              .tile_rows = tile_rows,
                              .tile_width = width,
                              .block_width = all,
                              .splits = splits,
                              .cut = problem.cut};
    if (const double charged = waves * cost(plan, ceil_div(all, width), ceil_div(k_tiles, splits)); charged < best.cost)
      best = {plan, charged};
  }
  return best;
}

// In the bytes that a multiprocessor moves. A kernel more is worth some, and a partial sum counts several times, as
// nothing overlaps with it.
ProjectionPlan plan_batched(const Problem& problem) {
  const auto cost = [&](const ProjectionPlan& plan, int passes, int k_tiles) {
    constexpr double kFinishBytes = 16 << 10, kBytesForASum = 24;
    const double streamed = 2.0 * kTileK * k_tiles * (plan.block_width + passes * problem.rows);
    return streamed + (plan.splits > 1 ? kFinishBytes + kBytesForASum * plan.block_width * problem.rows : 0);
  };
  return plan_one_wave(problem, Kernel::batched, short_tile_rows(problem, 64), cost).plan;
}

// In cycles. Too few warpgroups cannot keep a multiprocessor busy.
CostedPlan plan_quantized_batched(const Problem& problem) {
  const auto cost = [&](const ProjectionPlan& plan, int passes, int k_tiles) {
    constexpr double kExpanding = 400, kFewestTiles = 2.5, kSumsInACycle = 3, kBatchOfSplits = 1500;
    const double tiles = std::max<double>(ceil_div(plan.tile_width, 2 * kTilePairs), kFewestTiles);
    const double multiplying = passes * k_tiles * tiles * (kExpanding + 8 * plan.tile_rows);
    const double summing = plan.block_width * std::min(problem.rows, plan.tile_rows) / kSumsInACycle +
                           ceil_div(plan.splits, 4) * kBatchOfSplits;
    return multiplying + (plan.splits > 1 ? summing : 0);
  };
  return plan_one_wave(problem, Kernel::quantized_batched, short_tile_rows(problem, problem.has_parts() ? 64 : 128),
                       cost);
}

// In cycles. A narrower tile is no quicker.
CostedPlan plan_quantized_large(const Problem& problem) {
  const auto cost = [&](const ProjectionPlan& plan, int passes, int k_tiles) {
    constexpr double kMultiplyingARow = 16, kStoringARow = 16, kSumsInACycle = 3;
    const double summing = plan.splits > 1 ? plan.block_width / kSumsInACycle : 0;
    return plan.tile_rows * (passes * (k_tiles * kMultiplyingARow + kStoringARow) + summing);
  };
  return plan_one_wave(problem, Kernel::quantized_large, quantized_large_rows(problem.has_parts()), cost);
}

// One chain of MMAs through all of K would take longer than reading so few bytes, unless the matrix is as wide as a
// gate's. Cuts cost a long prompt about an eighth.
ProjectionPlan plan_with_cuts(Problem problem) {
  constexpr int kMostSkinnyColumns = 32768;  // Its shared memory holds a strip's scales.
  // A split of one K tile would spend more on its partial sums than on its weights.
  const int parts = problem.weights.columns <= kMaxParts * kTileK ? kMaxParts / 2 : kMaxParts;
  problem.cut = round_up(ceil_div(problem.weights.columns, problem.kind == EpilogueKind::gated ? 1 : parts), kTileK);
  problem.may_split = problem.kind != EpilogueKind::float32;
  if (problem.rows <= kMostSkinnyRows && problem.weights.columns <= kMostSkinnyColumns)
    return {.kernel = Kernel::cut_skinny, .rotates = true, .cut = problem.cut};
  const CostedPlan batched = plan_quantized_batched(problem);
  const CostedPlan large = problem.rows > batched.plan.tile_rows ? plan_quantized_large(problem) : CostedPlan{};
  return large.cost < batched.cost ? large.plan : batched.plan;
}

bool suits_quantized_batched(const WeightShape& weights) {
  return weights.format == WeightFormat::int4 || (weights.format == WeightFormat::fp8 && weights.group_shift >= 6);
}

// Splits K until the card is full, while each block keeps enough work to pay for its partial sums.
ProjectionPlan plan_int4_tiled(const Problem& problem) {
  const int tile_rows = problem.rows <= 32 ? 32 : 64;
  const int tiles = ceil_div(problem.weights.rows, kTiledWidth) * ceil_div(problem.rows, tile_rows);
  const int splits = std::min({kTiledResidentBlocks * problem.multiprocessors / tiles, problem.most_splits(),
                               problem.weights.columns / (4 * kTiledColumns)});
  return {.kernel = Kernel::int4_tiled, .tile_rows = tile_rows, .splits = std::max(splits, 1)};
}

int large_tiles(const Problem& problem, const ProjectionPlan& plan) {
  const int weight_tiles = round_up(ceil_div(problem.weights.rows, plan.tile_width), large_cluster(plan.tile_width));
  return ceil_div(problem.rows, plan.tile_rows) * weight_tiles * plan.splits;
}

// In cycles of one multiprocessor. A share of the fetching never overlaps, which favours wide tiles.
double large_cycles(const Problem& problem, const ProjectionPlan& plan) {
  constexpr double kFetchedBytes = 45, kStoredBytes = 16, kMemoryBytes = 2500, kSummedBytes = 1500;  // In a cycle.
  constexpr double kFetchShare = 0.05, kExtraKernel = 3000;
  const WeightShape& weights = problem.weights;
  const int cluster = large_cluster(plan.tile_width);
  const int waves = ceil_div(large_tiles(problem, plan) / cluster, std::max(problem.multiprocessors / cluster, 1));
  const double stages = waves * ceil_div(weights.columns / kPanel, plan.splits);
  const double fetching = stages * (plan.tile_width + plan.tile_rows) * 2 * kPanel / kFetchedBytes;
  const double longest = std::max({2 * stages * plan.tile_rows / kBandRows * plan.tile_width, fetching,
                                   2.0 * weights.rows * weights.columns / kMemoryBytes});
  const double storing = (plan.splits > 1 ? 4.0 : 2.0) * waves * plan.tile_rows * plan.tile_width / kStoredBytes;
  const double summing = kExtraKernel + 4.0 * plan.splits * problem.rows * weights.rows / kSummedBytes;
  return longest + kFetchShare * fetching + storing + (plan.splits > 1 ? summing : 0);
}

ProjectionPlan plan_large(const Problem& problem) {
  constexpr int kLeastPanels = 4, kMaxSplits = 8;
  const int most = std::min({problem.most_splits(), problem.weights.columns / kPanel / kLeastPanels, kMaxSplits});
  ProjectionPlan best{};
  double least = INFINITY;
  // Shorter tiles can fill the last wave. With few rows, splits and cuBLASLt do that better.
  const bool may_be_short = !problem.may_split || problem.rows > 2 * kMaxBands * kBandRows;
  for (int bands = kMaxBands; bands >= (may_be_short ? 2 : kMaxBands); --bands) {
    const int row_tiles = ceil_div(problem.rows, bands * kBandRows);
    const int tile_rows = std::max(ceil_div(problem.rows, row_tiles * kBandRows), 2) * kBandRows;
    for (const int width : kLargeWidths) {
      for (int splits = 1; splits <= std::max(most, 1); ++splits) {
        const ProjectionPlan plan{
            .kernel = Kernel::large, .tile_rows = tile_rows, .tile_width = width, .splits = splits};
        if (const double cycles = large_cycles(problem, plan); cycles < least) least = cycles, best = plan;
      }
    }
  }
  return best;
}

// cuBLASLt has smaller tiles, with which it fills the card without splitting. Splits win only where they are long and
// the weights' bytes are the cost.
bool beats_blas(const Problem& problem, const ProjectionPlan& large) {
  constexpr int kLongSplit = 3072;
  if (problem.kind == EpilogueKind::float32) return false;
  if (large.splits > 1) return problem.rows <= 128 && problem.weights.columns / large.splits >= kLongSplit;
  return problem.kind == EpilogueKind::gated || 4 * large_tiles(problem, large) >= 3 * problem.multiprocessors;
}

}  // namespace

ProjectionPlan plan_projection(const WeightShape& weights, int rows, EpilogueKind kind, const Card& card) {
  constexpr ProjectionPlan kBlas{.kernel = Kernel::blas};
  const Problem problem{.weights = weights, .rows = rows, .kind = kind, .multiprocessors = card.multiprocessors};
  const bool dense = weights.format == WeightFormat::dense;
  if (rows <= (dense && !card.wgmma ? 16 : kMostSkinnyRows))
    return {.kernel = Kernel::skinny, .tile_rows = power_of_two_from(rows), .rotates = true};
  if (weights.format == WeightFormat::fp8 && weights.has_row_scales() && card.fp8_mma) {
    // To the kernels' loads and MMAs, two FP8 columns are like one of 16 bits.
    Problem halved = problem;
    halved.weights.columns /= 2;
    ProjectionPlan plan = rows <= 64 ? plan_batched(halved) : plan_large(halved);
    plan.quantizes_input = true;
    return plan;
  }
  if (card.wgmma && weights.format == WeightFormat::int4 && rows > 128) return plan_quantized_large(problem).plan;
  if (!dense) {
    if (card.wgmma)
      return rows <= kMostUnexpandedRows && suits_quantized_batched(weights) ? plan_quantized_batched(problem).plan
                                                                             : kBlas;
    return weights.format == WeightFormat::int4 && rows <= 128 ? plan_int4_tiled(problem) : kBlas;
  }
  if (!card.wgmma) return kBlas;
  if (rows <= 64) return plan_batched(problem);
  const ProjectionPlan large = plan_large(problem);
  return beats_blas(problem, large) ? large : kBlas;
}

// Hopper's kernels all add a row's columns in one chain of steps of 16, whatever their tiles, as long as K is
// split only at cuts. Any other matrix keeps to one kernel.
ProjectionPlan plan_invariant_projection(const WeightShape& weights, int rows, EpilogueKind kind, const Card& card) {
  const Problem problem{
      .weights = weights, .rows = rows, .kind = kind, .multiprocessors = card.multiprocessors, .may_split = false};
  const bool dense = weights.format == WeightFormat::dense;
  if (card.wgmma && dense) {
    constexpr int kWidestBatched = 192;
    // The batched kernel's smaller tiles fill the card with a matrix of few outputs.
    const ProjectionPlan batched = plan_batched(problem);
    return rows <= 64 || batched.block_width <= kWidestBatched ? batched : plan_large(problem);
  }
  if (card.wgmma && suits_quantized_batched(weights)) return plan_with_cuts(problem);
  if (weights.format == WeightFormat::int4) return plan_int4_tiled(problem);
  return {.kernel = Kernel::skinny, .tile_rows = dense ? 16 : kMostSkinnyRows};
}

ProjectionPlan plan_invariant_router(const WeightShape& weights, int rows, const Card& card) {
  if (!card.wgmma || weights.format != WeightFormat::dense)
    return plan_invariant_projection(weights, rows, EpilogueKind::float32, card);
  const int splits = std::min(ceil_div(weights.columns, kTileK), kRouterSplits);
  ProjectionPlan plan = plan_batched({.weights = weights,
                                      .rows = rows,
                                      .kind = EpilogueKind::float32,
                                      .multiprocessors = std::max(card.multiprocessors / splits, 1)});
  plan.splits = splits;
  return plan;
}

}  // namespace yoke::cuda
