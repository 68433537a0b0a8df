// The projection of a few rows by a matrix with cuts, on Hopper. A block fills a multiprocessor and takes some strips
// of 8 pairs. A team of warps takes one strip in each round, with a warp for each part of K. Every warp streams its own
// codes through a ring of K tiles, from before the previous kernel ends.
#include <algorithm>

#include "kernels/cuda/projection/epilogue.cuh"
#include "kernels/cuda/projection/lane_order.cuh"
#include "kernels/cuda/tma.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kMaxWarps = 16, kMaxSlots = 4;
// The scales of a strip's 16 rows in one group. A spare pair spreads the banks.
constexpr int kGroupPairs = kStripPairs + 1;

struct alignas(1024) Shared {
  Barrier landed[kMaxWarps][kMaxSlots];
  // The warps' rings follow, and then what Work::*_at say.
};

struct Work {
  CUtensorMap weight_map;
  Weights weights;
  Rows input;
  Epilogue epilogue;
  int cut, parts, teams;
  int slots;        // Of a ring.
  int early_slots;  // The others are first filled once the inputs have landed.
  int chunk;        // The inputs of each part are staged this many columns at a time.
  // In bytes from the first ring.
  int inputs_at;  // [one or two chunks, parts, input rows, chunk_row_vectors()]
  int sums_at;    // [strips, parts, 8 pairs, input rows / 2] of an MMA's results
  int groups_at;  // [strips, groups, kGroupPairs]

  [[nodiscard]] constexpr int row_pairs() const { return (input.count + 1) / 2; }
  [[nodiscard]] constexpr int chunk_row_vectors() const { return chunk / 8 + 1; }  // The spare spreads the banks.
  [[nodiscard]] constexpr int staged_vectors() const { return input.count * chunk_row_vectors(); }
  __device__ int first_strip(unsigned block) const { return weights.rows / (2U * kStripPairs) * block / gridDim.x; }
};

// [2 rows of a pair, panels, 8 pairs, 128 bytes]
constexpr int tile_panels(int run) { return kTileK / (8 * run); }
constexpr int tile_bytes(int run) { return 2 * tile_panels(run) * kStripPairs * 128; }

#if YOKE_WGMMA

// What one warp does. Constructing it starts the loads of weights. A slot has kSlotTiles K tiles: one, or two of int4.
template <class T, int kRun, int kGroupRuns, int kSlotTiles>
class Warp {
 public:
  __device__ explicit Warp(const Work& work)
      : work_(work),
        shared_(dynamic_shared<Shared>()),
        warp_(__shfl_sync(kAllLanes, threadIdx.x / 32, 0)),
        team_(static_cast<unsigned>(warp_) / work.parts),
        part_(warp_ - team_ * work.parts),
        begin_(part_ * work.cut),
        end_(min(begin_ + work.cut, work.weights.columns)),
        first_pair_(work.first_strip(blockIdx.x) * kStripPairs),
        strips_(work.first_strip(blockIdx.x + 1) - first_pair_ / kStripPairs),
        unfetched_strip_(team_),
        unfetched_column_(begin_) {
    if (threadIdx.x % 32 < work.slots) shared_.landed[warp_][threadIdx.x % 32].initialize(1);
    fence_async_proxy();
    fetch_codes(0);
    fetch_groups();
#pragma unroll 1
    for (int slot = 1; slot < work.early_slots; ++slot) fetch_codes(slot);
    if (threadIdx.x < outputs()) first_target_ = target_of(threadIdx.x);
  }

  __device__ void multiply() {
    const int lane = threadIdx.x % 32;
    // Neighbouring rows of the MMA take pairs whose codes lie in different banks.
    const int pair = lane / 8 + lane / 4 % 2 * 4;
    const unsigned own_codes = kept(pair * 128 + (lane % 4 ^ pair) * 16);
    const unsigned own_input = kept(min(lane % 8, work_.input.count - 1) * work_.chunk_row_vectors() + lane / 8);
    const bool in_chunks = work_.chunk < work_.cut;
    int buffer = 0, unused_slot = work_.early_slots;
    fetch_inputs(begin_, buffer);
    Cursor at;
#pragma unroll 1
    for (int first = 0; first < strips_; first += work_.teams) {
      const int strip = first + team_;
      const uint2* groups = strip_groups(strip) + pair;
      float4 sums{};
#pragma unroll 1
      for (int chunk = begin_; chunk < begin_ + work_.cut; chunk += work_.chunk) {
        if (in_chunks || first == 0) cp_async_wait<0>(), __syncthreads();
#pragma unroll 1
        for (; unused_slot < work_.slots; ++unused_slot) fetch_codes(unused_slot);
        const uint4* inputs = staged_inputs(buffer) + own_input;
        const bool is_last = chunk + work_.chunk >= begin_ + work_.cut;
        if (in_chunks && (!is_last || first + work_.teams < strips_))
          fetch_inputs(is_last ? begin_ : chunk + work_.chunk, buffer ^= 1);
        const int end = strip < strips_ ? min(chunk + work_.chunk, end_) : 0;
#pragma unroll 1
        for (int column = chunk; column < end; column += kSlotColumns, at.advance(work_.slots)) {
          shared_.landed[warp_][at.stage].wait(at.lap);
#pragma unroll
          for (int i = 0; i < kSlotTiles; ++i, inputs += kTileK / 8) {
            if (i > 0 && column + i * kTileK >= end) break;
            multiply_tile(tile(at.stage, i), own_codes, groups, column + i * kTileK, inputs, sums);
          }
          fetch_codes(at.stage);
        }
      }
      if (strip < strips_ && lane % 4 < work_.row_pairs()) part_sums(strip, part_, pair)[lane % 4] = sums;
    }
  }

  __device__ void store() const {
    __syncthreads();
#pragma unroll 1
    for (int output = threadIdx.x; output < outputs(); output += blockDim.x) {
      const PairTarget<T> target = output == threadIdx.x ? first_target_ : target_of(output);
      const int3 place = place_of(output);
      float2 total = target.bias;
#pragma unroll
      for (int part = 0; part < kMaxParts; ++part) {
        const float* sums = &part_sums(place.x, min(part, work_.parts - 1), place.y)[place.z / 2].x + place.z % 2;
        const float2 added{sums[0], sums[2]};
        if (part < work_.parts) total = total + added;
      }
      // As the separate RoPE would read them.
      if (work_.epilogue.kind == Epilogue::Kind::rotated) total = unpack<T>(pack<T>(total.x, total.y));
      target.store(work_.epilogue, total);
    }
  }

 private:
  static constexpr int kTileBytes = tile_bytes(kRun), kGroupColumns = kRun * kGroupRuns,
                       kSlotColumns = kSlotTiles * kTileK;

  template <class Element>
  __device__ Element* region(int at) const {
    return reinterpret_cast<Element*>(reinterpret_cast<std::byte*>(&shared_ + 1) + at);
  }
  __device__ std::byte* tile(int slot, int i) const {
    return region<std::byte>(((warp_ * work_.slots + slot) * kSlotTiles + i) * kTileBytes);
  }
  __device__ uint4* staged_inputs(int buffer) const {
    return region<uint4>(work_.inputs_at) + (buffer * work_.parts + part_) * work_.staged_vectors();
  }
  __device__ float4* part_sums(int strip, int part, int pair) const {
    return region<float4>(work_.sums_at) + ((strip * work_.parts + part) * kStripPairs + pair) * work_.row_pairs();
  }
  __device__ uint2* strip_groups(int strip) const {
    return region<uint2>(work_.groups_at) + strip * work_.weights.group_count() * kGroupPairs;
  }

  __device__ int outputs() const { return strips_ * kStripPairs * work_.input.count; }
  // Its strip, its pair there, and its input row.
  __device__ int3 place_of(unsigned output) const {
    const unsigned rest = output / kStripPairs, strip = __fdividef(rest + 0.5F, work_.input.count);
    return make_int3(strip, output % kStripPairs, rest - strip * work_.input.count);
  }
  __device__ PairTarget<T> target_of(int output) const {
    const int3 place = place_of(output);
    return PairTarget<T>::find(work_.weights.bias, work_.epilogue, place.z,
                               first_pair_ + place.x * kStripPairs + place.y);
  }

  // The warp's next K tile, if it has one.
  __device__ void fetch_codes(int slot) {
    __syncwarp();
    if (unfetched_strip_ < strips_ && is_elected()) {
      const int pair = first_pair_ + unfetched_strip_ * kStripPairs;
      Barrier& landed = shared_.landed[warp_][slot];
      const int row = work_.epilogue.pair_distance == 1 ? pair : rows_of_pair(work_.epilogue, pair).x;
      const int panel = static_cast<unsigned>(unfetched_column_) / (8 * kRun);
      const bool has_second = kSlotTiles > 1 && unfetched_column_ + kTileK < end_;
      landed.arrive_expecting(has_second ? 2 * kTileBytes : kTileBytes);
      tma_load<true>(tile(slot, 0), work_.weight_map, row, panel, landed);
      if (has_second) tma_load<true>(tile(slot, 1), work_.weight_map, row, panel + 1, landed);
    }
    __syncwarp();
    unfetched_column_ += kSlotColumns;
    if (unfetched_column_ >= end_) unfetched_column_ = begin_, unfetched_strip_ += work_.teams;
  }

  // All of the block's, a pair to a warp. They land with the first inputs.
  __device__ void fetch_groups() const {
    const int count = work_.weights.group_count();
#pragma unroll 1
    for (unsigned pair = warp_; pair < strips_ * kStripPairs; pair += blockDim.x / 32) {
      const int2 rows = rows_of_pair(work_.epilogue, first_pair_ + pair);
      uint2* to = strip_groups(pair / kStripPairs) + pair % kStripPairs;
#pragma unroll 1
      for (int group = threadIdx.x % 32; group < count; group += 32) {
        cp_async_cached(&to[group * kGroupPairs].x, work_.weights.groups + (rows.x * count + group));
        cp_async_cached(&to[group * kGroupPairs].y, work_.weights.groups + (rows.y * count + group));
      }
    }
  }

  // A part's warps divide its chunk. Past the last column the inputs are zero.
  __device__ void fetch_inputs(int chunk, int buffer) const {
#pragma unroll 1
    for (int vector = 32 * team_ + threadIdx.x % 32; vector < work_.chunk / 8; vector += 32 * work_.teams) {
      const bool exists = chunk + 8 * vector < end_;
      uint4* to = staged_inputs(buffer) + vector;
      const uint4* from = row_of<uint4>(work_.input, 0) + (exists ? chunk / 8 + vector : 0);
#pragma unroll 1
      for (int row = 0; row < work_.input.count; ++row, from += work_.input.stride / 8, to += work_.chunk_row_vectors())
        cp_async(to, from, exists);
    }
    cp_async_commit();
  }

  __device__ void multiply_tile(const std::byte* codes, unsigned own, const uint2* groups, unsigned first_column,
                                const uint4* inputs, float4& sums) const {
    constexpr int kSpans = 2 * tile_panels(kRun), kGroups = kTileK / kGroupColumns;
    uint2 scales[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const unsigned column = min(first_column + i * kGroupColumns, work_.weights.columns - 1);
      scales[i] = groups[(column >> work_.weights.group_shift) * kGroupPairs];
    }
    uint4 low[kSpans], high[kSpans];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const std::byte* first = codes + (own ^ span % 2 * 64) + span / 2 * kStripPairs * 128;
      low[span] = *reinterpret_cast<const uint4*>(first);
      high[span] = *reinterpret_cast<const uint4*>(first + kTileBytes / 2);
    }
#pragma unroll
    for (int column = 0; column < kTileK; column += 32) {
      uint4 operands[2];
#pragma unroll
      for (int i = 0; i < 32 / kRun; ++i) {
        const int run = column / kRun + i;
        expand_words<T, kRun>(word_of(low[run / 4], run % 4), word_of(high[run / 4], run % 4),
                              scales[run / kGroupRuns].x, scales[run / kGroupRuns].y, operands + i);
      }
      const uint4 columns = ldmatrix<false>(inputs + column / 8);
      mma<T>(sums, operands[0], columns.x, columns.y);
      mma<T>(sums, operands[1], columns.z, columns.w);
    }
  }

  const Work& work_;
  Shared& shared_;
  const int warp_, team_, part_, begin_, end_, first_pair_, strips_;
  int unfetched_strip_, unfetched_column_;
  PairTarget<T> first_target_;
};

#endif

// It leaves registers for the norm and for attention.
template <class T, int kRun, int kGroupRuns, int kSlotTiles>
__global__ void __maxnreg__(72) cut_skinny_kernel(const __grid_constant__ Work work) {
#if YOKE_WGMMA
  release_next_kernel();
  Warp<T, kRun, kGroupRuns, kSlotTiles> warp(work);
  wait_for_previous_kernel();
  warp.multiply();
  warp.store();
#endif
}

// Rows that make a pair are neighbours, or else eight pairs' first rows are.
CUtensorMap map_of_pairs(const Weights& weights, int pair_distance, int tile_panels) {
  const std::size_t row_bytes = weights.row_bytes();
  const Axis pairs = pair_distance == 1 ? Axis{weights.rows / 2, 2 * row_bytes, kStripPairs}
                                        : Axis{weights.rows - pair_distance, row_bytes, kStripPairs};
  return make_tensor_map(
      weights.values, {{pairs, {ceil_div<int>(row_bytes, 128), 128, tile_panels}, {2, pair_distance * row_bytes, 2}}});
}

template <class T, int kRun, int kGroupRuns, int kSlotTiles>
void start_cut_skinny(const Launch& launch, const Projection& projection) {
  // Attention should fit beside a block, but not a second block: those that start early would crowd together.
  constexpr int kLeastBytes = 114 << 10, kWantedBytes = 168 << 10, kMostBytes = 227 << 10, kFewestSlots = 2;
  constexpr int kSlotColumns = kSlotTiles * kTileK, kSlotBytes = kSlotTiles * tile_bytes(kRun);
  constexpr int kChunkBytes = kSlotBytes > 2048 ? 32 << 10 : 64 << 10;
  // Expanding int4 takes longer than reading it, and a full ring would only hold up the inputs and the kernel before.
  constexpr int kEarlySlots = kRun == 32 ? 2 / kSlotTiles : kMaxSlots;
  const auto& [plan, weights, input, epilogue, input_scales] = projection;
  const int all_strips = weights.rows / 2 / kStripPairs, parts = ceil_div(weights.columns, plan.cut);
  Work work{.weight_map = map_of_pairs(weights, epilogue.pair_distance, tile_panels(kRun)),
            .weights = weights,
            .input = input,
            .epilogue = epilogue,
            .cut = plan.cut,
            .parts = parts,
            .chunk = std::min(kChunkBytes / (2 * parts * input.count * kSlotColumns) * kSlotColumns, plan.cut)};
  const int input_bytes = (work.chunk < plan.cut ? 2 : 1) * parts * work.staged_vectors() * sizeof(uint4);
  const int sum_bytes = parts * kStripPairs * work.row_pairs() * sizeof(float4);
  const int strip_bytes = sum_bytes + weights.group_count() * kGroupPairs * sizeof(uint2);
  for (int waves = 1;; ++waves) {
    const int blocks = std::min(all_strips, waves * launch.multiprocessors), strips = ceil_div(all_strips, blocks);
    const int rounds = ceil_div(strips, kMaxWarps / parts);
    work.teams = ceil_div(strips, rounds);
    const int taken = sizeof(Shared) + input_bytes + strips * strip_bytes, slot_bytes = work.teams * parts * kSlotBytes;
    const int most_slots = (kMostBytes - taken) / slot_bytes;
    if (most_slots < kFewestSlots && strips > 1) continue;
    work.slots = std::min({std::max((kWantedBytes - taken) / slot_bytes, kFewestSlots), most_slots,
                           rounds * ceil_div(plan.cut, kSlotColumns), kMaxSlots});
    work.early_slots = std::min(work.slots, kEarlySlots);
    work.inputs_at = work.slots * slot_bytes;
    work.sums_at = work.inputs_at + input_bytes;
    work.groups_at = work.sums_at + strips * sum_bytes;
    return start(launch, cut_skinny_kernel<T, kRun, kGroupRuns, kSlotTiles>, blocks, 32 * work.teams * parts,
                 std::max(taken + work.inputs_at, kLeastBytes), work);
  }
}

}  // namespace

void project_cut_skinny(const Launch& launch, const Projection& projection) {
  with_element(launch.dtype, [&]<class T>(T) {
    with_code_runs(projection.weights, [&]<int kRun, int kGroupRuns>(CodeRuns<kRun, kGroupRuns>) {
      // A long chain of int4 takes two tiles at a time, for fewer instructions. Parts need that room for their inputs.
      (projection.has_parts() ? start_cut_skinny<T, kRun, kGroupRuns, 1>
                              : start_cut_skinny<T, kRun, kGroupRuns, kRun / 16>)(launch, projection);
    });
  });
}

}  // namespace yoke::cuda
