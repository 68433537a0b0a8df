// Tiled attention whose rows are queries: each row of a span, for each query head of one KV head. So a few rows fill a
// tile and share one pass over their context, which several blocks may divide. It also takes the prompts that the
// prefill kernels cannot. Keys and values have one buffer each, and each arrives while the other is in use.
#include <algorithm>

#include "kernels/cuda/attention/fp8.cuh"
#include "kernels/cuda/attention/streams.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 128;

// A block's queries, and where they lie. Query i of a span is head i % heads of row i / heads.
template <class T, int kDim>
struct QueryGroup {
  static constexpr int kQueries = grouped_queries(kDim);
  int kv_head, first_head, heads, first, count;

  __device__ QueryGroup(const HeadLayout& layout, int rows) {
    const int blocks_per_group = gridDim.x / layout.kv_heads;
    kv_head = blockIdx.x / blocks_per_group;
    const int begin = kv_head * layout.group_size - layout.group_offset;
    first_head = max(begin, 0);
    heads = min(begin + layout.group_size, layout.query_heads) - first_head;
    first = blockIdx.x % blocks_per_group * kQueries;
    count = min(rows * heads - first, kQueries);
  }

  // Those past the last stand for it.
  __device__ int row(int query) const { return (first + min(query, count - 1)) / heads; }
  __device__ int head(int query) const { return first_head + (first + min(query, count - 1)) % heads; }
  __device__ T* in(const Rows& rows, int first_row, int query) const {
    return row_of<T>(rows, first_row + row(query)) + head(query) * kDim;
  }
};

// Grid: (grouped_blocks_per_part, parts). A warp has 16 queries, and registers for up to 256 elements of their output.
template <class T, int kDim, bool kInvariant, bool kFp8>
__global__ void __launch_bounds__(kThreads, 2) grouped_kernel(AttentionArgs args, GroupedWork work) {
  constexpr int kQueries = grouped_queries(kDim), kTokens = kQueries, kOwn = std::min(kDim, 256);
  constexpr int kRowVectors = kDim / 8, kTileVectors = kTokens * kRowVectors, kRecord = kDim + 4;
  extern __shared__ __align__(1024) uint4 shared[];
  const SharedTile<kTokens> queries{shared}, keys{shared + kTileVectors}, values{shared + 2 * kTileVectors};
  const SpanPart part = work.parts[blockIdx.y];
  const QueryGroup<T, kDim> group(args.heads, part.rows);
  if (group.count <= 0) return;

  const auto position_of = [&](int query) { return part.context - part.rows + group.row(query); };
  const int oldest = first_visible(args, position_of(0)) / kPageTokens * kPageTokens;
  const int context = position_of(kQueries) + 1;
  // Tiles are named by their first tokens. `context` stands for none.
  const bool folds = kInvariant && part.splits == 1;
  const int streams = kInvariant ? kInvariantStreams : part.splits, skipped = oldest / kTokens;
  const auto first_tile_from = [&](int stream) {
    for (; stream < (folds ? streams : part.split + 1); ++stream) {
      const int first = (skipped + (stream + streams - skipped % streams) % streams) * kTokens;
      if (first < context) return first;
    }
    return context;
  };
  const int begin = first_tile_from(part.split);

  // Slots past the context, and pages behind the window, become zeros: they may hold NaN.
  const auto is_written = [&](int position) { return position >= oldest && position < context; };
  const auto fetch = [&](SharedTile<kTokens> tile, int first, int is_value) {
#pragma unroll
    for (int first_row = 0; first_row < kTokens; first_row += kPageTokens) {
      const int page = args.pages[part.first_page + min(max(first + first_row, oldest), context - 1) / kPageTokens];
#pragma unroll
      for (int pass = 0; pass < kPageTokens * kRowVectors; pass += kThreads) {
        const int i = pass + threadIdx.x, row = first_row + i / kRowVectors,
                  element = is_value * kPageTokens * kDim + 8 * i;
        if constexpr (kFp8) {
          cp_async_cached<8>(tile.at(row, i % kRowVectors),
                             page_of<std::uint8_t>(args, page, group.kv_head, kDim) + element);
        } else {
          cp_async(tile.at(row, i % kRowVectors), page_of<T>(args, page, group.kv_head, kDim) + element,
                   is_written(first + row));
        }
      }
    }
    cp_async_commit();
  };
  // Codes arrive in the first half of their vectors, where the thread that fetched them expands them.
  const auto await_fetch = [&](SharedTile<kTokens> tile, int first) {
    cp_async_wait<0>();
#pragma unroll 4
    for (int i = threadIdx.x; kFp8 && i < kTileVectors; i += kThreads) {
      uint4& vector = *tile.at(i / kRowVectors, i % kRowVectors);
      vector = is_written(first + i / kRowVectors) ? from_cache_codes<T>({vector.x, vector.y}) : uint4{};
    }
    __syncthreads();
  };

  // A part of a split context is short, and memory's latency is much of its time.
  constexpr int kTilePages = kTokens / kPageTokens, kPrefetchedTiles = 2;
  const int ahead = begin + threadIdx.x / kTilePages * streams * kTokens + threadIdx.x % kTilePages * kPageTokens;
  if (part.splits > 1 && threadIdx.x < kPrefetchedTiles * kTilePages && is_written(ahead)) {
    using Cached = std::conditional_t<kFp8, std::uint8_t, T>;
    prefetch_to_l2(page_of<Cached>(args, args.pages[part.first_page + ahead / kPageTokens], group.kv_head, kDim),
                   2 * kPageTokens * kDim * sizeof(Cached));
  }
  release_next_and_wait();
  if (begin < context) {
    for (int i = threadIdx.x; i < kTileVectors; i += kThreads) {
      cp_async(queries.at(i / kRowVectors, i % kRowVectors),
               group.in(args.queries, part.first_row, i / kRowVectors) + i % kRowVectors * 8);
    }
    fetch(keys, begin, 0);
  }
  const int warp = threadIdx.x / 32, t = threadIdx.x % 4;
  const int first_query = warp % (kQueries / 16) * 16, first_element = warp / (kQueries / 16) * kOwn;
  const int query = first_query + threadIdx.x % 32 / 4;
  const int2 positions{position_of(query), position_of(query + 8)};
  const int window = args.window > 0 ? args.window : INT32_MAX;
  const bool has_queries = first_query < group.count;
  RunningSoftmax<T, kOwn, kTokens> softmax;
  Folded<decltype(softmax), kOwn> folded;
#pragma unroll 1
  for (int first = begin, next; first < context; first = next) {
    const bool ends_stream = first + streams * kTokens >= context;
    next = ends_stream ? first_tile_from(first / kTokens % streams + 1) : first + streams * kTokens;
    await_fetch(keys, first);
    fetch(values, first, 1);
    if (has_queries) softmax.template score<kDim>(queries, first_query, keys);
    await_fetch(values, first);
    if (next < context) fetch(keys, next, 0);
    if (!has_queries) continue;
    if (positions.x < first + kTokens - 1 || positions.y - first >= window)
      softmax.hide(positions.x - first - 2 * t, positions.y - first - 2 * t, window);
    softmax.fade(softmax.exponentiate(args.score_scale));
    softmax.mix({values.at(0, first_element / 8)});
    if (folds && ends_stream) folded.take(softmax, softmax.top, softmax.total), softmax.restart();
  }
  if (folds) folded.give(softmax);

  const int first_block = (blockIdx.y - part.split) * gridDim.x + blockIdx.x;
  const auto record_of = [&](int split, int of_query) {
    return work.partials + (static_cast<std::size_t>(first_block + split * gridDim.x) * kQueries + of_query) * kRecord;
  };
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const int own = query + 8 * second;
    const float top = second ? softmax.top.y : softmax.top.x,
                total = quad_sum(second ? softmax.total.y : softmax.total.x);
    if (own >= group.count) continue;
    const float scale = softmax_scale(top, total, sink_of(args, group.head(own)));
    T* output = group.in(args.output, part.first_row, own);
#pragma unroll
    for (int n = 0; n < kOwn / 8; ++n) {
      const float4 both = softmax.mixed[n];
      const float2 pair = second ? float2{both.z, both.w} : float2{both.x, both.y};
      const int element = first_element + 8 * n + 2 * t;
      if (part.splits == 1) *reinterpret_cast<unsigned*>(output + element) = pack<T>(pair.x * scale, pair.y * scale);
      if (part.splits > 1) *reinterpret_cast<float2*>(record_of(part.split, own) + element) = pair;
    }
    if (part.splits > 1 && first_element + t == 0)
      *reinterpret_cast<float2*>(record_of(part.split, own) + kDim) = {top, total};
  }
  if (part.splits == 1 || !arrived_last(work.arrivals + first_block, part.splits)) return;

  // One block merges them all, so each thread keeps many loads in flight.
  constexpr int kRuns = 4, kStride = kDim / kRuns;
  for (int i = threadIdx.x; i < group.count * kStride / 4; i += kThreads) {
    const int own = i / (kStride / 4);
    Mixture::write_merged<T, kDim, kRuns>(
        part.splits, i % (kStride / 4) * 4, [&](int split) { return record_of(split, own); },
        sink_of(args, group.head(own)), group.in(args.output, part.first_row, own));
  }
}

template <class T, bool... kFlags>
auto kernel_of(int dim) {
  return dim == 64    ? grouped_kernel<T, 64, kFlags...>
         : dim == 128 ? grouped_kernel<T, 128, kFlags...>
         : dim == 256 ? grouped_kernel<T, 256, kFlags...>
                      : grouped_kernel<T, 512, kFlags...>;
}

}  // namespace

void attend_grouped(const Launch& launch, const AttentionArgs& args, const GroupedWork& work) {
  const int dim = args.heads.head_dim;
  with_element(launch.dtype, [&]<class T>(T) {
    const auto kernel = args.fp8_cache ? (args.invariant ? kernel_of<T, true, true> : kernel_of<T, false, true>)(dim)
                                       : (args.invariant ? kernel_of<T, true, false> : kernel_of<T, false, false>)(dim);
    start(launch, kernel, dim3(grouped_blocks_per_part(args.heads, work.most_rows), work.count), kThreads,
          3 * sizeof(T) * grouped_queries(dim) * dim, args, work);
  });
}

}  // namespace yoke::cuda
