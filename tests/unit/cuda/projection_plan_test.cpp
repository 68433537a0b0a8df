#include "kernels/cuda/projection/plan.h"
#include "tests/support/catch.h"

namespace yoke::cuda {
namespace {

using Kernel = ProjectionPlan::Kernel;
constexpr Card kH200{.multiprocessors = 132, .wgmma = true, .fp8_mma = true};
constexpr Card kA100{.multiprocessors = 108, .wgmma = false};

TEST_CASE("a projection's kernel follows its format, its rows and the card") {
  const WeightShape dense{.format = WeightFormat::dense, .rows = 28672, .columns = 4096};
  const WeightShape int4{.format = WeightFormat::int4, .rows = 28672, .columns = 4096, .group_shift = 7};
  const auto kernel = [](const WeightShape& weights, int rows, const Card& card) {
    return plan_projection(weights, rows, EpilogueKind::gated, card).kernel;
  };
  CHECK(kernel(dense, 8, kH200) == Kernel::skinny);
  CHECK(kernel(dense, 9, kH200) == Kernel::batched);
  CHECK(kernel(dense, 2048, kH200) == Kernel::large);
  CHECK(kernel(dense, 16, kA100) == Kernel::skinny);
  CHECK(kernel(dense, 17, kA100) == Kernel::blas);
  CHECK(kernel(int4, 128, kH200) == Kernel::quantized_batched);
  CHECK(kernel(int4, 129, kH200) == Kernel::quantized_large);
  CHECK(kernel(int4, 64, kA100) == Kernel::int4_tiled);
  CHECK(kernel(int4, 129, kA100) == Kernel::blas);
}

TEST_CASE("every plan fits its card and its scratch") {
  const Card card = GENERATE(as<Card>{}, kH200, kA100, Card{.multiprocessors = 16, .wgmma = true});
  const WeightFormat format = GENERATE(WeightFormat::dense, WeightFormat::int4, WeightFormat::fp8);
  const EpilogueKind kind = GENERATE(EpilogueKind::plain, EpilogueKind::float32, EpilogueKind::gated);
  for (const auto& [outputs, inputs] : {std::pair{32, 128}, {4096, 14336}, {6144, 4096}, {128256, 4096}}) {
    for (const int rows : {1, 9, 33, 64, 65, 128, 300, 512, 1024, 8192}) {
      CAPTURE(outputs, inputs, rows);
      const ProjectionPlan plan = plan_projection({format, outputs, inputs, 7}, rows, kind, card);
      REQUIRE(plan.splits >= 1);
      if (plan.splits > 1) {
        CHECK(kind != EpilogueKind::float32);
        CHECK(sizeof(float) * plan.splits * rows * padded_width(outputs) <= kPartialSumBytes);
      }
      const bool is_quantized_large = plan.kernel == Kernel::quantized_large;
      const bool one_wave =
          plan.kernel == Kernel::batched || plan.kernel == Kernel::quantized_batched || is_quantized_large;
      if (one_wave || plan.kernel == Kernel::large) CHECK(card.wgmma);
      if (!one_wave) continue;
      CHECK(plan.tile_width <= 2 * (is_quantized_large ? kQuantizedLargeTiles : kMaxTiles) * kTilePairs);
      const int cluster = is_quantized_large ? kLargeCluster : 1, row_tiles = ceil_div(rows, plan.tile_rows);
      const int blocks = row_tiles * plan.splits * round_up(ceil_div(outputs, plan.block_width), cluster);
      CHECK(blocks <= std::max(card.multiprocessors, is_quantized_large ? row_tiles * cluster : 0));
    }
  }
}

TEST_CASE("an invariant plan keeps one order of adding at any count of rows and outputs") {
  const Card card = GENERATE(as<Card>{}, kH200, kA100);
  const WeightFormat format = GENERATE(WeightFormat::dense, WeightFormat::int4, WeightFormat::fp8, WeightFormat::mxfp4);
  const EpilogueKind kind = GENERATE(EpilogueKind::plain, EpilogueKind::float32, EpilogueKind::gated);
  // A rank's share of the outputs varies with the mesh.
  const auto plan_for = [&](int outputs, int rows) {
    const int group_shift = format == WeightFormat::fp8 ? kWholeRowShift : 5;
    return plan_invariant_projection({format, outputs, 14336, group_shift}, rows, kind, card);
  };
  // One kernel stands for all that add in its order.
  const auto order_of = [](const ProjectionPlan& plan) {
    if (plan.cut > 0) return Kernel::quantized_batched;
    return plan.kernel == Kernel::large ? Kernel::batched : plan.kernel;
  };
  const ProjectionPlan first = plan_for(4096, 1);
  for (const int outputs : {16, 1024, 4096, 28672}) {
    for (const int rows : {1, 9, 33, 64, 65, 128, 300, 513, 8192}) {
      const ProjectionPlan plan = plan_for(outputs, rows);
      CHECK(order_of(plan) == order_of(first));
      CHECK(plan.cut == first.cut);
      CHECK((plan.kernel != Kernel::blas && !plan.quantizes_input &&
             plan.rotates == (plan.kernel == Kernel::cut_skinny)));
      if (plan.kernel == Kernel::skinny) CHECK(plan.tile_rows == first.tile_rows);
      if (plan.cut > 0) {
        CHECK((plan.kernel == Kernel::cut_skinny || plan.kernel == Kernel::quantized_batched ||
               plan.kernel == Kernel::quantized_large));
        CHECK((plan.cut % kTileK == 0 && plan.cut * kMaxParts >= 14336));
      }
      if (plan.splits > 1) {
        CHECK((kind == EpilogueKind::plain && plan.cut * plan.splits == 14336));
        CHECK(sizeof(float) * plan.splits * rows * padded_width(outputs) <= kPartialSumBytes);
      }
    }
  }
}

TEST_CASE("a short K has fewer parts, and a gate-up matrix has one") {
  const auto plan_for = [](int columns, EpilogueKind kind) {
    return plan_invariant_projection({WeightFormat::int4, 4096, columns, 7}, 8, kind, kH200);
  };
  CHECK(plan_for(1024, EpilogueKind::plain).cut == 256);
  CHECK(plan_for(2048, EpilogueKind::plain).cut == 512);
  CHECK(plan_for(4096, EpilogueKind::plain).cut == 512);
  CHECK(plan_for(4096, EpilogueKind::gated).cut == 4096);
  CHECK(plan_for(4096, EpilogueKind::gated).kernel == Kernel::cut_skinny);
}

TEST_CASE("an invariant router keeps its kernel and its splits at any count of rows") {
  for (const int rows : {1, 9, 64, 65, 513, 65536}) {
    const ProjectionPlan plan = plan_invariant_router({WeightFormat::dense, 128, 2048}, rows, kH200);
    CHECK((plan.kernel == Kernel::batched && plan.splits == kRouterSplits));
    CHECK(plan_invariant_router({WeightFormat::int4, 128, 2048, 7}, rows, kH200).splits == 1);
  }
}

}  // namespace
}  // namespace yoke::cuda
