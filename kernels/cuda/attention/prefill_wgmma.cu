// Prompts' attention on Hopper. A block fills a multiprocessor and works through heads of tiles. One warp streams keys
// and values into shared memory. Two warpgroups take turns at the tensor cores, and each takes the softmax of one tile
// of tokens while its product with the values of the tile before is under way.
#include <algorithm>

#include "kernels/cuda/attention/page_tile.cuh"
#include "kernels/cuda/attention/streams.cuh"
#include "kernels/cuda/staging.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kConsumerWarps = 8, kThreads = 32 * (kConsumerWarps + 4);

// A warpgroup has registers for 64 rows of 256 elements, so the two divide either the rows or a wider head.
constexpr int block_rows(int head_dim) { return head_dim > 256 ? 64 : kPrefillTileRows; }

struct Work {
  CUtensorMap query_map, cache_map;
  AttentionArgs args;
  const SpanPart* tiles;
  int items;    // An item is block_rows() of one head.
  int cluster;  // Blocks that take heads of one KV head, and each fetch some of its pages for all.
};

template <int kDim, bool kInvariant>
struct alignas(1024) Shared {
  static constexpr int kRows = block_rows(kDim);
  // More is faster deep into a context, but wastes more along the diagonal and at a window's edge.
  static constexpr int kTokens = kInvariant    ? kInvariantTokens
                                 : kDim == 64  ? 128
                                 : kDim == 128 ? 160
                                 : kDim == 256 ? 64
                                               : 32;
  static constexpr int kSlots = kInvariant ? 4 : 2;
  using Group = TokenGroup<kDim>;

  uint4 queries[kRows * kDim / 8];
  Group tokens[2][kSlots][kTokens / 8];  // Keys, and values.
  uint4 staging[kConsumerWarps][kStagingVectors];
  Ring<1> query_ring;
  Ring<kSlots> token_rings[2];
};

#if YOKE_WGMMA

struct Item : SequenceSpan {
  int head;
  int oldest;  // The start of the first page that a row sees.
};

// Like Streams, with all of an item's tiles in one.
template <int kTokens>
struct OneStream {
  int oldest, context;

  __device__ int first_of(int) const { return oldest; }
  __device__ bool ends_stream(int) const { return false; }
  __device__ int after(int tile) const { return tile + kTokens; }
};

template <int kTokens, bool kInvariant>
using TileOrder = std::conditional_t<kInvariant, Streams<kTokens>, OneStream<kTokens>>;

// Tiles come longest first, so the blocks take each wave of items in the opposite order to the last.
template <int kRows, class Body>
__device__ __forceinline__ void for_each_item(const Work& work, Body body) {
  constexpr int kParts = kPrefillTileRows / kRows;
  const unsigned heads = work.args.heads.query_heads;
#pragma unroll 1
  for (int wave = 0;; ++wave) {
    const unsigned index = wave * gridDim.x + (wave % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (index >= work.items) return;
    const SequenceSpan tile = work.tiles[index / heads / kParts];
    const int skipped = index / heads % kParts * kRows, rows = min(tile.rows - skipped, kRows);
    const int position = tile.context - tile.rows + skipped;
    if (rows <= 0) continue;
    body(Item{{tile.first_row + skipped, rows, position + rows, tile.first_page},
              static_cast<int>(index % heads),
              first_visible(work.args, position) / kPageTokens * kPageTokens});
  }
}

// Slots past `count` may hold NaN, which a weight of zero would not cancel. The whole warp calls it.
template <class T, int kDim>
__device__ void copy_last_values(TokenGroup<kDim>* groups, const T* page, int count) {
#pragma unroll 2
  for (int i = threadIdx.x % 32; i < kPageTokens * kDim / 8; i += 32) {
    const int token = i / (kDim / 8), vector = i % (kDim / 8);
    cp_async(&groups[token / 8][vector / 8][token % 8][vector % 8 ^ token % 8], page + kPageTokens * kDim + 8 * i,
             token < count);
  }
  cp_async_commit();
  cp_async_wait<0>();
  fence_async_proxy();
  __syncwarp();
}

// Lane i copies page i of each tile of tokens.
template <class T, int kDim, bool kInvariant>
__device__ void produce(const Work& work, Shared<kDim, kInvariant>& shared) {
  constexpr int kTokens = Shared<kDim, kInvariant>::kTokens, kSlots = Shared<kDim, kInvariant>::kSlots,
                kPageBytes = kPageTokens * kDim * sizeof(T);
  const AttentionArgs& args = work.args;
  const int lane = threadIdx.x % 32;
  unsigned items = 0, turn = 0;
  for_each_item<block_rows(kDim)>(work, [&](const Item& item) {
    const int kv_head = kv_head_of(args.heads, item.head);
    const TileOrder<kTokens, kInvariant> order{item.oldest, item.context};
#pragma unroll 1
    for (int first = order.first_of(0); first < item.context; first = order.after(first), ++turn) {
      const int count = item.context - first, own = count - lane * kPageTokens;
      const bool copies = lane < kTokens / kPageTokens;
      const bool is_held = own > 0 && (!kInvariant || first + lane * kPageTokens >= item.oldest);
      const int page = copies && is_held ? args.pages[item.first_page + first / kPageTokens + lane] : -1;
#pragma unroll
      for (int is_value = 0; is_value < 2; ++is_value) {
        Barrier& landed = shared.token_rings[is_value].claim(turn);
        __syncwarp();  // A lane that lagged a whole turn would miss its phase.
        auto* groups = shared.tokens[is_value][turn % kSlots];
        const int last = is_value && count < kTokens && count % kPageTokens > 0 ? count / kPageTokens : -1;
        // Rows before the cache's first read as zeros.
        const int row = page < 0 ? -kPageTokens : cache_row(args.heads, page, kv_head, is_value);
        if (copies && lane != last && (lane + blockIdx.x) % work.cluster == 0)
          tma_multicast(groups + 2 * lane, work.cache_map, row, 0, landed, work.cluster);
        if (last >= 0) {
          const T* source = page_of<T>(args, __shfl_sync(kAllLanes, page, last), kv_head, kDim);
          copy_last_values<T, kDim>(groups + 2 * last, source, count % kPageTokens);
        }
        if (lane == 0) landed.arrive_expecting(kPageBytes * (kTokens / kPageTokens - (last >= 0 ? 1 : 0)));
        // After the first keys, whose slot is free sooner.
        if (is_value || first != order.first_of(0)) continue;
        Barrier& queries_landed = shared.query_ring.claim(items++);
        if (is_elected()) {
          queries_landed.arrive_expecting(sizeof(shared.queries));
          tma_load<false>(shared.queries, work.query_map, item.first_row, item.head * kDim / 64, queries_landed);
        }
      }
    }
  });
}

// One warpgroup's 64 rows. Warp w has rows 16w and up.
template <class T, int kDim, bool kInvariant>
class Consumer {
  using Memory = Shared<kDim, kInvariant>;

 public:
  __device__ Consumer(const Work& work, Memory& shared, int warp) : work_(work), shared_(shared), warp_(warp) {
    if (warpgroup() == 1) pass_tensor_cores();
  }

  __device__ __forceinline__ void attend(const Item& item) {
    Softmax softmax;
    Weights weights;
    Folded<Softmax, kOwn> folded;
    const TileOrder<kTokens, kInvariant> order{item.oldest, item.context};
    int before = order.first_of(0), first = order.after(before);
    shared_.query_ring.wait(items_);
    shared_.token_rings[0].wait(turn_);
    start_scores(softmax);
    wgmma_wait<0>();
    weigh(softmax, item, before, first >= item.context);
    weights.take(softmax);
#pragma unroll 1
    for (int next; first < item.context; before = first, first = next) {
      next = order.after(first);
      shared_.token_rings[0].wait(++turn_);
      await_tensor_cores();
      start_scores(softmax);
      start_mixing(softmax, weights, turn_ - 1);
      pass_tensor_cores();
      wgmma_wait<1>();
      const float2 top = softmax.top, total = softmax.total;
      if (order.ends_stream(before)) softmax.restart();
      const float2 fade = weigh(softmax, item, first, next >= item.context);
      pin(softmax.scores);
      // It passes at once, but its branch keeps ptxas from moving the wait for the products ahead of the softmax.
      shared_.token_rings[1].wait(turn_ - 1);
      finish_mixing(softmax, turn_ - 1);
      if (order.ends_stream(before)) {
        folded.take(softmax, top, total);
      } else if (__any_sync(kAllLanes, fade.x != 1 || fade.y != 1)) {
        softmax.fade(fade);  // Deep into a context, few tiles bring a row a new largest score.
      }
      weights.take(softmax);
    }
    start_mixing(softmax, weights, turn_);
    finish_mixing(softmax, turn_++);
    if (kInvariant) folded.take(softmax, softmax.top, softmax.total), folded.give(softmax);
    store(softmax, item);
  }

 private:
  static constexpr int kRows = block_rows(kDim), kTokens = Memory::kTokens, kSlots = Memory::kSlots,
                       kOwn = std::min(kDim, 256);
  static constexpr int kGroupBytes = sizeof(typename Memory::Group);
  using Softmax = RunningSoftmax<T, kOwn, kTokens>;

  struct Weights {
    uint4 steps[kTokens / 16];

    __device__ void take(const Softmax& softmax) {
#pragma unroll
      for (int k = 0; k < kTokens / 16; ++k) steps[k] = softmax.packed_weights(k);
    }
  };

  __device__ int warpgroup() const { return warp_ / 4; }
  __device__ int first_row() const { return kOwn == kDim ? 64 * warpgroup() : 0; }
  __device__ int first_element() const { return kOwn == kDim ? 0 : kOwn * warpgroup(); }

  __device__ void await_tensor_cores() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup()), "n"(32 * kConsumerWarps) : "memory");
  }
  __device__ void pass_tensor_cores() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup()), "n"(32 * kConsumerWarps) : "memory");
  }

  __device__ __forceinline__ void start_scores(Softmax& softmax) const {
    const std::uint64_t queries = SharedTile<kRows>{shared_.queries}.operand(first_row(), 0);
    const std::uint64_t keys = smem_descriptor(shared_.tokens[0][turn_ % kSlots], 0, kGroupBytes);
    wgmma_fence();
    wgmma<T, false>(softmax.scores, queries, keys);
#pragma unroll
    for (int k = 16; k < kDim; k += 16)
      wgmma<T>(softmax.scores, queries + SharedTile<kRows>::offset(0, k), keys + SharedTile<8>::offset(0, k));
    wgmma_commit();
  }

  // For scores that have finished.
  __device__ __forceinline__ float2 weigh(Softmax& softmax, const Item& item, int first, bool is_last) {
    pin(softmax.scores);
    shared_.token_rings[0].release_in_cluster(turn_, work_.cluster);
    if (is_last) shared_.query_ring.release(items_++);
    const int lead = item.context - item.rows + first_row() - first;
    softmax.template hide_unseen<64>(lead, warp_ % 4 * 16, work_.args.window);
    return softmax.exponentiate(work_.args.score_scale);
  }

  __device__ __forceinline__ void start_mixing(Softmax& softmax, const Weights& weights, unsigned turn) const {
    constexpr int kWidth = std::min(kOwn, 128);
    const std::uint64_t values = smem_descriptor(shared_.tokens[1][turn % kSlots], first_element(), kGroupBytes);
    shared_.token_rings[1].wait(turn);
    pin(softmax.mixed);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kTokens / 16; ++k) {
#pragma unroll
      for (int element = 0; element < kOwn; element += kWidth) {
        wgmma_row_major<T, kWidth>(softmax.mixed + element / 8, weights.steps[k],
                                   values + 2 * k * kGroupBytes / 16 + SharedTile<8>::offset(0, element));
      }
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void finish_mixing(Softmax& softmax, unsigned turn) const {
    wgmma_wait<0>();
    pin(softmax.mixed);
    shared_.token_rings[1].release_in_cluster(turn, work_.cluster);
  }

  __device__ __forceinline__ void store(Softmax& softmax, const Item& item) const {
    const int row = first_row() + warp_ % 4 * 16;
    softmax.normalize(sink_of(work_.args, item.head));
    T* first = row_of<T>(work_.args.output, item.first_row + row) + item.head * kDim + first_element();
    store_results<kOwn / 8>(first, work_.args.output.stride, item.rows - row, kOwn, {shared_.staging[warp_]},
                            [&](int i) { return softmax.mixed[i]; });
  }

  const Work& work_;
  Memory& shared_;
  int warp_;
  unsigned items_ = 0, turn_ = 0;
};

#endif

template <class T, int kDim, bool kInvariant>
__global__ void __launch_bounds__(kThreads, 1) prefill_wgmma_kernel(const __grid_constant__ Work work) {
#if YOKE_WGMMA
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kDim, kInvariant>*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(work.query_map);
    prefetch_tensor_map(work.cache_map);
    shared.query_ring.initialize(kConsumerWarps);
    for (auto& ring : shared.token_rings) ring.initialize(kConsumerWarps * work.cluster);
    fence_async_proxy();
  }
  work.cluster > 1 ? await_cluster_barriers() : __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  if (warp >= kConsumerWarps) {
    release_registers<40>();
    if (warp == kConsumerWarps) produce<T>(work, shared);
  } else {
    take_registers<232>();
    Consumer<T, kDim, kInvariant> consumer(work, shared, warp);
    for_each_item<block_rows(kDim)>(work, [&](const Item& item) { consumer.attend(item); });
    if (work.cluster > 1) leave_cluster();
  }
#endif
}

template <class T, int kDim, bool kInvariant = false>
void start_prefill(const Launch& launch, const AttentionArgs& args, const SpanPart* tiles, int count) {
  constexpr int kRows = block_rows(kDim), kPanels = kDim / 64;
  const HeadLayout& heads = args.heads;
  const bool pairs_up = (heads.query_heads | heads.group_size | heads.group_offset) % 2 == 0;
  const int cluster = pairs_up ? 2 : 1;
  const Work work{
      .query_map = make_tensor_map(args.queries.data, {{{args.queries.count, sizeof(T) * args.queries.stride, kRows},
                                                        {args.heads.query_heads * kPanels, 128, kPanels},
                                                        {1, 128, 1}}}),
      .cache_map = make_cache_map(args.cache, kDim),
      .args = args,
      .tiles = tiles,
      .items = count * (kPrefillTileRows / kRows) * args.heads.query_heads,
      .cluster = cluster};
  start_clusters(launch, prefill_wgmma_kernel<T, kDim, kInvariant>,
                 std::min(work.items, std::max(launch.multiprocessors / cluster, 1) * cluster), cluster, kThreads,
                 sizeof(Shared<kDim, kInvariant>), work);
}

}  // namespace

void attend_prefill_wgmma(const Launch& launch, const AttentionArgs& args, const SpanPart* tiles, int count) {
  const int dim = args.heads.head_dim;
  with_element(launch.dtype, [&]<class T>(T) {
    if (args.invariant)
      return (dim == 64 ? start_prefill<T, 64, true> : start_prefill<T, 128, true>)(launch, args, tiles, count);
    (dim == 64    ? start_prefill<T, 64>
     : dim == 128 ? start_prefill<T, 128>
     : dim == 256 ? start_prefill<T, 256>
                  : start_prefill<T, 512>)(launch, args, tiles, count);
  });
}

}  // namespace yoke::cuda
