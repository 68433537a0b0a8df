#pragma once
// Which part of a model each rank holds. Pure functions of the config.
#include <functional>

#include "kernels/step.h"
#include "runtime/backend/local_shape.h"
#include "runtime/model/config.h"

namespace yoke {

struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] int size() const { return end - begin; }
  // Of a run of blocks of `width` elements: those elements.
  [[nodiscard]] Range elements(int width) const { return {begin * width, end * width}; }
  // Of a run of elements: the blocks of `width` that hold them.
  [[nodiscard]] Range blocks(int width) const { return {begin / width, ceil_div(end, width)}; }
  bool operator==(const Range&) const = default;
};

struct Shard {
  int tensor_rank;
  int tensor_ranks;
  int stage;
  int stages;
  Range layers;
  Range query_heads;
  Range kv_heads;         // Those that its query heads read, so neighbouring ranks may overlap.
  Range window_kv_heads;  // The same in layers with a window.
  Range delta_value_heads;
  Range delta_key_heads;  // Those that its value heads read.
  Range ffn;              // Channels.
  Range experts;          // Either all of them, or all of their channels. May be empty.
  Range expert_ffn;
  Range outputs;     // Of the matrices that end a block: all, unless it joins().
  Range vocabulary;  // May be empty.
  Determinism deterministic;

  [[nodiscard]] bool first_stage() const { return stage == 0; }
  [[nodiscard]] bool last_stage() const { return stage == stages - 1; }
  // See joins.h.
  [[nodiscard]] bool joins() const { return deterministic == Determinism::ranks && tensor_ranks > 1; }
};

// The share of world rank `rank` among `ranks`, which form `stages` pipeline stages.
// Throws InputError, the same on every rank, if the model cannot be split that way.
Shard plan_shard(const ModelConfig& config, int rank, int ranks, int stages, Determinism mode = Determinism::run);

// Where each tensor rank's part of something begins.
Edges edges_of(const ModelConfig& config, const Shard& shard, const std::function<Range(const Shard&)>& part);

HeadLayout head_layout(const ModelConfig& config, const Shard& shard, bool windowed = false);
LocalShape local_shape(const ModelConfig& config, const Shard& shard, DType dtype, const StepLimits& limits);

}  // namespace yoke
