#include "runtime/backend/cuda/attender.h"

#include <algorithm>
#include <numbers>

namespace yoke::cuda {
namespace {

void attend_tiles(Stream& stream, const AttentionArgs& args, List<SpanPart> tiles) {
  const bool wgmma = stream.features().wgmma;
  const int widest =
      wgmma ? (args.invariant ? kMaxInvariantPrefillDim : kMaxHeadDim) : (args.invariant ? 0 : kMaxPortablePrefillDim);
  if (args.fp8_cache || args.heads.head_dim > widest)
    return attend_grouped(stream.launch(), args, {tiles.first, tiles.count, kPrefillTileRows});
  (wgmma ? attend_prefill_wgmma : attend_prefill)(stream.launch(), args, tiles.first, tiles.count);
}

}  // namespace

Attender::Attender(Stream& stream, Projector& projector, const LocalShape& shape, const HeadLayout& heads)
    : stream_(stream),
      projector_(projector),
      dtype_(shape.dtype),
      fp8_cache_(shape.kv_dtype == DType::fp8),
      shape_(shape, heads, stream),
      queries_(stream.allocate_zeroed(head_bytes(shape, heads))),
      gates_(stream.allocate_zeroed(shape.gated_queries ? head_bytes(shape, heads) : 0)),
      output_(stream.allocate_zeroed(head_bytes(shape, heads))) {
  const std::size_t decode_blocks =
      std::size_t{1} * most_decode_parts(shape_, shape.limits.sequences) * decode_blocks_per_part(heads);
  const std::size_t grouped_blocks =
      std::size_t{1} * most_split_parts(shape_) * grouped_blocks_per_part(heads, shape_.short_rows);
  partials_ = allocate_device(
      std::max(decode_blocks * decode_partial_bytes(heads), grouped_blocks * grouped_partial_bytes(heads)));
  arrivals_ = stream.allocate_zeroed(std::max(decode_blocks, grouped_blocks) * sizeof(unsigned));
}

Tensor Attender::tensor(const DeviceMemory& memory, int rows) const {
  return {
      .data = memory.get(), .dtype = dtype_, .rows = rows, .columns = shape_.heads.query_heads * shape_.heads.head_dim};
}

Queries Attender::project_qkv(const DeviceMatrix& weights, const ProjectionInput& input, const Rotary& rotary,
                              KvCache cache, const StepView& step) {
  const Queries queries{tensor(queries_, input.rows.count), rotary.gated ? tensor(gates_, input.rows.count) : Tensor{}};
  projector_.project_qkv(weights, input,
                         {.rows = step.paging(cache.window).rows,
                          .heads = shape_.heads,
                          .frequencies = rotary.frequencies,
                          .rotated = rotary.rotated,
                          .scale = rotary.scale,
                          .query_norm = rotary.query_norm,
                          .key_norm = rotary.key_norm,
                          .epsilon = rotary.epsilon,
                          .value_norm = rotary.value_norm,
                          .queries = rows_of(queries.values),
                          .gates = rows_of(queries.gates),
                          .cache = cache.data,
                          .fp8_cache = fp8_cache_});
  return queries;
}

Tensor Attender::attend(const Queries& queries, KvCache cache, const Softmax& softmax, const StepView& step) {
  const Tensor output = tensor(output_, queries.values.rows);
  const AttentionArgs args{.heads = shape_.heads,
                           .cache = cache.data,
                           .fp8_cache = fp8_cache_,
                           .pages = step.pages,
                           .window = cache.window,
                           .queries = rows_of(queries.values),
                           .output = rows_of(output),
                           .score_scale = std::numbers::log2e_v<float> * softmax.scale,
                           .sinks = softmax.sinks,
                           .invariant = shape_.invariant};
  const Paging& work = step.paging(cache.window);
  auto* partials = static_cast<float*>(partials_.get());
  auto* arrivals = static_cast<unsigned*>(arrivals_.get());
  if (has_tuned_attention(shape_.heads)) {
    const auto& [rows, warps, decodes, shorts, tiles] = work;
    const auto attend_decodes = shape_.decodes == Decodes::streams ? attend_streams : attend_decode;
    if (decodes.count > 0)
      attend_decodes(stream_.launch(), args, {decodes.first, decodes.count, warps, partials, arrivals});
    if (shorts.count > 0)
      attend_grouped(stream_.launch(), args, {shorts.first, shorts.count, shape_.short_rows, partials, arrivals});
    if (tiles.count > 0) attend_tiles(stream_, args, tiles);
  } else {
    attend_any_size(stream_.launch(), args, work.rows);
  }
  if (queries.gates.data != nullptr) apply_output_gates(stream_.launch(), args.output, rows_of(queries.gates));
  return output;
}

}  // namespace yoke::cuda
