// Tiled attention with a running softmax. A block takes one head of kPrefillTileRows rows, a warp 32 of those rows.
// Values load while the scores are computed, and the next keys while the values are mixed.
#include "kernels/cuda/attention.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = kPrefillTileRows;
constexpr int kTileTokens = 64;

// Rows of kDim elements in shared memory. Vectors are swizzled, so that a column of eight meets every bank.
template <int kDim>
struct SharedTile {
  uint4* vectors;

  __device__ uint4* at(int row, int vector) const { return vectors + row * (kDim / 8) + (vector ^ (row % 8)); }

  // Four 8x8 matrices, whose rows the lanes name in turn.
  template <bool kTransposed>
  __device__ uint4 matrices(int row, int vector) const {
    const auto address = static_cast<unsigned>(__cvta_generic_to_shared(at(row, vector)));
    uint4 m;
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                   : "r"(address));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                   : "r"(address));
    }
    return m;
  }
};

// The running softmax of a lane's two rows of a 16-row result.
struct RunningRows {
  float2 top{kNoScore, kNoScore};
  float2 total{};

  // Turns raw scores into weights, and fades what was mixed before to match.
  template <int kScores, int kMixed>
  __device__ void absorb(float4 (&scores)[kScores], float4 (&mixed)[kMixed], float scale) {
    float2 peak{-INFINITY, -INFINITY};
#pragma unroll
    for (const float4& s : scores) peak = {fmaxf(peak.x, fmaxf(s.x, s.y)), fmaxf(peak.y, fmaxf(s.z, s.w))};
    peak = {fmaxf(top.x, quad_max(peak.x) * scale), fmaxf(top.y, quad_max(peak.y) * scale)};
    const float2 fade{fast_exp2(top.x - peak.x), fast_exp2(top.y - peak.y)};
    top = peak;
    total = {total.x * fade.x, total.y * fade.y};
#pragma unroll
    for (float4& s : scores) {
      s = {fast_exp2(s.x * scale - top.x), fast_exp2(s.y * scale - top.x), fast_exp2(s.z * scale - top.y),
           fast_exp2(s.w * scale - top.y)};
      total = {total.x + s.x + s.y, total.y + s.z + s.w};
    }
#pragma unroll
    for (float4& m : mixed) m = {m.x * fade.x, m.y * fade.x, m.z * fade.y, m.w * fade.y};
  }
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 2) prefill_kernel(AttentionArgs args, const SequenceSpan* tiles) {
  constexpr int kRowVectors = kDim / 8, kRowsPerPass = kThreads / kRowVectors;
  extern __shared__ uint4 shared[];
  const SharedTile<kDim> queries{shared}, keys{shared + kPrefillTileRows * kRowVectors},
      values{keys.vectors + kTileTokens * kRowVectors};
  const SequenceSpan tile = tiles[blockIdx.y];
  const int head = blockIdx.x, kv_head = kv_head_of(args.heads, head), first_position = tile.context - tile.rows;
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 32, g = lane / 4, t = lane % 4;
  const int copy_row = threadIdx.x / kRowVectors, copy_vector = threadIdx.x % kRowVectors;

  // Lane i holds the i-th page of the tokens from `first`.
  const auto pages_from = [&](int first) {
    return args.pages[tile.first_page + min(first + lane % 4 * kPageTokens, tile.context - 1) / kPageTokens];
  };
  // Slots past the context become zeros: they may hold NaN.
  const auto load_tokens = [&](const SharedTile<kDim>& into, int first, int pages, int is_value) {
#pragma unroll
    for (int base = 0; base < kTileTokens; base += kRowsPerPass) {
      const int row = base + copy_row;
      const T* page = page_of<T>(args, __shfl_sync(kAllLanes, pages, base / kPageTokens), kv_head, kDim);
      copy_async(into.at(row, copy_vector), page + (is_value * kPageTokens + row % kPageTokens) * kDim + copy_vector * 8,
                 first + row < tile.context);
    }
  };

  int first = first_visible(args, first_position) / kTileTokens * kTileTokens;
  int pages = pages_from(first);
  wait_for_previous_kernel();
  for (int row = copy_row; row < kPrefillTileRows; row += kRowsPerPass) {
    copy_async(queries.at(row, copy_vector),
               row_of<T>(args.queries, tile.first_row + min(row, tile.rows - 1)) + head * kDim + copy_vector * 8);
  }
  load_tokens(keys, first, pages, 0);

  float4 mixed[2][kDim / 8] = {};
  RunningRows running[2];
  for (; first < tile.context; first += kTileTokens) {
    finish_copies();
    load_tokens(values, first, pages, 1);
    pages = pages_from(first + kTileTokens);
    const int warp_position = first_position + warp_row;
    const bool sees_any = first <= warp_position + 31 && warp_row < tile.rows;

    float4 scores[2][kTileTokens / 8] = {};
    if (sees_any) {
#pragma unroll
      for (int k = 0; k < kDim / 16; ++k) {
        const uint4 upper = queries.template matrices<false>(warp_row + lane % 16, 2 * k + lane / 16);
        const uint4 lower = queries.template matrices<false>(warp_row + 16 + lane % 16, 2 * k + lane / 16);
#pragma unroll
        for (int n = 0; n < kTileTokens / 8; n += 2) {
          const uint4 key = keys.template matrices<false>(n * 8 + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
          mma<T>(scores[0][n], upper, key.x, key.y);
          mma<T>(scores[1][n], lower, key.x, key.y);
          mma<T>(scores[0][n + 1], upper, key.z, key.w);
          mma<T>(scores[1][n + 1], lower, key.z, key.w);
        }
      }
    }
    finish_copies();
    if (first + kTileTokens < tile.context) load_tokens(keys, first + kTileTokens, pages, 0);
    if (!sees_any) continue;

    if (first + kTileTokens - 1 > warp_position || first < first_visible(args, warp_position + 31)) {
      const unsigned window = args.window > 0 ? args.window : INT32_MAX;
      const auto mask = [&](float& score, int distance) {
        if (static_cast<unsigned>(distance) >= window) score = -INFINITY;
      };
#pragma unroll
      for (int i = 0; i < 2 * kTileTokens / 8; ++i) {
        float4& s = scores[i % 2][i / 2];
        const int distance = warp_position + i % 2 * 16 + g - (first + i / 2 * 8 + 2 * t);
        mask(s.x, distance);
        mask(s.y, distance - 1);
        mask(s.z, distance + 8);
        mask(s.w, distance + 7);
      }
    }
    running[0].absorb(scores[0], mixed[0], args.score_scale);
    running[1].absorb(scores[1], mixed[1], args.score_scale);

#pragma unroll
    for (int k = 0; k < kTileTokens / 16; ++k) {
      const auto weights = [&](int half) {
        const float4 a = scores[half][2 * k], b = scores[half][2 * k + 1];
        return uint4{pack<T>(a.x, a.y), pack<T>(a.z, a.w), pack<T>(b.x, b.y), pack<T>(b.z, b.w)};
      };
      const uint4 upper = weights(0), lower = weights(1);
#pragma unroll
      for (int n = 0; n < kDim / 8; n += 2) {
        const uint4 value = values.template matrices<true>(k * 16 + lane % 16, n + lane / 16);
        mma<T>(mixed[0][n], upper, value.x, value.y);
        mma<T>(mixed[1][n], lower, value.x, value.y);
        mma<T>(mixed[0][n + 1], upper, value.z, value.w);
        mma<T>(mixed[1][n + 1], lower, value.z, value.w);
      }
    }
  }

  // The warp's own query rows stage its output, so that it leaves in whole vectors.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float2 scale{1 / quad_sum(running[half].total.x), 1 / quad_sum(running[half].total.y)};
    const int row = warp_row + half * 16 + g;
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      const float4 m = mixed[half][n];
      reinterpret_cast<unsigned*>(queries.at(row, n))[t] = pack<T>(m.x * scale.x, m.y * scale.x);
      reinterpret_cast<unsigned*>(queries.at(row + 8, n))[t] = pack<T>(m.z * scale.y, m.w * scale.y);
    }
  }
  __syncwarp();
  for (int row = warp_row + lane / kRowVectors; row < min(warp_row + 32, tile.rows); row += 32 / kRowVectors) {
    row_of<uint4>(args.output, tile.first_row + row)[head * kRowVectors + copy_vector] = *queries.at(row, copy_vector);
  }
}

}  // namespace

void attend_prefill(const Launch& launch, const AttentionArgs& args, const SequenceSpan* tiles, int count) {
  const std::size_t shared = (kPrefillTileRows + 2 * kTileTokens) * args.heads.head_dim * size_of(launch.dtype);
  with_element(launch.dtype, [&]<class T>(T) {
    start(launch, args.heads.head_dim == 64 ? prefill_kernel<T, 64> : prefill_kernel<T, 128>,
          dim3(args.heads.query_heads, count), kThreads, shared, args, tiles);
  });
}

}  // namespace yoke::cuda
