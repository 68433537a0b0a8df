#include "runtime/backend/cuda/sampler.h"

#include <algorithm>

namespace yoke::cuda {

Sampler::Sampler(const DeviceParts& parts, const LocalShape& shape, const BufferBytes& bytes)
    : parts_(parts),
      vocabulary_(shape.vocabulary),
      shard_(vocabulary_shard(shape.vocabulary, parts.tensor_ranks.size())),
      invariant_(is_invariant(shape)),
      logits_(parts.stream.allocate_zeroed(bytes.logits)),
      scratch_(parts.stream.allocate_zeroed(shape.limits.sequences * kSampleScratchBytes)),
      shard_samples_(
          parts.stream.allocate_zeroed(sizeof(ShardSample) * shape.limits.sequences * parts.tensor_ranks.size())),
      unedited_logits_(allocate_device(kMaxStepEdits * sizeof(float))),
      drawn_tokens_(parts.stream.allocate_zeroed(shape.limits.sequences * sizeof(std::int32_t))) {
  for (int rank = 0; shape.joins && rank <= parts.tensor_ranks.size(); ++rank)
    edges_.push_back(2 * std::min(rank * shard_, vocabulary_));
}

Rows Sampler::own_logits(const StepView& step) const {
  const int stride = round_up(shard_, kWeightRowAlignment);
  const std::size_t place = edges_.empty() ? parts_.tensor_ranks.rank() : parts_.tensor_ranks.size();
  const std::size_t before = place * step.requests * stride;
  return {.data = static_cast<float*>(logits_.get()) + before, .count = step.requests, .stride = stride};
}

void Sampler::sample(const StepView& step, MaskView masks) {
  const Rows own = own_logits(step);
  const bool joins = !edges_.empty();
  const int stride = joins ? round_up(vocabulary_, kWeightRowAlignment) : own.stride;
  const bool sharded = parts_.tensor_ranks.size() > 1 && !step.gathers_logits;
  const SampleArgs args{.header = step.header,
                        .requests = step.sample_requests,
                        .bucket = step.requests,
                        .logits = static_cast<float*>(logits_.get()),
                        .stride = stride,
                        .shard = joins ? vocabulary_ : shard_,
                        .vocabulary = vocabulary_,
                        .scratch = scratch_.get(),
                        .unedited = static_cast<float*>(unedited_logits_.get()),
                        .drawn_tokens = drawn_tokens(),
                        .shard_samples = sharded ? static_cast<ShardSample*>(shard_samples_.get()) : nullptr,
                        .rank = parts_.tensor_ranks.rank(),
                        .mask_of_request = masks.of_request,
                        .masks = masks.words,
                        .invariant = invariant_};
  if (joins) {
    parts_.collectives.join({own.data, own.count, 2 * own.stride}, edges_, {args.logits, own.count, 2 * stride});
  } else if (!sharded) {
    parts_.collectives.all_gather(args.logits, sizeof(float) * step.requests * stride);
  }
  cuda::sample(parts_.stream.launch(), args, parts_.stream.features().overlap);
  if (!sharded) return;
  parts_.collectives.all_gather(args.shard_samples, sizeof(ShardSample) * step.requests);
  merge_shard_samples(parts_.stream.launch(), args);
}

}  // namespace yoke::cuda
