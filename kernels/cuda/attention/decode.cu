// Each warp streams whole pages into registers and runs a GQA group against them on the tensor cores. The warps of a
// block merge in shared memory, and the last block of a sequence to finish merges the blocks, in a fixed order.
// A head wider than 128 is divided among a team of warps, which add up their scores for each page.
#include <algorithm>

#include "kernels/cuda/attention/fp8.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace yoke::cuda {
namespace {

constexpr int kMaxWarps = 8;

// Four tokens' keys or values. Eight lanes share kDim elements of each, in vectors of eight. A lane's vectors are
// placed so that each of its loads, with those of the other seven, covers whole cache lines.
template <class Cached, int kDim>
struct FourTokens {
  static constexpr bool kFp8 = sizeof(Cached) == 1;
  static constexpr int kVectors = kDim / 64, kLoads = kFp8 ? 1 : kVectors;
  uint4 loaded[4][kLoads];

  __device__ static unsigned place(unsigned lane, unsigned vector) {
    return kFp8 ? kVectors * lane + vector : 8 * vector + lane;
  }

  // Token t is row row_of(t) of `rows`, which lie kStride elements apart.
  template <int kStride, class RowOf>
  __device__ void load(const Cached* rows, unsigned lane, RowOf row_of) {
    const Cached* first = rows + 8 * place(lane, 0);
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i) {
      const Cached* from = first + row_of(i % 4) * kStride + 8 * place(0, i / 4);
      if constexpr (kFp8 && kVectors == 1) {
        const uint2 codes = __ldcs(reinterpret_cast<const uint2*>(from));
        loaded[i][0] = {codes.x, codes.y};
      } else {
        loaded[i % 4][i / 4] = load_streaming(reinterpret_cast<const uint4*>(from));
      }
    }
  }

  __device__ uint4 at(int token, int vector) const {
    if constexpr (!kFp8) return loaded[token][vector];
    return from_cache_codes<__half>({word_of(loaded[token][0], 2 * vector), word_of(loaded[token][0], 2 * vector + 1)});
  }
};

// One warp's running attention for up to eight heads. With g = lane / 4 and t = lane % 4, scores are [head g, tokens],
// which is just the layout that the second product, values^T * weights^T, wants of its right side.
template <class T, class Cached, int kHeadDim>
struct WarpAttention {
  static constexpr int kTeam = decode_team(kHeadDim), kDim = kHeadDim / kTeam, kRecord = kHeadDim + 4;
  // Where this warp's elements begin in a head. The pointers that it is given already point there.
  __device__ static int first_element() { return threadIdx.x / 32 % kTeam * kDim; }

  using Tokens = FourTokens<Cached, kDim>;
  using Operand = std::conditional_t<Tokens::kFp8, __half, T>;  // One instruction makes two halves of two codes.

  uint4 query[kDim / 64][2];
  float4 mixed[kDim / 16] = {};  // [i]: pair i % 4 of vector Tokens::place(g, i / 4), of heads 2t and 2t + 1
  float top = kNoScore;
  float total = 0;
  int turn = 0;

  Tokens keys, values;

  __device__ static int token_of(int i) { return 4 * i + threadIdx.x % 4; }

  // A key takes two columns of the product, one for each four of its lanes. Rows g and g + 8 hold the matching vectors
  // of head g. Null gives zeros.
  __device__ void load_query(const uint4* head) {
#pragma unroll
    for (int i = 0; i < kDim / 64; ++i) {
      const uint4 low = head != nullptr ? convert_vector<Operand, T>(head[Tokens::place(threadIdx.x % 4, i)]) : uint4{};
      const uint4 high =
          head != nullptr ? convert_vector<Operand, T>(head[Tokens::place(4 + threadIdx.x % 4, i)]) : uint4{};
      query[i][0] = uint4{low.x, high.x, low.y, high.y};
      query[i][1] = uint4{low.z, high.z, low.w, high.w};
    }
  }

  __device__ void load_keys(const Cached* page) {
    keys.template load<kHeadDim>(page + threadIdx.x % 32 / 8 * kHeadDim, threadIdx.x % 8, [](int i) { return 4 * i; });
  }

  // A slot from `end` on may hold NaN, which a weight of zero would not cancel: a written one is read in its place.
  __device__ void load_values(const Cached* page, int end) {
    values.template load<kHeadDim>(page + kPageTokens * kHeadDim, threadIdx.x % 32 / 4,
                                   [&](int i) { return min(token_of(i), end - 1); });
  }

  // Two buffers take turns, so that one barrier a page is enough.
  __device__ void add_up_team(float (&scores)[4]) {
    __shared__ float4 parts[2][kMaxWarps * 32];
    const int team = threadIdx.x / 32 / kTeam;
    parts[turn][threadIdx.x] = {scores[0], scores[1], scores[2], scores[3]};
    static_assert(kMaxWarps / kTeam <= 4);
    if (team == 0) sync_threads<1, 32 * kTeam>();
    if (team == 1) sync_threads<2, 32 * kTeam>();
    if (team == 2) sync_threads<3, 32 * kTeam>();
    if (team == 3) sync_threads<4, 32 * kTeam>();
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int member = 0; member < kTeam; ++member) {
      const float4 part = parts[turn][(team * kTeam + member) * 32 + threadIdx.x % 32];
      scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
    }
    turn ^= 1;
  }

  // Takes in tokens [begin, end) of the loaded page, and loads the next, if any, as its registers come free.
  __device__ void add_page(int begin, int end, float score_scale, const Cached* next, int next_end) {
    const int t = threadIdx.x % 4;
    float4 products[4] = {};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const uint4 key = keys.at(i % 4, i / 4);
      mma<Operand>(products[i % 4], query[i / 4][0], key.x, key.y);
      mma<Operand>(products[i % 4], query[i / 4][1], key.z, key.w);
    }
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = products[i].x + products[i].w;
    if (next != nullptr) load_keys(next);
    if constexpr (kTeam > 1) add_up_team(scores);
    float new_top = top;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = token_of(i) >= begin && token_of(i) < end ? scores[i] * score_scale : -INFINITY;
      new_top = fmaxf(new_top, scores[i]);
    }
    new_top = quad_max(new_top);
    const float fade = fast_exp2(top - new_top);
    top = new_top;
#pragma unroll
    for (float& score : scores) score = fast_exp2(score - top);
    total = total * fade + scores[0] + scores[1] + scores[2] + scores[3];

    const float even_fade = __shfl_sync(kAllLanes, fade, 8 * t), odd_fade = __shfl_sync(kAllLanes, fade, 8 * t + 4);
    const unsigned early = pack<Operand>(scores[0], scores[1]), late = pack<Operand>(scores[2], scores[3]);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const auto transposed = [&](int token, unsigned halves) {
        return __byte_perm(word_of(values.at(token, i / 4), i % 4), word_of(values.at(token + 1, i / 4), i % 4),
                           halves);
      };
      mixed[i] = {mixed[i].x * even_fade, mixed[i].y * odd_fade, mixed[i].z * even_fade, mixed[i].w * odd_fade};
      mma<Operand>(mixed[i],
                   {transposed(0, 0x5410), transposed(0, 0x7632), transposed(2, 0x5410), transposed(2, 0x7632)}, early,
                   late);
    }
    if (next != nullptr) load_values(next, next_end);
  }

  // records: [heads], as Mixture has them.
  __device__ void save(float* records, int heads) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const float sum = quad_sum(total);
    if (t == 0 && g < heads && first_element() == 0)
      *reinterpret_cast<float2*>(records + g * kRecord + kHeadDim) = {top, sum};
#pragma unroll
    for (int i = 0; i < kDim / 16; i += 2) {
      float* even = records + 2 * t * kRecord + first_element() + 8 * Tokens::place(g, i / 4) + i % 4 * 2;
      const float4 a = mixed[i], b = mixed[i + 1];
      if (2 * t < heads) *reinterpret_cast<float4*>(even) = {a.x, a.z, b.x, b.z};
      if (2 * t + 1 < heads) *reinterpret_cast<float4*>(even + kRecord) = {a.y, a.w, b.y, b.w};
    }
  }
};

// Grid: (decode_blocks_per_part, parts).
template <class T, class Cached, int kDim>
__global__ void __maxnreg__(kDim == 64 ? 128 : 168) decode_kernel(AttentionArgs args, DecodeWork work) {
  using Attention = WarpAttention<T, Cached, kDim>;
  constexpr int kRecord = Attention::kRecord;
  extern __shared__ float4 shared[];  // [teams, heads, kRecord] floats
  const DecodePart part = work.parts[blockIdx.y];
  const DecodeHeads own(args.heads, blockIdx.x, gridDim.x);
  const int kv_head = own.kv_head, first_head = own.first, heads = own.count;
  if (part.splits == 0 || heads <= 0) return;

  const int team = threadIdx.x / 32 / Attention::kTeam, teams = blockDim.x / 32 / Attention::kTeam,
            lane = threadIdx.x % 32;
  const int visible = first_visible(args, part.context - 1);
  const int skipped = visible / kPageTokens, span = ceil_div(part.context, kPageTokens) - skipped;
  const int end = skipped + span * (part.split + 1) / part.splits;
  int index = skipped + span * part.split / part.splits + team;
  const std::int32_t* table = args.pages + part.first_page;
  const auto page_at = [&](int id) { return page_of<Cached>(args, id, kv_head, kDim) + Attention::first_element(); };
  const int first_id = index < end ? table[index] : 0;
  int next_id = index + teams < end ? table[index + teams] : -1;
  if (index < end && lane + Attention::first_element() == 0)
    prefetch_to_l2(page_at(first_id), 2 * kPageTokens * kDim * sizeof(Cached));
  release_next_and_wait();

  Attention attention;
  if (index < end) {
    attention.load_keys(page_at(first_id));
    attention.load_values(page_at(first_id), part.context - index * kPageTokens);
  }
  const auto* query = reinterpret_cast<const uint4*>(row_of<T>(args.queries, part.row) +
                                                     (first_head + lane / 4) * kDim + Attention::first_element());
  attention.load_query(lane / 4 < heads ? query : nullptr);
#pragma unroll 1
  for (; index < end; index += teams) {
    const Cached* next = next_id >= 0 ? page_at(next_id) : nullptr;
    next_id = index + 2 * teams < end ? table[index + 2 * teams] : -1;
    const int length = part.context - index * kPageTokens;
    attention.add_page(visible - index * kPageTokens, length, args.score_scale, next, length - teams * kPageTokens);
  }
  float* records = reinterpret_cast<float*>(shared);
  attention.save(records + team * heads * kRecord, heads);
  __syncthreads();

  // From here a thread takes four elements of one head at a time.
  const auto for_each_quad = [&](auto body) {
    for (int i = threadIdx.x; i < heads * kDim / 4; i += blockDim.x) body(i / (kDim / 4), i % (kDim / 4) * 4);
  };
  const auto write_output = [&](int head, int element, const Mixture& mixture) {
    *reinterpret_cast<uint2*>(row_of<T>(args.output, part.row) + (first_head + head) * kDim + element) =
        mixture.output<T>(sink_of(args, first_head + head));
  };
  const int first_block = (blockIdx.y - part.split) * gridDim.x + blockIdx.x;
  const auto partial = [&](int split, int head) {
    return work.partials + ((first_block + split * gridDim.x) * kDecodeHeads + head) * kRecord;
  };
  for_each_quad([&](int head, int element) {
    Mixture mixture;
#pragma unroll 4
    for (int from = 0; from < teams; ++from) {
      const float* record = records + (from * heads + head) * kRecord;
      mixture.merge(*reinterpret_cast<const float4*>(record + element),
                    *reinterpret_cast<const float2*>(record + kDim));
    }
    if (part.splits == 1) return write_output(head, element, mixture);
    float* record = partial(part.split, head);
    *reinterpret_cast<float4*>(record + element) = mixture.values;
    if (element == 0) *reinterpret_cast<float2*>(record + kDim) = {mixture.top, mixture.total};
  });
  if (part.splits == 1 || !arrived_last(work.arrivals + first_block, part.splits)) return;

  for_each_quad([&](int head, int element) {
    write_output(head, element,
                 Mixture::of_splits<kDim, 1>(part.splits, element, [&](int split) { return partial(split, head); })[0]);
  });
}

template <class T, class Cached>
auto kernel_of(int dim) {
  return dim == 64    ? decode_kernel<T, Cached, 64>
         : dim == 128 ? decode_kernel<T, Cached, 128>
         : dim == 256 ? decode_kernel<T, Cached, 256>
                      : decode_kernel<T, Cached, 512>;
}

}  // namespace

void attend_decode(const Launch& launch, const AttentionArgs& args, const DecodeWork& work) {
  const dim3 grid(decode_blocks_per_part(args.heads), work.count);
  const int dim = args.heads.head_dim, teams = work.warps / decode_team(dim);
  const std::size_t shared = sizeof(float) * teams * std::min(args.heads.group_size, kDecodeHeads) * (dim + 4);
  with_element(launch.dtype, [&]<class T>(T) {
    const auto kernel = args.fp8_cache ? kernel_of<T, std::uint8_t>(dim) : kernel_of<T, T>(dim);
    start(launch, kernel, grid, work.warps * 32, shared, args, work);
  });
}

}  // namespace yoke::cuda
