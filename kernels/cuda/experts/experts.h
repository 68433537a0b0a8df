#pragma once
// A mixture of experts. Assignment a = token * per_token + i is a token's visit to its i-th best expert. No sum
// depends on the other tokens of a step, or on the order in which threads arrive.
#include "kernels/activation.h"
#include "kernels/cuda/experts/plan.h"
#include "kernels/cuda/norm/norm.h"
#include "kernels/cuda/projection/projection.h"

namespace yoke::cuda {

struct ExpertMatrix : ExpertLayout {
  std::byte* tiles;
  const float* bias;  // [experts, rows()] by stored_row(), or null
};

// Stores `rows`, which begin at `first_row` of one expert's matrix and have `columns` before their padding.
void pack_expert_rows(const Launch& launch, const Weights& rows, int columns, const ExpertMatrix& matrix, int expert,
                      ExpertPart part, int first_row);

struct Router {
  Splits logits;     // float32, even if there is one
  const void* bias;  // [experts], or null
  const RowInfo* rows;
  int experts;
  int per_token;
  bool renormalize;
  const float* scales;  // [experts], or null
  int first_held;       // This rank's experts.
  int held;
};

// Counters lie this many apart, each in a cache line of its own.
inline constexpr int kCounterStride = 32;

struct Assignments {
  int* counts;     // [held * kCounterStride]; zero between layers
  int* of_expert;  // [held, capacity], in no particular order
  int capacity;
  int* turns;      // [2]: tiles that each grouped projection has dealt out; zero between layers
  float* weights;  // [assignments]; zero for another rank's expert
};

struct ExpertArgs {
  Router router;
  Assignments assignments;
  ExpertMatrix gate_up, down;
  Activation activation;
  Rows input;    // [tokens, hidden]
  Rows gated;    // [assignments, ffn]
  Rows outputs;  // [assignments, hidden]
  Rows update;   // [tokens, hidden]: the result. These two have only the columns that `down` has rows for.
  unsigned long long* experts_read;  // NOLINT(google-runtime-int): grows by the experts that had a token.
  bool invariant;  // Streamed tokens get the bits of grouped ones. Only on Hopper, and with no deferred norm.
};

// For up to kMaxStreamedTokens, these two in order. `before` is the norm that the input awaits, and `after` the one
// that `update` begins.
void stream_gate_up(const Launch& launch, const ExpertArgs& args, const DeferredNorm& before);
void stream_down(const Launch& launch, const ExpertArgs& args, const DeferredNorm& after);

// For more tokens, these three in order.
void route(const Launch& launch, const ExpertArgs& args);
void project_grouped(const Launch& launch, const ExpertArgs& args, int tile_tokens, bool gated);
// If it `normalizes`, the update goes straight into the norm, and is not stored.
void combine_experts(const Launch& launch, const ExpertArgs& args, const NormArgs& norm, bool normalizes);

struct SharedOutput {
  Rows values;
  const float* gate;  // [hidden], or null: the values count sigmoid(gate . input) times.
  Rows input;
  DeferredNorm norm;  // That the input awaits.
};

void add_shared_expert(const Launch& launch, const SharedOutput& shared, Rows update);

}  // namespace yoke::cuda
