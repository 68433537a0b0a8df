#pragma once
// The order in which an invariant kernel takes a context's tiles. See kInvariantStreams.
#include "kernels/cuda/attention/softmax.cuh"

namespace yoke::cuda {

// A tile is named by its first token, and `context` stands for none. A stream's place counts only the streams that have
// tiles.
template <int kTokens>
class Streams {
 public:
  __device__ Streams(int oldest, int context)
      : context_(context),
        skipped_(oldest / kTokens),
        count_(min(ceil_div(context, kTokens) - skipped_, kInvariantStreams)),
        wrapped_(max(skipped_ % kInvariantStreams + count_ - kInvariantStreams, 0)) {}

  __device__ int count() const { return count_; }

  __device__ int first_of(int place) const {
    if (place >= count_) return context_;
    return (skipped_ + place - wrapped_ + (place < wrapped_ ? count_ : 0)) * kTokens;
  }
  __device__ bool ends_stream(int tile) const { return tile + kInvariantStreams * kTokens >= context_; }
  // Goes on to the next stream where this one ends.
  __device__ int after(int tile) const {
    if (!ends_stream(tile)) return tile + kInvariantStreams * kTokens;
    const int place = (tile / kTokens - skipped_) % kInvariantStreams + wrapped_;
    return first_of((place >= count_ ? place - count_ : place) + 1);
  }

 private:
  int context_;
  int skipped_;  // Tiles behind the window.
  int count_;
  int wrapped_;  // Streams that come before that of the oldest tile.
};

// The streams that a warp has finished, merged as Mixture::of_splits() would.
template <class Softmax, int kDim>
struct Folded {
  Mixture rows[2][kDim / 16];

  // Takes softmax.mixed, with the `top` and the lane's `total` that belong to it, and leaves zeros there.
  __device__ void take(Softmax& softmax, float2 top, float2 total) {
    const float2 first{top.x, quad_sum(total.x)}, second{top.y, quad_sum(total.y)};
#pragma unroll
    for (int n = 0; n < kDim / 8; n += 2) {
      const float4 a = softmax.mixed[n], b = softmax.mixed[n + 1];
      rows[0][n / 2].merge({a.x, a.y, b.x, b.y}, first);
      rows[1][n / 2].merge({a.z, a.w, b.z, b.w}, second);
      softmax.mixed[n] = softmax.mixed[n + 1] = {};
    }
  }

  __device__ void give(Softmax& softmax) const {
    softmax.top = {rows[0][0].top, rows[1][0].top};
    softmax.total = threadIdx.x % 4 == 0 ? float2{rows[0][0].total, rows[1][0].total} : float2{};
#pragma unroll
    for (int n = 0; n < kDim / 8; n += 2) {
      const float4 a = rows[0][n / 2].values, b = rows[1][n / 2].values;
      softmax.mixed[n] = {a.x, a.y, b.x, b.y};
      softmax.mixed[n + 1] = {a.z, a.w, b.z, b.w};
    }
  }
};

}  // namespace yoke::cuda
