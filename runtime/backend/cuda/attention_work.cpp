#include "runtime/backend/cuda/attention_work.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace yoke::cuda {
namespace {

std::int64_t total_context(const std::vector<SequenceSpan>& spans) {
  std::int64_t tokens = 0;
  for (const SequenceSpan& span : spans) tokens += span.context;
  return tokens;
}

// The most tokens of a part. One wave of parts is best, unless its longest would leave the card idle for long. Then
// the parts are as short as their number allows, and the shortest fill the gaps at the end.
int part_length(const std::vector<SequenceSpan>& sequences, const DecodeShape& shape) {
  constexpr double kMostImbalance = 1.4;
  const int longest = std::ranges::max(sequences, {}, &SequenceSpan::context).context;
  const auto parts_of = [&](int length) {
    std::int64_t parts = 0;
    for (const SequenceSpan& sequence : sequences) parts += ceil_div(sequence.context, length);
    return parts;
  };
  const auto shortest_for = [&](std::int64_t parts) {
    int too_short = 0, enough = longest;
    while (enough - too_short > 1) {
      const int middle = std::midpoint(too_short, enough);
      (parts_of(middle) > parts ? too_short : enough) = middle;
    }
    return enough;
  };
  if (std::ssize(sequences) <= shape.wanted_parts) {
    const int length = shortest_for(shape.wanted_parts);
    if (length <= kMostImbalance * static_cast<double>(parts_of(1)) / shape.wanted_parts) return length;
  }
  return shortest_for(shape.wanted_parts + std::ssize(sequences));
}

}  // namespace

AttentionShape::AttentionShape(const LocalShape& shape, const HeadLayout& heads, const Stream& stream)
    : heads(heads),
      multiprocessors(stream.multiprocessors()),
      short_rows(shape.limits.short_rows),
      invariant(is_invariant(shape)),
      decodes(invariant ? Decodes::grouped : Decodes::split) {
  if (invariant && stream.features().wgmma && shape.kv_dtype != DType::fp8 && heads.head_dim <= kMaxStreamsDim)
    decodes = Decodes::streams;
}

DecodeShape decode_shape(const AttentionShape& shape, int sequences) {
  if (shape.decodes == Decodes::grouped) return {};
  if (shape.decodes == Decodes::streams) {
    // Whole contexts have nothing to merge, and about half a wave of them keeps the memory busy.
    const int wave = kResidentStreamBlocks * shape.multiprocessors / decode_blocks_per_part(shape.heads);
    const int wanted = std::max(std::clamp(sequences, 4 * wave / 9, 7 * wave / 10), 1);
    return {.wanted_parts = wanted, .max_parts = sequences + (kInvariantStreams - 1) * std::min(sequences, wanted)};
  }
  const auto parts_in_a_wave = [&](int warps) {
    return std::max(1, kResidentDecodeWarps / warps * shape.multiprocessors / decode_blocks_per_part(shape.heads));
  };
  // Wide blocks leave few parts to merge. Narrow ones hide each other's start and end.
  const int team = decode_team(shape.heads.head_dim);
  int warps = round_up(3, team);
  for (const int wider : {round_up(6, team), 8}) warps = sequences <= parts_in_a_wave(wider) ? wider : warps;
  const int wave = parts_in_a_wave(warps);
  // A second wave that is nearly empty would leave the memory idle. Halves make nearly three full ones.
  const int wanted = sequences > wave && 2 * sequences < 3 * wave ? 2 * sequences : wave;
  return {warps, warps / team, wanted, wanted + sequences};
}

int most_decode_parts(const AttentionShape& shape, int sequences) {
  int most = 0;
  for (; sequences > 0; --sequences) most = std::max(most, decode_shape(shape, sequences).max_parts);
  return most;
}

std::vector<DecodePart> decode_parts(const StepPlan& plan, Decodes kernel, const DecodeShape& shape) {
  constexpr int kMaxSplits = 32;
  std::vector<SequenceSpan> sequences = plan.sequences;
  std::erase_if(sequences, [](const SequenceSpan& sequence) { return sequence.rows != 1; });
  if (sequences.empty() || kernel == Decodes::grouped) return {};
  const auto length = kernel == Decodes::split ? part_length(sequences, shape)
                                               : static_cast<int>(total_context(sequences) / shape.wanted_parts);
  const auto splits_of = [&](const SequenceSpan& sequence) {
    if (kernel == Decodes::streams)
      return sequence.context > length ? std::min<int>(ceil_div(sequence.context, kInvariantTokens), kInvariantStreams)
                                       : 1;
    return std::min(
        {ceil_div(sequence.context, length), ceil_div(sequence.context, shape.teams * kPageTokens), kMaxSplits});
  };
  std::vector<DecodePart> parts;
  for (const SequenceSpan& sequence : sequences) {
    const auto splits = static_cast<std::int16_t>(splits_of(sequence));
    for (std::int16_t split = 0; split < splits; ++split) {
      parts.push_back({sequence.first_row, sequence.context, sequence.first_page, split, splits});
    }
  }
  std::ranges::stable_sort(parts, std::greater{}, [](const DecodePart& part) { return part.context / part.splits; });
  return parts;
}

int most_split_parts(const AttentionShape& shape) {
  if (shape.short_rows == 1 && shape.decodes != Decodes::grouped) return 0;
  return 4 * shape.multiprocessors / grouped_blocks_per_part(shape.heads, shape.short_rows);
}

std::vector<SpanPart> short_parts(const StepPlan& plan, const AttentionShape& shape) {
  constexpr int kMaxSplits = 16, kLeastTokens = 128;  // One block merges all of a span's parts.
  std::vector<SequenceSpan> spans = plan.sequences;
  std::erase_if(spans, [&](const SequenceSpan& span) {
    return (span.rows == 1 && shape.decodes != Decodes::grouped) || span.rows > shape.short_rows;
  });
  std::ranges::stable_sort(spans, std::greater{}, &SequenceSpan::context);
  const std::int64_t tokens = total_context(spans);

  const int split_parts = most_split_parts(shape);
  std::vector<SpanPart> parts;
  for (const SequenceSpan& span : spans) {
    const auto share = static_cast<int>(std::int64_t{span.context} * split_parts / tokens);
    const int useful = std::min(ceil_div(span.context, kLeastTokens), kMaxSplits);
    auto splits = static_cast<std::int16_t>(std::clamp(share, 1, useful));
    if (shape.invariant)
      splits = useful > 1 && std::ssize(parts) + kInvariantStreams <= split_parts ? kInvariantStreams : 1;
    for (std::int16_t split = 0; split < splits; ++split) parts.push_back({span, split, splits});
  }
  return parts;
}

std::vector<SpanPart> prefill_tiles(const StepPlan& plan, int short_rows) {
  std::vector<SpanPart> tiles;
  for (const SequenceSpan& sequence : plan.sequences) {
    if (sequence.rows <= short_rows) continue;
    for (int first = 0; first < sequence.rows; first += kPrefillTileRows) {
      const int rows = std::min(kPrefillTileRows, sequence.rows - first);
      tiles.push_back(
          {{sequence.first_row + first, rows, sequence.context - sequence.rows + first + rows, sequence.first_page}});
    }
  }
  std::ranges::sort(tiles, std::greater{}, &SequenceSpan::context);
  return tiles;
}

}  // namespace yoke::cuda
