// Prompts' attention for GPUs without WGMMA. A block of four warps takes one head of kPrefillTileRows rows, in two
// halves of 64.
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/staging.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kHalfRows = kPrefillTileRows / 2;
constexpr int kTileTokens = 64;

using QueryTile = SharedTile<kPrefillTileRows>;
using TokenTile = SharedTile<kTileTokens>;

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 2) prefill_kernel(AttentionArgs args, const SpanPart* tiles) {
  constexpr int kRowVectors = kDim / 8, kRowsPerPass = kThreads / kRowVectors;
  extern __shared__ __align__(1024) uint4 shared[];
  const QueryTile queries{shared};
  // Two buffers of keys and values take turns.
  const auto tokens_from = [&](unsigned first, int is_value) {
    return TokenTile{shared +
                     (kPrefillTileRows + (first / kTileTokens % 2 * 2 + is_value) * kTileTokens) * kRowVectors};
  };
  const SequenceSpan tile = tiles[blockIdx.y];
  const int head = blockIdx.x, kv_head = kv_head_of(args.heads, head), first_position = tile.context - tile.rows;
  const int copy_row = threadIdx.x / kRowVectors, copy_vector = threadIdx.x % kRowVectors;

  // A warp copies one page. Slots past the context, and pages behind the window, become zeros: they may hold NaN.
  const int oldest = first_visible(args, first_position) / kPageTokens * kPageTokens;
  const int page_row = threadIdx.x / 32 * kPageTokens;
  const auto page_from = [&](int first) {
    return args.pages[tile.first_page + min(max(first + page_row, oldest), tile.context - 1) / kPageTokens];
  };
  const auto fetch_tokens = [&](int first, int page) {
    const auto* source = reinterpret_cast<const uint4*>(page_of<T>(args, page, kv_head, kDim)) + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * kPageTokens * kRowVectors; i += 32) {
      const int row = page_row + i / kRowVectors % kPageTokens + threadIdx.x % 32 / kRowVectors;
      cp_async(tokens_from(first, i / kRowVectors / kPageTokens).at(row, copy_vector), source + i,
               first + row >= oldest && first + row < tile.context);
    }
    cp_async_commit();
  };

  int first = oldest / kTileTokens * kTileTokens;
  const int first_page = page_from(first);
  int next_page = page_from(first + kTileTokens);
  wait_for_previous_kernel();
  for (int row = copy_row; row < kPrefillTileRows; row += kRowsPerPass) {
    cp_async(queries.at(row, copy_vector),
             row_of<T>(args.queries, tile.first_row + min(row, tile.rows - 1)) + head * kDim + copy_vector * 8);
  }
  fetch_tokens(first, first_page);

  RunningSoftmax<T, kDim, kTileTokens> halves[2];
  const int warp_row = threadIdx.x / 32 * 16;
#pragma unroll 1
  for (; first < tile.context; first += kTileTokens) {
    cp_async_wait<0>();
    __syncthreads();
    if (first + kTileTokens < tile.context) fetch_tokens(first + kTileTokens, next_page);
    next_page = page_from(first + 2 * kTileTokens);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      halves[i].template score<kDim>(queries, i * kHalfRows + warp_row, tokens_from(first, 0));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      halves[i].template hide_unseen<kHalfRows>(first_position + i * kHalfRows - first, warp_row, args.window);
      halves[i].fade(halves[i].exponentiate(args.score_scale));
      halves[i].mix(tokens_from(first, 1));
    }
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = i * kHalfRows + warp_row;
    halves[i].normalize(sink_of(args, head));
    store_results<kDim / 8>(row_of<T>(args.output, tile.first_row + row) + head * kDim, args.output.stride,
                            tile.rows - row, kDim, {shared + threadIdx.x / 32 * kStagingVectors},
                            [&](int n) { return halves[i].mixed[n]; });
  }
}

}  // namespace

void attend_prefill(const Launch& launch, const AttentionArgs& args, const SpanPart* tiles, int count) {
  const std::size_t shared = (kPrefillTileRows + 4 * kTileTokens) * args.heads.head_dim * size_of(launch.dtype);
  with_element(launch.dtype, [&]<class T>(T) {
    start(launch, args.heads.head_dim == 64 ? prefill_kernel<T, 64> : prefill_kernel<T, 128>,
          dim3(args.heads.query_heads, count), kThreads, shared, args, tiles);
  });
}

}  // namespace yoke::cuda
