#include "runtime/backend/cuda/projector.h"

#include <algorithm>

#include "kernels/cuda/projection/quantized.h"

namespace yoke::cuda {
namespace {

// cuBLASLt takes a good part of a second over its first product, which this spends while the weights load.
std::unique_ptr<Blas> start_blas(const Device& device, DType dtype) {
  constexpr int kSize = 256;
  constexpr std::size_t kElements = std::size_t{kSize} * kSize;
  const Device::Scope scope(device);
  auto blas = std::make_unique<Blas>();
  const StreamHandle stream = make_stream();
  const DeviceMemory memory = allocate_device(2 * kElements * size_of(dtype));
  auto* operand = static_cast<std::uint16_t*>(memory.get());
  check(cudaMemsetAsync(operand, 0, kElements * size_of(dtype), stream.get()), "starting cuBLASLt");
  blas->project({stream.get(), dtype, 0, false}, {{.rows = kSize, .columns = kSize}, operand}, {operand, kSize, kSize},
                {operand + kElements, kSize, kSize}, false);
  check(cudaStreamSynchronize(stream.get()), "starting cuBLASLt");
  return blas;
}

Rows from_column(Rows rows, int column, bool wide) {
  rows.data = static_cast<std::byte*>(rows.data) + static_cast<std::size_t>(column) * (wide ? 4 : 2);
  return rows;
}

}  // namespace

Projector::Projector(const Device& device, Stream& stream, const LocalShape& shape, const BufferBytes& bytes)
    : stream_(stream),
      card_{.multiprocessors = stream.multiprocessors(),
            .wgmma = stream.features().wgmma,
            .fp8_mma = stream.features().wgmma && shape.dtype == DType::bfloat16},
      invariant_(is_invariant(shape)),
      max_rows_(shape.limits.rows),
      projected_(stream.allocate_zeroed(bytes.projected)),
      partial_sums_(allocate_device(bytes.partial_sums)),
      input_scales_(allocate_device(sizeof(float) * max_rows_)) {
  if (!invariant_) blas_ = std::async(std::launch::async, start_blas, std::cref(device), shape.dtype);
}

void Projector::admit(const DeviceMatrix& matrix) {
  for (const WeightBlock& block : matrix.blocks) {
    if (plan(block, 1, EpilogueKind::plain).cut > 0) put_in_lane_order(stream_.launch(), block.weights);
    // Invariant plans neither expand weights beforehand nor quantize inputs.
    const WeightFormat format = invariant_ ? WeightFormat::dense : block.weights.format;
    if (format != WeightFormat::dense && !dequantized_) dequantized_ = allocate_device(kDequantizedBytes);
    const std::size_t bytes = block.input_of_column != nullptr ? 2 : format == WeightFormat::fp8 ? 1 : 0;
    if (bytes * block.weights.columns <= prepared_row_bytes_) continue;
    prepared_row_bytes_ = bytes * block.weights.columns;
    prepared_ = allocate_device(max_rows_ * prepared_row_bytes_);
  }
}

ProjectionPlan Projector::plan(const WeightBlock& block, int rows, EpilogueKind kind) const {
  if (block.weights.rows == 0) return {};
  return (invariant_ ? plan_invariant_projection : plan_projection)(block.weights, rows, kind, card_);
}

// Returns the partial sums where the plan has splits, and otherwise the epilogue's output.
Splits Projector::start(const ProjectionPlan& plan, const WeightBlock& block, const ProjectionInput& input,
                        const Epilogue& epilogue, const DeferredNorm& after) {
  using Kernel = ProjectionPlan::Kernel;
  Projection projection{.plan = plan, .weights = block.weights, .input = input.rows, .epilogue = epilogue};
  if (block.weights.rows == 0) return {epilogue.output, 1};
  if (plan.splits > 1) {
    const Rows partial_sums{partial_sums_.get(), input.rows.count, padded_width(block.weights.rows)};
    projection.epilogue = {.kind = EpilogueKind::float32, .output = partial_sums};
  }
  if (block.input_of_column != nullptr) {
    projection.input = {prepared_.get(), input.rows.count, block.weights.columns};
    gather_columns(stream_.launch(), input.rows, block.input_of_column, projection.input);
  }
  if (plan.quantizes_input) {
    auto* scales = static_cast<float*>(input_scales_.get());
    quantize_rows(stream_.launch(), input.rows, block.weights.columns, prepared_.get(), scales);
    projection.input = {prepared_.get(), input.rows.count, block.weights.columns / 2};
    projection.input_scales = scales;
  }
  if (plan.kernel == Kernel::skinny) project_in_slabs(projection, input.norm, after);
  if (plan.kernel == Kernel::cut_skinny) project_cut_skinny(stream_.launch(), projection);
  if (plan.kernel == Kernel::batched) project_batched(stream_.launch(), projection);
  if (plan.kernel == Kernel::large) project_large(stream_.launch(), projection);
  if (plan.kernel == Kernel::quantized_batched) project_quantized_batched(stream_.launch(), projection);
  if (plan.kernel == Kernel::quantized_large) project_quantized_large(stream_.launch(), projection);
  if (plan.kernel == Kernel::int4_tiled) project_int4_tiled(stream_.launch(), projection);
  if (plan.kernel == Kernel::blas) project_with_blas(projection);
  return {projection.epilogue.output, plan.splits, invariant_};
}

// Only an invariant plan has more rows than the skinny kernel takes at once.
void Projector::project_in_slabs(Projection projection, const DeferredNorm& before, const DeferredNorm& after) {
  constexpr int kEndlessMultiprocessors = 1 << 20;
  const int slab = projection.plan.tile_rows;
  Rows &input = projection.input, &output = projection.epilogue.output;
  for (int left = input.count; left > 0; left -= slab) {
    Launch launch = stream_.launch();
    // Outputs for each multiprocessor set how many warps divide K, and both vary with the mesh.
    if (invariant_) launch.multiprocessors = kEndlessMultiprocessors;
    input.count = std::min(left, slab);
    project_skinny(launch, projection, before, after);
    input = input.slice(slab, 0);
    output = from_column(output, slab * output.stride, projection.epilogue.kind == EpilogueKind::float32);
  }
}

void Projector::project_with_blas(const Projection& projection) {
  const auto& [plan, weights, input, epilogue, input_scales] = projection;
  const bool wide = epilogue.kind == EpilogueKind::float32;
  Blas& blas = *blas_.get();
  if (weights.format == WeightFormat::dense)
    return blas.project(stream_.launch(), weights, input, epilogue.output, wide);
  constexpr int kTile = 256;
  const int slab = static_cast<int>(kDequantizedBytes / 2 / weights.columns) / kTile * kTile;
  for (int first = 0; first < weights.rows; first += slab) {
    Weights part = weights.slice(first, std::min(slab, weights.rows - first));
    dequantize(stream_.launch(), part, dequantized_.get());
    part.values = dequantized_.get();
    blas.project(stream_.launch(), part, input, from_column(epilogue.output, first, wide), wide);
  }
}

Splits Projector::project(const DeviceMatrix& matrix, const ProjectionInput& input, Rows output, bool may_split) {
  for (const WeightBlock& block : matrix.blocks) {
    const Epilogue plain{.kind = EpilogueKind::plain, .output = from_column(output, block.first_output, false)};
    const Splits splits = start(plan(block, output.count, plain.kind), block, input, plain);
    if (may_split && matrix.blocks.size() == 1) return splits;
    if (splits.count > 1) finish_splits(stream_.launch(), splits, block.weights.rows, plain.output);
  }
  return {output, 1};
}

Splits Projector::project_router(WeightBlock block, const ProjectionInput& input, Rows output) {
  block.weights.bias = nullptr;
  const ProjectionPlan planned = invariant_ ? plan_invariant_router(block.weights, output.count, card_)
                                            : plan(block, output.count, EpilogueKind::plain);
  return start(planned, block, input, {.kind = EpilogueKind::float32, .output = output});
}

void Projector::project_into_norm(const DeviceMatrix& matrix, Rows input, const DeferredNorm& norm, Rows normed) {
  const Epilogue plain{.kind = EpilogueKind::plain, .output = normed};
  start(plan(matrix.blocks[0], input.count, plain.kind), matrix.blocks[0], {input}, plain, norm);
}

void Projector::project_qkv(const DeviceMatrix& matrix, const ProjectionInput& input, const RopeArgs& rope) {
  const ProjectionPlan fused = plan(matrix.blocks[0], input.rows.count, EpilogueKind::rotated);
  if (matrix.blocks.size() == 1 && Epilogue::can_rotate(rope) && fused.fuses(EpilogueKind::rotated)) {
    start(fused, matrix.blocks[0], input, Epilogue::rotated(rope));
    return;
  }
  const Splits projected = project(matrix, input, {scratch(), input.rows.count, matrix.outputs}, true);
  apply_rope(stream_.launch(), projected, matrix.part_outputs.at(1), matrix.part_outputs.at(2), rope);
}

void Projector::project_gated(const DeviceMatrix& matrix, const ProjectionInput& input, Activation activation,
                              Rows output) {
  const ProjectionPlan fused = plan(matrix.blocks[0], input.rows.count, EpilogueKind::gated);
  if (matrix.blocks.size() == 1 && fused.fuses(EpilogueKind::gated) && activation.limit == 0 &&
      activation.up_offset == 0) {
    start(fused, matrix.blocks[0], input, Epilogue::gated(matrix.blocks[0].weights, activation, output));
    return;
  }
  const Splits projected = project(matrix, input, {scratch(), input.rows.count, matrix.outputs}, true);
  finish_splits(stream_.launch(), projected, matrix.part_outputs.at(1), output, activation);
}

void Projector::project_float32(const DeviceMatrix& matrix, const ProjectionInput& input, Rows output) {
  for (const WeightBlock& block : matrix.blocks) {
    const Epilogue wide{.kind = EpilogueKind::float32, .output = from_column(output, block.first_output, true)};
    start(plan(block, output.count, wide.kind), block, input, wide);
  }
}

}  // namespace yoke::cuda
