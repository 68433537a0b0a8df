#include "runtime/backend/cuda/matrix_loader.h"

#include <algorithm>
#include <span>

#include "kernels/cuda/fill.h"
#include "kernels/cuda/projection/quantized.h"
#include "runtime/backend/cuda/row_upload.h"

namespace yoke::cuda {
namespace {

std::vector<std::int32_t> column_map(const MatrixSource& part) {
  const auto* int4 = std::get_if<Int4Source>(&part.values);
  std::vector<std::int32_t> map = int4 != nullptr ? int4->input_of_column : std::vector<std::int32_t>{};
  if (!map.empty()) map.resize(padded_width(int4->stored_columns), -1);
  return map;
}

bool can_stack(const MatrixSource& first, const MatrixSource& second) {
  return first.shape.format == second.shape.format && layout_of(first).group_shift == layout_of(second).group_shift &&
         column_map(first) == column_map(second);
}

int padded_rows(const MatrixSource& part) { return round_up(part.shape.rows, kWeightRowAlignment); }

// One allocation holds the values, the groups and the column map, which spares the allocator's rounding.
void add_block(DeviceMatrix& matrix, std::span<MatrixSource> parts, const std::uint16_t* bias, Stream& stream,
               UploadPool& pool) {
  Weights weights{layout_of(parts[0])};
  weights.rows = 0;
  for (const MatrixSource& part : parts) weights.rows += padded_rows(part);
  const bool quantized = weights.format != WeightFormat::dense;
  const std::vector<std::int32_t> host_map = column_map(parts[0]);
  const std::size_t value_bytes = weights.rows * weights.row_bytes();
  const std::size_t group_words = quantized ? static_cast<std::size_t>(weights.rows) * weights.group_count() : 0;
  const std::size_t bytes = value_bytes + 4 * (group_words + host_map.size()) + (quantized ? kInt4SlackBytes : 0);
  auto* values = static_cast<std::byte*>(matrix.memory.emplace_back(stream.allocate_zeroed(bytes)).get());
  auto* groups = reinterpret_cast<std::uint32_t*>(values + value_bytes);
  auto* map = host_map.empty() ? nullptr : reinterpret_cast<std::int32_t*>(groups + group_words);
  if (map != nullptr) stream.copy(map, host_map.data(), 4 * host_map.size());
  weights.values = values;
  weights.groups = quantized ? groups : nullptr;
  weights.bias = bias != nullptr ? bias + matrix.outputs : nullptr;
  const WeightBlock& block = matrix.blocks.emplace_back(WeightBlock{weights, map, matrix.outputs});

  for (MatrixSource& part : parts) {
    const Weights rows = weights.slice(matrix.outputs - block.first_output, padded_rows(part));
    matrix.part_outputs.push_back(matrix.outputs);
    matrix.outputs += rows.rows;
    upload_rows(pool, std::move(part), rows);
  }
}

const std::uint16_t* add_bias(DeviceMatrix& matrix, std::span<const MatrixSource> parts, UploadPool& pool) {
  if (std::ranges::all_of(parts, [](const MatrixSource& part) { return part.bias.empty(); })) return nullptr;
  std::vector<float> padded;
  for (const MatrixSource& part : parts) {
    const std::size_t end = padded.size() + padded_rows(part);
    padded.insert(padded.end(), part.bias.begin(), part.bias.end());
    padded.resize(end);
  }
  const auto count = static_cast<int>(padded.size());
  void* values = matrix.memory.emplace_back(allocate_device(count * sizeof(std::uint16_t))).get();
  pool.add([=](const UploadPool::Lane& lane) {
    std::ranges::copy(std::as_bytes(std::span(padded)), lane.staging);
    convert_rows(lane.launch, lane.staging, DType::float32, count, {values, 1, count});
  });
  return static_cast<const std::uint16_t*>(values);
}

struct ExpertPiece {
  MatrixSource* source;
  int expert;
  ExpertPart part;
};

// The pieces have passed check_limits(): they share a format, and have no column map.
ExpertMatrix add_expert_matrix(DeviceExperts& owner, const std::vector<ExpertPiece>& pieces, int experts, int rows,
                               int columns, Stream& stream, UploadPool& pool) {
  const MatrixShape like = pieces.empty() ? MatrixShape{} : pieces[0].source->shape;
  ExpertMatrix matrix{ExpertLayout::of(like.format, like.group_size, rows, columns)};
  std::vector<float> bias;
  for (const auto& [source, expert, part] : pieces) {
    if (!source->bias.empty()) bias.resize(static_cast<std::size_t>(experts) * matrix.rows());
    for (int row = 0; row < std::ssize(source->bias); ++row)
      bias[expert * matrix.rows() + stored_row(part, row)] = source->bias[row];
  }
  const std::size_t tile_bytes = experts * matrix.bytes(), bias_bytes = sizeof(float) * bias.size();
  matrix.tiles =
      static_cast<std::byte*>(owner.memory.emplace_back(stream.allocate_zeroed(tile_bytes + bias_bytes)).get());
  if (!bias.empty()) {
    stream.copy(matrix.tiles + tile_bytes, bias.data(), bias_bytes);
    matrix.bias = reinterpret_cast<const float*>(matrix.tiles + tile_bytes);
  }
  for (const ExpertPiece& piece : pieces) {
    upload_rows(pool, std::move(*piece.source), [=](const Launch& launch, const Weights& batch, int first_row) {
      pack_expert_rows(launch, batch, columns, matrix, piece.expert, piece.part, first_row);
    });
  }
  return matrix;
}

}  // namespace

void fill_matrix(DeviceMatrix& matrix, std::vector<MatrixSource> parts, Stream& stream, UploadPool& pool) {
  matrix.input_edges = parts.at(0).input_edges;
  const std::uint16_t* bias = add_bias(matrix, parts, pool);
  for (auto first = parts.begin(); first != parts.end();) {
    const auto last =
        std::find_if(first, parts.end(), [&](const MatrixSource& part) { return !can_stack(*first, part); });
    add_block(matrix, {first, last}, bias, stream, pool);
    first = last;
  }
}

void fill_experts(DeviceExperts& experts, std::vector<ExpertSource> sources, const LocalShape& shape, Stream& stream,
                  UploadPool& pool) {
  const auto held = static_cast<int>(sources.size());
  std::vector<ExpertPiece> gate_up, down;
  for (int expert = 0; expert < held; ++expert) {
    gate_up.push_back({&sources[expert].gate, expert, ExpertPart::gate});
    gate_up.push_back({&sources[expert].up, expert, ExpertPart::up});
    down.push_back({&sources[expert].down, expert, ExpertPart::down});
  }
  experts.gate_up = add_expert_matrix(experts, gate_up, held, 2 * shape.experts.ffn, shape.hidden, stream, pool);
  experts.down =
      add_expert_matrix(experts, down, held, shape.update_columns(), shape.expert_down_inputs(), stream, pool);
}

}  // namespace yoke::cuda
