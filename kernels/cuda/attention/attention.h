#pragma once
// Causal attention over the paged cache of kernels/cuda/attention/rope.h.
#include <algorithm>
#include <cstddef>

#include "kernels/cuda/launch.h"
#include "kernels/step.h"

namespace yoke::cuda {

struct AttentionArgs {
  HeadLayout heads;
  const void* cache;
  bool fp8_cache;
  const std::int32_t* pages;  // The step's page tables.
  int window;                 // 0 is unlimited.
  Rows queries;
  Rows output;
  float score_scale;   // Gives scores in base 2.
  const float* sinks;  // [query_heads] logits with no value, or null
  bool invariant;      // See kInvariantStreams. The decode kernels ignore it.
};

constexpr bool has_tuned_attention(const HeadLayout& heads) {
  return heads.head_dim == 64 || heads.head_dim == 128 || heads.head_dim == 256 || heads.head_dim == 512;
}

// Any even head size up to kMaxHeadDim, slowly.
void attend_any_size(const Launch& launch, const AttentionArgs& args, const RowInfo* rows);

// One of the `splits` equal parts of the context of a sequence with one new row. A sequence's parts are neighbours.
struct DecodePart {
  std::int32_t row;
  std::int32_t context;
  std::int32_t first_page;
  std::int16_t split;
  std::int16_t splits;  // 0 in an unused entry.
};

// A block takes up to this many query heads of one KV head.
inline constexpr int kDecodeHeads = 8;

constexpr int decode_blocks_per_part(const HeadLayout& heads) {
  return heads.kv_heads * ceil_div(heads.group_size, kDecodeHeads);
}

// Scratch for each block of the launch.
constexpr std::size_t decode_partial_bytes(const HeadLayout& heads) {
  return sizeof(float) * kDecodeHeads * (heads.head_dim + 4);
}

// Warps that share a page, as one has registers for 128 elements of a head.
constexpr int decode_team(int head_dim) { return ceil_div(head_dim, 128); }

// Of decode attention, on one multiprocessor.
inline constexpr int kResidentDecodeWarps = 12;

struct DecodeWork {
  const DecodePart* parts;  // The first is in use.
  int count;
  int warps;  // In a block: whole teams, and up to 8.
  float* partials;
  unsigned* arrivals;  // One zero for each block.
};

void attend_decode(const Launch& launch, const AttentionArgs& args, const DecodeWork& work);

// The grouped kernel deals a context's tiles to streams in turn, takes the softmax of each, and merges them in order.
// With this many, whether one block takes them all or each has its own, a row's bits depend on its position alone.
inline constexpr std::int16_t kInvariantStreams = 8;

// Their tiles, for heads of up to kMaxStreamsDim.
inline constexpr int kInvariantTokens = 64, kMaxStreamsDim = 256;

// Decode attention with those bits, on Hopper and for a 16-bit cache. A context has one part, or one for each stream
// that can have a tile. It ignores `warps`.
void attend_streams(const Launch& launch, const AttentionArgs& args, const DecodeWork& work);
// On one multiprocessor.
inline constexpr int kResidentStreamBlocks = 4;

// Some rows of one sequence, with `context` ending at the last, against one of `splits` streams of that context.
// An unused entry has no rows.
struct SpanPart : SequenceSpan {
  std::int16_t split = 0;
  std::int16_t splits = 1;
};

// A block of the grouped kernel takes this many pairs of a row and a query head.
constexpr int grouped_queries(int head_dim) { return head_dim > 256 ? 32 : 64; }

constexpr int grouped_blocks_per_part(const HeadLayout& heads, int rows) {
  return heads.kv_heads *
         ceil_div(rows * std::min(heads.group_size, heads.query_heads), grouped_queries(heads.head_dim));
}

// Scratch for each block of a part that is split.
constexpr std::size_t grouped_partial_bytes(const HeadLayout& heads) {
  return sizeof(float) * grouped_queries(heads.head_dim) * (heads.head_dim + 4);
}

struct GroupedWork {
  const SpanPart* parts;  // Those that are split come first, a sequence's as neighbours. The first is in use.
  int count;
  int most_rows;  // Of a part.
  float* partials;
  unsigned* arrivals;
};

void attend_grouped(const Launch& launch, const AttentionArgs& args, const GroupedWork& work);

inline constexpr int kPrefillTileRows = 128;

// Tiles have up to kPrefillTileRows rows and are not split. Longest first. Neither kernel takes an FP8 cache.
// This one can be invariant for heads of up to kMaxInvariantPrefillDim.
inline constexpr int kMaxInvariantPrefillDim = 128;
void attend_prefill_wgmma(const Launch& launch, const AttentionArgs& args, const SpanPart* tiles, int count);
// For GPUs without WGMMA.
inline constexpr int kMaxPortablePrefillDim = 128;
void attend_prefill(const Launch& launch, const AttentionArgs& args, const SpanPart* tiles, int count);

// output *= sigmoid(gates)
void apply_output_gates(const Launch& launch, Rows output, Rows gates);

}  // namespace yoke::cuda
