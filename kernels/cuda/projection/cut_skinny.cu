// The projection of a few rows by a matrix with cuts, on Hopper. A block fills a multiprocessor and takes some strips
// of 8 pairs. Each warp multiplies one part of their columns, and one more streams the codes, from before the previous
// kernel ends. A stage has one K tile of each part of a strip.
#include <algorithm>

#include "kernels/cuda/projection/epilogue.cuh"
#include "kernels/cuda/projection/lane_order.cuh"
#include "kernels/cuda/tma.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kStripPairs = 8, kMaxStages = 8, kThreads = 32 * (kMaxParts + 1);
// A warp takes every strip past a chunk of its inputs. A spare vector in each row of that spreads the banks.
constexpr int kChunk = 2 * kTileK, kChunkRowVectors = kChunk / 8 + 1;

template <class T>
struct alignas(1024) Shared {
  Barrier filled[kMaxStages], released[kMaxStages];
  PairTarget<T> first_targets[32 * kMaxParts];
  // The stages follow, and then what Work::*_at say.
};

struct Work {
  CUtensorMap weight_map;
  Weights weights;
  Rows input;
  Epilogue epilogue;
  int cut, parts;
  int strips;  // Of a block, at most.
  int stages;
  // In bytes from the first stage.
  int inputs_at;  // [one or two chunks, parts, input rows, kChunkRowVectors]
  int sums_at;    // [strips, parts, 8 pairs, input rows / 2] of an MMA's results
  int groups_at;  // [strips, 16 weight rows, groups]

  [[nodiscard]] constexpr int row_pairs() const { return (input.count + 1) / 2; }
  __device__ int first_strip(unsigned block) const { return weights.rows / (2U * kStripPairs) * block / gridDim.x; }
};

#if YOKE_WGMMA

template <class T, int kRun, int kGroupRuns>
class Block {
 public:
  __device__ explicit Block(const Work& work)
      : work_(work),
        shared_(dynamic_shared<Shared<T>>()),
        first_pair_(work.first_strip(blockIdx.x) * kStripPairs),
        strips_(work.first_strip(blockIdx.x + 1) - first_pair_ / kStripPairs) {
    if (threadIdx.x < work.stages) {
      shared_.filled[threadIdx.x].initialize(1);
      shared_.released[threadIdx.x].initialize(work.parts);
      fence_async_proxy();
    }
    __syncthreads();
  }

  // One lane calls it. A strip's scales come with its first stage.
  __device__ void stream_codes() {
    const int distance = work_.epilogue.pair_distance, half_words = kStripPairs * work_.weights.group_count();
    Cursor at;
    for (int chunk = 0; chunk < work_.cut; chunk += kChunk) {
      for (int strip = 0; strip < strips_; ++strip) {
        const int pair = first_pair_ + strip * kStripPairs, row = rows_of_pair(work_.epilogue, pair).x;
        for (int column = chunk; column < min(chunk + kChunk, work_.cut); column += kTileK, at.advance(work_.stages)) {
          if (at.lap == 1 && at.stage == 0) wait_for_previous_kernel();  // So that the bounded wait does not span it.
          if (at.lap > 0) shared_.released[at.stage].wait(at.lap - 1);
          Barrier& filled = shared_.filled[at.stage];
          const int parts = work_.parts - (column + (work_.parts - 1) * work_.cut >= work_.weights.columns ? 1 : 0);
          filled.arrive_expecting(parts * kTileBytes + (column == 0 ? 2 * half_words * sizeof(unsigned) : 0));
          for (int half = 0; column == 0 && half < 2; ++half) {
            bulk_load(region<unsigned>(work_.groups_at) + (2 * strip + half) * half_words,
                      work_.weights.groups + (row + half * max(distance, kStripPairs)) * work_.weights.group_count(),
                      half_words * sizeof(unsigned), evict_first(), filled);
          }
#pragma unroll 1
          for (int part = 0; part < parts; ++part) {
            tma_load<true>(tile(at, part), work_.weight_map, distance == 1 ? pair : row,
                           (part * work_.cut + column) / kPanelColumns, filled);
          }
        }
      }
    }
  }

  // All but the last warp call the rest.
  __device__ void find_first_targets() {
    if (threadIdx.x < outputs()) shared_.first_targets[threadIdx.x] = target_of(threadIdx.x);
  }

  __device__ void multiply(int part) {
    const int lane = threadIdx.x % 32, begin = part * work_.cut, end = min(begin + work_.cut, work_.weights.columns);
    // Neighbouring rows of the MMA take pairs whose codes lie in different banks.
    const int pair = lane / 8 + lane / 4 % 2 * 4;
    const unsigned own_codes = kept(pair * 128 + (lane % 4 ^ pair) * 16);
    const unsigned own_input = kept(min(lane % 8, work_.input.count - 1) * kChunkRowVectors + lane / 8);
    // A pair's four lanes read two groups of its two rows at a time.
    const int weight_row = work_.epilogue.pair_distance == 1 ? 2 * pair + lane % 2 : pair + lane % 2 * kStripPairs;
    const unsigned own_groups = kept(weight_row * work_.weights.group_count());
    const bool has_sums = lane % 4 < work_.row_pairs();
    fetch_inputs(part, begin);
    Cursor at;
#pragma unroll 1
    for (int chunk = begin; chunk < begin + work_.cut; chunk += kChunk) {
      cp_async_wait<0>();
      __syncwarp();
      if (chunk + kChunk < end) fetch_inputs(part, chunk + kChunk);
      const int tiles = min(kChunk, begin + work_.cut - chunk) / kTileK;
      const uint4* inputs = staged_inputs(part, chunk) + own_input;
      const unsigned* groups = region<unsigned>(work_.groups_at) + own_groups;
      float4* stored = part_sums(0, part, pair) + lane % 4;
#pragma unroll 1
      for (int strip = 0; strip < strips_; ++strip) {
        float4 sums = has_sums && chunk > begin ? *stored : float4{};
#pragma unroll 1
        for (int i = 0; i < tiles; ++i, at.advance(work_.stages)) {
          shared_.filled[at.stage].wait(at.lap);
          if (chunk + i * kTileK < end)
            multiply_tile(tile(at, part), own_codes, groups, chunk + i * kTileK, inputs + i * (kTileK / 8), sums);
          __syncwarp();
          if (lane == 0) shared_.released[at.stage].arrive();
        }
        if (has_sums) *stored = sums;
        stored += work_.parts * kStripPairs * work_.row_pairs();
        groups += 2 * kStripPairs * work_.weights.group_count();
      }
    }
  }

  __device__ void store() {
    sync_threads<1, 32 * kMaxParts>();
#pragma unroll 1
    for (int output = threadIdx.x; output < outputs(); output += 32 * kMaxParts) {
      const PairTarget<T> target = output == threadIdx.x ? shared_.first_targets[output] : target_of(output);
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
  static constexpr int kPanelColumns = 8 * kRun, kPanels = kTileK / kPanelColumns, kGroupColumns = kRun * kGroupRuns;
  static constexpr int kTileBytes = 2 * kPanels * kStripPairs * 128;  // [2 rows of a pair, panels, 8 pairs, 128]

  template <class Element>
  __device__ Element* region(int at) const {
    return reinterpret_cast<Element*>(reinterpret_cast<std::byte*>(&shared_ + 1) + at);
  }
  __device__ std::byte* tile(const Cursor& at, int part) const {
    return region<std::byte>((at.stage * work_.parts + part) * kTileBytes);
  }
  __device__ uint4* staged_inputs(int part, int chunk) const {
    const unsigned buffer = static_cast<unsigned>(chunk - part * work_.cut) / kChunk % 2;
    return region<uint4>(work_.inputs_at) + (buffer * work_.parts + part) * work_.input.count * kChunkRowVectors;
  }
  __device__ float4* part_sums(int strip, int part, int pair) const {
    return region<float4>(work_.sums_at) + ((strip * work_.parts + part) * kStripPairs + pair) * work_.row_pairs();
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

  // Past the last column the inputs are zero.
  __device__ void fetch_inputs(int part, int chunk) const {
    const int lane = threadIdx.x % 32, left = min(work_.weights.columns, (part + 1) * work_.cut) - chunk - 8 * lane;
    uint4* to = staged_inputs(part, chunk) + lane;
    const uint4* from = row_of<uint4>(work_.input, 0) + chunk / 8 + (left > 0 ? lane : 0);
#pragma unroll 1
    for (int row = 0; row < work_.input.count; ++row, from += work_.input.stride / 8, to += kChunkRowVectors) {
      cp_async(to, from, left > 0);
      cp_async(to + 32, left > kTileK ? from + 32 : from, left > kTileK);
    }
    cp_async_commit();
  }

  __device__ void multiply_tile(const std::byte* codes, unsigned own, const unsigned* groups, unsigned first_column,
                                const uint4* inputs, float4& sums) const {
    constexpr int kSpans = 2 * kPanels, kGroups = kTileK / kGroupColumns;
    uint4 low[kSpans], high[kSpans];
    uint2 scales[kGroups];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const std::byte* first = codes + (own ^ span % 2 * 64) + span / 2 * kStripPairs * 128;
      low[span] = *reinterpret_cast<const uint4*>(first);
      high[span] = *reinterpret_cast<const uint4*>(first + kTileBytes / 2);
    }
#pragma unroll
    for (int i = 0; i < kGroups; i += 2) {
      const unsigned column = min(first_column + (i + threadIdx.x % 4 / 2) * kGroupColumns, work_.weights.columns - 1);
      const auto of_lane = [word = groups[column >> work_.weights.group_shift]](int t) {
        return __shfl_sync(kAllLanes, word, t, 4);
      };
      scales[i] = {of_lane(0), of_lane(1)}, scales[i + 1] = {of_lane(2), of_lane(3)};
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
  Shared<T>& shared_;
  const int first_pair_, strips_;
};

#endif

// It leaves registers for the norm and for attention.
template <class T, int kRun, int kGroupRuns>
__global__ void __maxnreg__(96) cut_skinny_kernel(const __grid_constant__ Work work) {
#if YOKE_WGMMA
  release_next_kernel();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) prefetch_tensor_map(work.weight_map);
  Block<T, kRun, kGroupRuns> block(work);
  if (warp == kMaxParts) {
    if (is_elected()) block.stream_codes();
    return;
  }
  block.find_first_targets();
  wait_for_previous_kernel();
  if (warp < work.parts) block.multiply(warp);
  block.store();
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

template <class T, int kRun, int kGroupRuns>
void start_cut_skinny(const Launch& launch, const Projection& projection) {
  // Attention should fit beside a block, but not a second block: those that start early would crowd together.
  constexpr int kLeastBytes = 114 << 10, kWantedBytes = 120 << 10, kMostBytes = 227 << 10, kFewestStages = 3;
  const auto& [plan, weights, input, epilogue, input_scales] = projection;
  const int panels = kTileK / (8 * kRun), strips = weights.rows / 2 / kStripPairs;
  Work work{.weight_map = map_of_pairs(weights, epilogue.pair_distance, panels),
            .weights = weights,
            .input = input,
            .epilogue = epilogue,
            .cut = plan.cut,
            .parts = ceil_div(weights.columns, plan.cut)};
  const int stage_bytes = work.parts * panels * 2 * kStripPairs * 128;
  const int input_bytes = (plan.cut > kChunk ? 2 : 1) * work.parts * input.count * kChunkRowVectors * sizeof(uint4);
  const int sum_bytes = work.parts * kStripPairs * work.row_pairs() * sizeof(float4);
  const int strip_bytes = sum_bytes + 2 * kStripPairs * weights.group_count() * sizeof(unsigned);
  const int fixed_bytes = sizeof(Shared<T>) + input_bytes;
  const int most_strips = std::max((kMostBytes - fixed_bytes - kFewestStages * stage_bytes) / strip_bytes, 1);
  const int blocks = std::min(strips, ceil_div(strips, most_strips * launch.multiprocessors) * launch.multiprocessors);
  work.strips = ceil_div(strips, blocks);
  const int taken = fixed_bytes + work.strips * strip_bytes;
  work.stages = std::min({std::max((kWantedBytes - taken) / stage_bytes, kFewestStages + 1),
                          (kMostBytes - taken) / stage_bytes, work.strips * plan.cut / kTileK, kMaxStages});
  work.inputs_at = work.stages * stage_bytes;
  work.sums_at = work.inputs_at + input_bytes;
  work.groups_at = work.sums_at + work.strips * sum_bytes;
  start(launch, cut_skinny_kernel<T, kRun, kGroupRuns>, blocks, kThreads, std::max(taken + work.inputs_at, kLeastBytes),
        work);
}

}  // namespace

void project_cut_skinny(const Launch& launch, const Projection& projection) {
  with_element(launch.dtype, [&]<class T>(T) {
    with_code_runs(projection.weights, [&]<int kRun, int kGroupRuns>(CodeRuns<kRun, kGroupRuns>) {
      start_cut_skinny<T, kRun, kGroupRuns>(launch, projection);
    });
  });
}

}  // namespace yoke::cuda
