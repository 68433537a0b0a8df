// Decode attention on Hopper, with the bits of the other invariant kernels. A block takes a GQA group through one
// stream of a context, or through all of them. In each tile, warp w fetches and scores page w, and then mixes quarter w
// of every value.
#include "kernels/cuda/attention/page_tile.cuh"
#include "kernels/cuda/attention/streams.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kWarps = kInvariantTokens / kPageTokens;

// Where there are two, they take turns, so that one __syncthreads() a tile is enough.
template <int kDim>
struct alignas(1024) Shared {
  TokenGroup<kDim> keys[kWarps][2], values[2][kWarps][2];
  float4 scores[2][kWarps][32];
  Barrier keys_landed[kWarps], values_landed[2];
};

// Of a page, transposed or not, as the left operand of an MMA over columns 16k and up.
template <bool kTransposed, int kDim>
__device__ uint4 page_operand(const TokenGroup<kDim> (&page)[2], int k) {
  const int lane = threadIdx.x % 32, vector = 2 * k + lane / 8 % 2;
  return ldmatrix<kTransposed>(&page[lane / 16][vector / 8][lane % 8][vector % 8 ^ lane % 8]);
}

// Slots from `written` on may hold NaN, which a weight of zero would not cancel.
__device__ uint4 without_unwritten(uint4 values, int written) {
  const int left = written - threadIdx.x % 4 * 2;
  const auto mask = [](int tokens) { return tokens >= 2 ? ~0U : tokens == 1 ? 0xffffU : 0; };
  return {values.x & mask(left), values.y & mask(left), values.z & mask(left - 8), values.w & mask(left - 8)};
}

// Stores the output if this block is the only one of its sequence. Otherwise the last of the `blocks` merges them.
// folded[2k + odd] has the warp's elements 16k + g and 8 more, of head 2t + odd.
template <class T, int kDim, int kCount>
__device__ __forceinline__ void finish(const AttentionArgs& args, const DecodeWork& work, const DecodePart& part,
                                       const DecodeHeads& heads, int blocks, const Mixture (&folded)[kCount]) {
  constexpr int kRecord = kDim + 4;
  const int first_element = threadIdx.x / 32 * (kDim / kWarps) + threadIdx.x % 32 / 4;
  const int first_block = (blockIdx.y - part.split) * gridDim.x + blockIdx.x;
  const auto record_of = [&](int place, int head) {
    return work.partials + ((first_block + place * gridDim.x) * kDecodeHeads + head) * kRecord;
  };
  const auto output_of = [&](int head) { return row_of<T>(args.output, part.row) + (heads.first + head) * kDim; };
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int head = threadIdx.x % 4 * 2 + i % 2, element = first_element + i / 2 * 16;
    if (head >= heads.count) continue;
    const Mixture& mixture = folded[i];
    if (blocks == 1) {
      const auto both = bits_as<PairOf<T>>(mixture.template output<T>(sink_of(args, heads.first + head)).x);
      output_of(head)[element] = both.x, output_of(head)[element + 8] = both.y;
    } else {
      float* record = record_of(part.split, head);
      record[element] = mixture.values.x, record[element + 8] = mixture.values.y;
      if (element == 0) *reinterpret_cast<float2*>(record + kDim) = {mixture.top, mixture.total};
    }
  }
  if (blocks == 1 || !arrived_last(work.arrivals + first_block, blocks)) return;

  for (int i = threadIdx.x; i < heads.count * kDim / 4; i += blockDim.x) {
    const int head = i / (kDim / 4);
    Mixture::write_merged<T, kDim, 1>(
        blocks, i % (kDim / 4) * 4, [&](int place) { return record_of(place, head); },
        sink_of(args, heads.first + head), output_of(head));
  }
}

// Grid: (decode_blocks_per_part, parts).
template <class T, int kDim>
__global__ void __maxnreg__(kDim > 128 ? 168 : 112)
    streams_kernel(const __grid_constant__ CUtensorMap cache_map, AttentionArgs args, DecodeWork work) {
#if YOKE_WGMMA
  constexpr int kOwn = kDim / kWarps;
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  const DecodePart part = work.parts[blockIdx.y];
  const DecodeHeads heads(args.heads, blockIdx.x, gridDim.x);
  const int oldest = first_visible(args, part.context - 1) / kPageTokens * kPageTokens;
  const Streams<kInvariantTokens> streams(oldest, part.context);
  if (part.splits == 0 || heads.count <= 0 || part.split >= streams.count()) return;

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  if (threadIdx.x == 0) {
    prefetch_tensor_map(cache_map);
    for (Barrier& barrier : shared.keys_landed) barrier.initialize(1);
    for (Barrier& barrier : shared.values_landed) barrier.initialize(kWarps);
    fence_async_proxy();
  }
  const auto written = [&](int position) { return position >= oldest ? part.context - position : 0; };
  // The warp's page of a tile, or -1.
  const auto page_in = [&](int tile) {
    const int position = tile + warp * kPageTokens;
    return written(position) > 0 ? args.pages[part.first_page + position / kPageTokens] : -1;
  };
  const auto fetch = [&](int page, int is_value, void* to, Barrier& landed) {
    __syncwarp();
    if (!is_elected()) return;
    landed.arrive_expecting(page >= 0 ? sizeof(shared.keys[0]) : 0);
    if (page >= 0) tma_load<true>(to, cache_map, cache_row(args.heads, page, heads.kv_head, is_value), 0, landed);
  };
  const bool folds = part.splits == 1;
  const auto after = [&](int tile) {
    return tile >= part.context || (!folds && streams.ends_stream(tile)) ? part.context : streams.after(tile);
  };

  int tile = streams.first_of(part.split), next = after(tile), next_page = page_in(next);
  const int first_page = page_in(tile);
  __syncthreads();
  release_next_and_wait();
  fetch(first_page, 0, shared.keys[warp], shared.keys_landed[warp]);
  fetch(first_page, 1, shared.values[0][warp], shared.values_landed[0]);
  const auto* own_head = row_of<unsigned>(args.queries, part.row) + (heads.first + min(g, heads.count - 1)) * kDim / 2;
  uint2 query[kDim / 16];
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) query[k] = {own_head[8 * k + t], own_head[8 * k + 4 + t]};

  // Only its first eight rows are in use. Their output is kept transposed, which takes half the MMAs.
  RunningSoftmax<T, 8, kInvariantTokens> softmax;
  float4 mixed[kOwn / 16] = {};   // [k]: the warp's elements 16k + g and 8 more, of heads 2t and 2t + 1
  Mixture folded[2 * kOwn / 16];  // Flat, as nvcc 13.0 constructs only the first of a local array of arrays.
  const auto of_head = [&](float value, int odd) { return __shfl_sync(kAllLanes, value, 8 * t + 4 * odd); };
#pragma unroll 1
  for (unsigned turn = 0; tile < part.context; ++turn) {
    shared.keys_landed[warp].wait(turn);
    float4 early{}, late{};
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
      const uint4 key = page_operand<false, kDim>(shared.keys[warp], k);
      mma<T>(early, {query[k].x, 0, query[k].y, 0}, key.x, key.y);
      mma<T>(late, {query[k].x, 0, query[k].y, 0}, key.z, key.w);
    }
    fetch(next_page, 0, shared.keys[warp], shared.keys_landed[warp]);
    shared.scores[turn % 2][warp][lane] = {early.x, early.y, late.x, late.y};
    __syncthreads();
    fetch(next_page, 1, shared.values[(turn + 1) % 2][warp], shared.values_landed[(turn + 1) % 2]);
    const int after_next = after(next);
    next_page = page_in(after_next);
#pragma unroll
    for (int page = 0; page < kWarps; ++page) {
      const float4 scores = shared.scores[turn % 2][page][lane];
      softmax.scores[2 * page] = {scores.x, scores.y}, softmax.scores[2 * page + 1] = {scores.z, scores.w};
    }
    softmax.hide(part.context - 1 - tile - 2 * t, 0, args.window > 0 ? args.window : INT32_MAX);
    const float fade = softmax.exponentiate(args.score_scale).x, even = of_head(fade, 0), odd = of_head(fade, 1);
#pragma unroll
    for (float4& m : mixed) m = {m.x * even, m.y * odd, m.z * even, m.w * odd};
    shared.values_landed[turn % 2].wait(turn / 2);
#pragma unroll
    for (int page = 0; page < kWarps; ++page) {
      const uint4 weights = softmax.packed_weights(page);
#pragma unroll
      for (int k = 0; k < kOwn / 16; ++k) {
        const uint4 values = page_operand<true, kDim>(shared.values[turn % 2][page], warp * kOwn / 16 + k);
        mma<T>(mixed[k], without_unwritten(values, written(tile + page * kPageTokens)), weights.x, weights.z);
      }
    }
    if (streams.ends_stream(tile)) {
      const float total = quad_sum(softmax.total.x);
      const float2 of_even{of_head(softmax.top.x, 0), of_head(total, 0)};
      const float2 of_odd{of_head(softmax.top.x, 1), of_head(total, 1)};
#pragma unroll
      for (int k = 0; k < kOwn / 16; ++k) {
        folded[2 * k].merge({mixed[k].x, mixed[k].z}, of_even);
        folded[2 * k + 1].merge({mixed[k].y, mixed[k].w}, of_odd);
        mixed[k] = {};
      }
      softmax.restart();
    }
    tile = next, next = after_next;
  }

  finish<T, kDim>(args, work, part, heads, folds ? 1 : streams.count(), folded);
#endif
}

template <class T, int kDim>
void start_streams(const Launch& launch, const AttentionArgs& args, const DecodeWork& work) {
  start(launch, streams_kernel<T, kDim>, dim3(decode_blocks_per_part(args.heads), work.count), 32 * kWarps,
        sizeof(Shared<kDim>), make_cache_map(args.cache, kDim), args, work);
}

}  // namespace

void attend_streams(const Launch& launch, const AttentionArgs& args, const DecodeWork& work) {
  const int dim = args.heads.head_dim;
  with_element(launch.dtype, [&]<class T>(T) {
    (dim == 64 ? start_streams<T, 64> : dim == 128 ? start_streams<T, 128> : start_streams<T, 256>)(launch, args, work);
  });
}

}  // namespace yoke::cuda
