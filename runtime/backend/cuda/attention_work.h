#pragma once
// Divides a step's attention among blocks.
#include <vector>

#include "kernels/cuda/attention/attention.h"
#include "runtime/backend/cuda/stream.h"
#include "runtime/backend/cuda_sizes.h"

namespace yoke::cuda {

// The kernel for spans of one row.
enum class Decodes : std::uint8_t { split, streams, grouped };

// What is fixed about the attention of one kind of layer.
struct AttentionShape {
  AttentionShape(const LocalShape& shape, const HeadLayout& heads, const Stream& stream);

  HeadLayout heads;
  int multiprocessors;
  int short_rows;
  bool invariant;  // Then every context is taken in kInvariantStreams.
  Decodes decodes;
};

// It depends on the number of sequences and not on their lengths, so that a graph can keep it.
struct DecodeShape {
  int warps;
  int teams;  // Each takes a page at a time.
  int wanted_parts;
  int max_parts;
};

DecodeShape decode_shape(const AttentionShape& shape, int sequences);
// For any number of sequences up to this.
int most_decode_parts(const AttentionShape& shape, int sequences);

// Contexts are cut into parts of about equal length, so that one long sequence among short ones delays no one.
// The longest parts come first.
std::vector<DecodePart> decode_parts(const StepPlan& plan, Decodes kernel, const DecodeShape& shape);

// The other spans of up to `short_rows` rows are cut likewise. Those that are cut have at most this many parts in all.
int most_split_parts(const AttentionShape& shape);
std::vector<SpanPart> short_parts(const StepPlan& plan, const AttentionShape& shape);

// Of the longer spans.
std::vector<SpanPart> prefill_tiles(const StepPlan& plan, int short_rows);

}  // namespace yoke::cuda
