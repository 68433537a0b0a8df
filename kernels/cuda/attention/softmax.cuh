#pragma once
// Running softmaxes: of a tile of queries on the tensor cores, and of the parts of a context as they are merged.
#include <array>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace yoke::cuda {

// A warp's 16 queries against kTokens at a time, and kDim elements of their output. A lane has rows lane / 4 and the
// one 8 after it.
template <class T, int kDim, int kTokens>
struct RunningSoftmax {
  float4 scores[kTokens / 8];
  float4 mixed[kDim / 8] = {};
  float2 top{kNoScore, kNoScore};
  float2 total{};

  template <int kHeadDim, int kRows>
  __device__ void score(SharedTile<kRows> queries, int first_row, SharedTile<kTokens> keys) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (float4& sum : scores) sum = {};
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; ++k) {
      const uint4 query = ldmatrix<false>(queries.at(first_row + lane % 16, 2 * k + lane / 16));
#pragma unroll
      for (int n = 0; n < kTokens / 8; n += 2) {
        const uint4 key = ldmatrix<false>(keys.at(n * 8 + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        mma<T>(scores[n], query, key.x, key.y);
        mma<T>(scores[n + 1], query, key.z, key.w);
      }
    }
  }

  // `first` and `second` are how far the lane's two rows are past its first token, which is 2 * (lane % 4).
  __device__ void hide(int first, int second, unsigned window) {
    const auto unless_seen = [&](float& score, int distance) {
      if (static_cast<unsigned>(distance) >= window) score = -INFINITY;
    };
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
      unless_seen(scores[n].x, first - 8 * n);
      unless_seen(scores[n].y, first - 8 * n - 1);
      unless_seen(scores[n].z, second - 8 * n);
      unless_seen(scores[n].w, second - 8 * n - 1);
    }
  }

  // For kRows consecutive positions, of which the first is `lead` past the first token, and this warp has those from
  // `first_row`. A window of 0 is unlimited.
  template <int kRows>
  __device__ void hide_unseen(int lead, int first_row, int window) {
    const unsigned reach = window > 0 ? window : INT32_MAX;
    if (lead >= kTokens - 1 && static_cast<unsigned>(lead + kRows - 1) < reach) return;
    const int first = lead + first_row + threadIdx.x % 32 / 4 - threadIdx.x % 4 * 2;
    hide(first, first + 8, reach);
  }

  // Turns the scores into weights. What was mixed before must then fade() by the result.
  __device__ float2 exponentiate(float scale) {
    float2 peak{-INFINITY, -INFINITY};
#pragma unroll
    for (const float4& s : scores) peak = {fmaxf(peak.x, fmaxf(s.x, s.y)), fmaxf(peak.y, fmaxf(s.z, s.w))};
    peak = {fmaxf(top.x, quad_max(peak.x) * scale), fmaxf(top.y, quad_max(peak.y) * scale)};
    const float2 factor{fast_exp2(top.x - peak.x), fast_exp2(top.y - peak.y)};
    top = peak;
    total = {total.x * factor.x, total.y * factor.y};
#pragma unroll
    for (float4& s : scores) {
      s = {fast_exp2(s.x * scale - top.x), fast_exp2(s.y * scale - top.x), fast_exp2(s.z * scale - top.y),
           fast_exp2(s.w * scale - top.y)};
      total = {total.x + s.x + s.y, total.y + s.z + s.w};
    }
    return factor;
  }

  __device__ void fade(float2 by) {
#pragma unroll
    for (float4& m : mixed) m = {m.x * by.x, m.y * by.x, m.z * by.y, m.w * by.y};
  }

  // For another stream. `mixed` is the caller's to clear.
  __device__ void restart() { top = {kNoScore, kNoScore}, total = {}; }

  // Makes `mixed` the output.
  __device__ void normalize(float sink) {
    fade({softmax_scale(top.x, quad_sum(total.x), sink), softmax_scale(top.y, quad_sum(total.y), sink)});
  }

  __device__ uint4 packed_weights(int k) const { return as_operand<T>(scores[2 * k], scores[2 * k + 1]); }

  __device__ void mix(SharedTile<kTokens> values) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kTokens / 16; ++k) {
      const uint4 weights = packed_weights(k);
#pragma unroll
      for (int n = 0; n < kDim / 8; n += 2) {
        const uint4 value = ldmatrix<true>(values.at(k * 16 + lane % 16, n + lane / 16));
        mma<T>(mixed[n], weights, value.x, value.y);
        mma<T>(mixed[n + 1], weights, value.z, value.w);
      }
    }
  }
};

// Four elements of one head's softmax-weighted sum, before the division by `total`. In memory a head's record is its
// kDim elements, then top and total, in kDim + 4 floats.
struct Mixture {
  float4 values{};
  float top = kNoScore;
  float total = 0;

  __device__ void merge(float4 other, float2 top_and_total) {
    const float new_top = fmaxf(top, top_and_total.x);
    const float mine = fast_exp2(top - new_top), theirs = fast_exp2(top_and_total.x - new_top);
    // Spelled out, so that it rounds alike wherever it is compiled.
    const auto mixed = [&](float own, float added) { return fmaf(own, mine, __fmul_rn(added, theirs)); };
    values = {mixed(values.x, other.x), mixed(values.y, other.y), mixed(values.z, other.z), mixed(values.w, other.w)};
    total = mixed(total, top_and_total.y);
    top = new_top;
  }

  // kCount runs of four elements, from `element` on and kDim / kCount apart, of the records that other blocks have
  // left at record_of(split), in order.
  template <int kDim, int kCount, class RecordOf>
  __device__ static std::array<Mixture, kCount> of_splits(int splits, int element, RecordOf record_of) {
    constexpr int kBatch = 8;  // Records in flight.
    std::array<Mixture, kCount> mixtures;
    for (int first = 0; first < splits; first += kBatch) {
      float4 values[kBatch][kCount];
      float2 scales[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* record = record_of(min(first + i, splits - 1));
#pragma unroll
        for (int j = 0; j < kCount; ++j)
          values[i][j] = __ldcg(reinterpret_cast<const float4*>(record + element + kDim / kCount * j));
        scales[i] = __ldcg(reinterpret_cast<const float2*>(record + kDim));
      }
#pragma unroll
      for (int i = 0; i < kBatch * kCount; ++i) {
        if (first + i / kCount < splits) mixtures[i % kCount].merge(values[i / kCount][i % kCount], scales[i / kCount]);
      }
    }
    return mixtures;
  }

  // Stores those runs of a head's output.
  template <class T, int kDim, int kCount, class RecordOf>
  __device__ static void write_merged(int splits, int element, RecordOf record_of, float sink, T* head) {
    const auto mixtures = of_splits<kDim, kCount>(splits, element, record_of);
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      *reinterpret_cast<uint2*>(head + element + kDim / kCount * j) = mixtures[j].template output<T>(sink);
  }

  template <class T>
  __device__ uint2 output(float sink) const {
    const float scale = softmax_scale(top, total, sink);
    return {pack<T>(values.x * scale, values.y * scale), pack<T>(values.z * scale, values.w * scale)};
  }
};

}  // namespace yoke::cuda
