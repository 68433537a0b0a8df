// Sampling without a sort, in three kernels: survey the logits, find where truncation cuts, and take the arg max of
// the noised logits above the cut. Sums are integers or have a fixed order, so every rank and run draws the same token.
// A token's noise depends on its id alone, so without truncation each rank can draw from its own tokens, and a fourth
// kernel takes the best of the ranks' winners.
#include <cooperative_groups.h>

#include <algorithm>
#include <bit>
#include <cfloat>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/sample/sample.h"
#include "kernels/noise.h"

namespace yoke::cuda {
namespace {

constexpr int kMaxSlices = 64;
constexpr int kSliceThreads = 256;
constexpr int kCutThreads = 1024;
constexpr unsigned kMaxCutters = 8;

struct Candidate {
  float score = -INFINITY;
  int token = INT32_MAX;

  __device__ bool beats(const Candidate& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }
  __device__ Candidate operator+(const Candidate& other) const { return other.beats(*this) ? other : *this; }
};

struct Survey {
  Candidate top{-FLT_MAX, INT32_MAX};
  float bottom = FLT_MAX;  // Of the finite logits.
  float total = 0;         // Of exp(logit - top).

  __device__ Survey operator+(const Survey& other) const {
    const bool theirs = other.top.beats(top);
    const float fade = __expf(-fabsf(top.score - other.top.score));
    return {theirs ? other.top : top, fminf(bottom, other.bottom),
            theirs ? total * fade + other.total : total + other.total * fade};
  }
  __device__ float log_total() const { return total > 0 ? logf(total) : NAN; }
};

// Ranks a logit by its distance below the top, as an integer: evenly spread, so histograms see little contention.
struct Cut {
  float top;
  float keys_per_logit;
  unsigned last_key;

  __device__ unsigned key(float logit) const {
    return __float2uint_rz(__fmul_rn(__fsub_rn(top, logit), keys_per_logit));
  }
};

struct Scratch {
  Survey surveys[kMaxSlices];
  Candidate candidates[kMaxSlices];
  Cut cut;
  float top;
  float log_total;
  unsigned arrivals;
};
static_assert(sizeof(Scratch) <= kSampleScratchBytes);

// Every thread gets the block's sum.
template <class Value>
__device__ Value block_sum(Value value) {
  constexpr int kWords = sizeof(Value) / 4;
  __shared__ unsigned warp_sums[32][kWords];
  const auto warp_total = [](Value sum) {
    for (int distance = 16; distance > 0; distance /= 2) {
      unsigned words[kWords];
      memcpy(words, &sum, sizeof(sum));
      for (unsigned& word : words) word = __shfl_down_sync(kAllLanes, word, distance);
      Value other;
      memcpy(static_cast<void*>(&other), words, sizeof(other));
      sum = sum + other;
    }
    return sum;
  };
  const auto read = [&](int warp) {
    Value sum;
    memcpy(static_cast<void*>(&sum), warp_sums[warp], sizeof(sum));
    return sum;
  };
  value = warp_total(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) memcpy(warp_sums[threadIdx.x / 32], &value, sizeof(value));
  __syncthreads();
  if (threadIdx.x < 32) {
    value = warp_total(threadIdx.x < blockDim.x / 32 ? read(threadIdx.x) : Value{});
    __syncwarp();
    if (threadIdx.x == 0) memcpy(warp_sums[0], &value, sizeof(value));
  }
  __syncthreads();
  return read(0);
}

// The request of this block. Grids are (slices of the vocabulary, requests).
struct Row {
  const SampleArgs& args;
  const SampleHeader header = *args.header;
  const SampleRequest request = args.requests[blockIdx.y];
  Scratch& scratch = *reinterpret_cast<Scratch*>(static_cast<char*>(args.scratch) + blockIdx.y * kSampleScratchBytes);

  __device__ bool in_use() const { return blockIdx.y < header.requests; }
  __device__ bool is_greedy() const { return request.temperature <= 0; }
  __device__ int mask() const { return args.masks != nullptr ? args.mask_of_request[blockIdx.y] : -1; }
  __device__ bool is_edited() const { return request.edits > 0 || mask() >= 0; }
  __device__ bool needs_draw() const { return request.forced_token < 0 && (!is_greedy() || is_edited()); }
  __device__ int places() const { return min(request.top_logprobs, args.vocabulary); }
  __device__ bool is_sharded() const { return args.shard_samples != nullptr; }
  __device__ bool holds(int token) const { return !is_sharded() || token / args.shard == args.rank; }
  __device__ ShardSample& shard_sample(int rank) const { return args.shard_samples[rank * args.bucket + blockIdx.y]; }

  __device__ void publish(int token, float logprob) const {
    args.drawn_tokens[blockIdx.y] = token;
    header.results[blockIdx.y].chosen = {token, logprob};
  }
  __device__ void publish_likeliest(int place, Candidate candidate, const Survey& survey) const {
    header.results[blockIdx.y].top[place] = {min(candidate.token, args.vocabulary - 1),
                                             candidate.score - survey.top.score - survey.log_total()};
  }
  __device__ void report(int token, float unedited) const {
    if (!is_sharded()) return publish(token, unedited - scratch.top - scratch.log_total);
    ShardSample& mine = shard_sample(args.rank);
    mine.token = token;
    mine.logit = unedited;
    mine.edited_logit = holds(token) ? logit(token) : -INFINITY;
  }

  __device__ float* shard(int rank) const {
    return args.logits + (static_cast<std::size_t>(rank) * args.bucket + blockIdx.y) * args.stride;
  }
  __device__ float& logit(int token) const { return shard(token / args.shard)[token % args.shard]; }

  static constexpr int kBatch = 16;  // Logits in flight.

  // Calls body(visit) for each batch of this block's slice, or of the whole row. visit(each) calls each(token, logit).
  template <bool kWhole, class Body>
  __device__ void for_each_batch(Body body) const {
    const int slice = kWhole ? 0 : blockIdx.x, step = (kWhole ? 1 : gridDim.x) * blockDim.x * 4;
    const int end = is_sharded() ? (args.rank + 1) * args.shard : args.vocabulary;
    for (int rank = is_sharded() ? args.rank : 0; rank * args.shard < end; ++rank) {
      const int first = rank * args.shard, count = min(args.shard, args.vocabulary - first);
      for (int begin = (slice * blockDim.x + threadIdx.x) * 4; begin < count; begin += kBatch / 4 * step) {
        const auto index_at = [&](int i) { return begin + i / 4 * step + i % 4; };
        uint4 vectors[kBatch / 4];
#pragma unroll
        for (int i = 0; i < kBatch; i += 4) {
          if (index_at(i) < count) vectors[i / 4] = *reinterpret_cast<const uint4*>(shard(rank) + index_at(i));
        }
        body([&](auto each) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            if (index_at(i) < count) each(first + index_at(i), __uint_as_float(word_of(vectors[i / 4], i % 4)));
          }
        });
      }
    }
  }

  template <bool kWhole = false, class Body>
  __device__ void for_each_logit(Body body) const {
    for_each_batch<kWhole>([&](auto visit) { visit(body); });
  }

  // Of the logits in this block's slice that the cut keeps.
  template <class Body>
  __device__ void for_each_kept(const Cut& cut, Body body) const {
    for_each_batch<false>([&](auto visit) {
      float peak = -INFINITY;
      visit([&](int, float logit) { peak = fmaxf(peak, logit); });
      if (cut.key(peak) > cut.last_key) return;
      visit([&](int token, float logit) {
        if (cut.key(logit) <= cut.last_key) body(token, logit);
      });
    });
  }

  __device__ Survey survey() const {
    Survey sum;
    for_each_batch<false>([&](auto visit) {
      const float old_top = sum.top.score;
      visit([&](int token, float logit) {
        if (logit > sum.top.score) sum.top = {logit, token};
      });
      sum.total *= __expf(old_top - sum.top.score);
      // NaN or +inf makes the total NaN.
      visit([&](int, float logit) {
        sum.total += fast_exp2((logit - sum.top.score) * 1.44269504F);
        sum.bottom = fminf(sum.bottom, logit == -INFINITY ? FLT_MAX : logit);
      });
    });
    return block_sum(sum);
  }
};

// It must come before any token of this step is drawn. An edit that no longer applies keeps its negative token.
__device__ void resolve_pending_edit(const Row& row) {
  LogitEdit* edits = row.header.edits + row.request.first_edit;
  const int others = row.request.edits - 1;
  if (others < 0 || edits[others].token >= 0) return;
  const int token = row.args.drawn_tokens[pending_token(edits[others].token)];
  bool found = false;
  for (int i = threadIdx.x; i < others; i += kSliceThreads) {
    if (edits[i].token != token) continue;
    found = true;
    edits[i] = {token, edits[others].repetition, edits[i].bias_if_pending};
  }
  if (!__syncthreads_or(found) && threadIdx.x == 0) edits[others].token = token;
}

__global__ void __launch_bounds__(kSliceThreads) survey_kernel(const __grid_constant__ SampleArgs args) {
  const Row row{args};
  release_next_and_wait();
  if (!row.in_use()) return;
  if (blockIdx.x == 0) resolve_pending_edit(row);
  const Survey survey = row.survey();
  if (threadIdx.x == 0) row.scratch.surveys[blockIdx.x] = survey;
}

// A request's blocks of the cut kernel are a cluster, or one block where the GPU has no clusters.
__device__ void sync_cutters() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#else
  __syncthreads();
#endif
}

template <class Value>
__device__ Value read_from_cutter([[maybe_unused]] int block, const Value* shared) {
#if __CUDA_ARCH__ >= 900
  shared = cooperative_groups::this_cluster().map_shared_rank(shared, block);
#endif
  return *shared;
}

// Of a row's finite logits.
struct alignas(16) Extent {
  float top = -FLT_MAX;
  float bottom = FLT_MAX;
  float floor = FLT_MAX;  // Some given number of logits are at least this.

  __device__ Extent operator+(const Extent& other) const {
    return {fmaxf(top, other.top), fminf(bottom, other.bottom), fminf(floor, other.floor)};
  }
};

// The threads form `count` groups or more, and the least of the groups' largest logits is a floor that few others
// reach.
__device__ Extent measure_extent(const Row& row, int count) {
  __shared__ Extent of_block;
  Extent extent;
  row.for_each_logit([&](int, float logit) { extent = extent + Extent{logit, logit == -INFINITY ? FLT_MAX : logit}; });
  extent.floor = count <= kCutThreads ? extent.top : -FLT_MAX;
  for (int lanes = 2; lanes <= 32 && count <= kCutThreads / lanes; lanes *= 2)
    extent.floor = fmaxf(extent.floor, __shfl_xor_sync(kAllLanes, extent.floor, lanes / 2));
  extent = block_sum(extent);
  if (threadIdx.x == 0) of_block = extent;
  sync_cutters();
  for (int block = 0; block < gridDim.x; ++block) {
    const Extent other = read_from_cutter(block, &of_block);
    extent = {fmaxf(extent.top, other.top), fminf(extent.bottom, other.bottom), fmaxf(extent.floor, other.floor)};
  }
  sync_cutters();
  return extent;
}

// The smallest key at which the weights of all keys up to it reach target(their total), by radix selection.
// Only keys up to cut.last_key count.
template <class Weight, class Target>
__device__ unsigned select_key(const Row& row, const Cut& cut, Weight weight, Target target) {
  constexpr int kBins = 2 * kCutThreads;
  // Shared memory has no native 64-bit add.
  __shared__ __align__(8) unsigned low_words[kBins], carries[kBins];
  __shared__ std::uint64_t warp_totals[32], still_needed;
  __shared__ unsigned chosen_bin;
  __shared__ bool takes_whole_bin;
  unsigned begin = 0, width = UINT32_MAX;  // The keys in [begin, begin + width] remain.
  std::uint64_t needed = 0;
#pragma unroll 1
  for (int shift = 21; shift > -11; shift -= 11) {
    const int bin_shift = max(shift, 0), bin = 2 * threadIdx.x;
    low_words[bin] = low_words[bin + 1] = carries[bin] = carries[bin + 1] = 0;
    __syncthreads();
    const Cut remaining{cut.top, cut.keys_per_logit, begin + min(width, cut.last_key - begin)};
    row.for_each_kept(remaining, [&](int, float logit) {
      if (cut.key(logit) < begin) return;
      const unsigned offset = cut.key(logit) - begin;
      const unsigned amount = weight(logit);
      if (amount != 0 && atomicAdd(&low_words[offset >> bin_shift], amount) > ~amount) {
        atomicAdd(&carries[offset >> bin_shift], 1);
      }
    });
    sync_cutters();

    std::uint64_t first = 0, both = 0;
#pragma unroll 4
    for (int block = 0; block < gridDim.x; ++block) {
      const uint2 low = read_from_cutter(block, reinterpret_cast<const uint2*>(low_words + bin));
      const uint2 high = read_from_cutter(block, reinterpret_cast<const uint2*>(carries + bin));
      first += std::uint64_t{high.x} << 32 | low.x;
      both += std::uint64_t{high.y} << 32 | low.y;
    }
    both += first;
    std::uint64_t through = both, total = 0;
    for (int distance = 1; distance < 32; distance *= 2) {
      const std::uint64_t earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (threadIdx.x % 32 >= distance) through += earlier;
    }
    if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = through;
    sync_cutters();
    for (int warp = 0; warp < 32; ++warp) {
      if (warp == threadIdx.x / 32) through += total;
      total += warp_totals[warp];
    }
    if (total == 0) return cut.last_key;
    if (shift == 21) needed = min(max(target(total), std::uint64_t{1}), total);
    if (const std::uint64_t before = through - both; before < needed && needed <= through) {
      const bool in_first = needed <= before + first;
      chosen_bin = in_first ? bin : bin + 1;
      still_needed = needed - before - (in_first ? 0 : first);
      takes_whole_bin = needed == (in_first ? before + first : through);
    }
    __syncthreads();
    begin += chosen_bin << bin_shift;
    width = (1U << bin_shift) - 1;
    needed = still_needed;
    if (takes_whole_bin) return min(begin + width, cut.last_key);
  }
  return begin;
}

// One thread calls found(place, candidate) for each of the likeliest. visit(each) calls each(token, logit).
template <class Visit, class Found>
__device__ void find_likeliest(const Row& row, Visit visit, Found found) {
  // Each thread keeps its best two, so it seldom has to look again.
  Candidate best, second, previous{INFINITY, -1};
  int kept = 0;
  for (int place = 0; place < row.places(); ++place) {
    if (kept == 0) {
      kept = 2;
      visit([&](int token, float logit) {
        const Candidate candidate{logit, token};
        if (!candidate.beats(second) || !previous.beats(candidate)) return;
        second = candidate.beats(best) ? best : candidate;
        best = best + candidate;
      });
    }
    previous = block_sum(best);
    if (threadIdx.x == 0) found(place, previous);
    if (previous.token == best.token) best = second, second = {}, --kept;
  }
}

__device__ void report_survey(const Row& row, const Survey& survey) {
  if (threadIdx.x == 0 && row.is_sharded()) {
    row.shard_sample(row.args.rank).top = survey.top.score;
    row.shard_sample(row.args.rank).total = survey.total;
  } else if (threadIdx.x == 0) {
    row.scratch.top = survey.top.score;
    row.scratch.log_total = survey.log_total();
  }
  find_likeliest(
      row, [&](auto each) { row.for_each_logit<true>(each); },
      [&](int place, Candidate candidate) {
        if (!row.is_sharded()) return row.publish_likeliest(place, candidate, survey);
        row.shard_sample(row.args.rank).likeliest[place] = {candidate.token, candidate.score};
      });
}

// A warp reads 32 words of the mask at once, and then takes those that bar a token in turn.
__device__ void apply_mask(const Row& row) {
  const SampleArgs& args = row.args;
  const int words = ceil_div(args.vocabulary, 32), lane = threadIdx.x % 32;
  const std::uint32_t* mask = args.masks + static_cast<std::size_t>(row.mask()) * words;
  for (int first = threadIdx.x - lane; first < words; first += kCutThreads) {
    const unsigned own = first + lane < words ? mask[first + lane] : ~0U;
    for (unsigned left = __ballot_sync(kAllLanes, own != ~0U); left != 0; left &= left - 1) {
      const int word = __ffs(left) - 1, token = 32 * (first + word) + lane;
      const bool allowed = __shfl_sync(kAllLanes, own, word) >> lane & 1;
      if (!allowed && token < args.vocabulary && row.holds(token)) row.logit(token) = -INFINITY;
    }
  }
}

__global__ void __launch_bounds__(kCutThreads) cut_kernel(const __grid_constant__ SampleArgs args, int slices) {
  const Row row{args};
  release_next_and_wait();
  if (!row.in_use()) return;
  const SampleRequest& request = row.request;
  const bool leads = blockIdx.x == 0;
  if (!leads && (!row.needs_draw() || row.is_greedy())) return;
  const Survey survey = block_sum(threadIdx.x < slices ? row.scratch.surveys[threadIdx.x] : Survey{});
  if (leads) report_survey(row, survey);
  if (!row.needs_draw()) {
    const int token = request.forced_token >= 0 ? request.forced_token : min(survey.top.token, args.vocabulary - 1);
    if (threadIdx.x == 0) row.report(token, row.logit(token));
    return;
  }

  for (int i = request.first_edit + threadIdx.x; leads && i < request.first_edit + request.edits; i += kCutThreads) {
    const LogitEdit edit = row.header.edits[i];
    if (edit.token < 0 || !row.holds(edit.token)) continue;
    const float logit = args.unedited[i] = row.logit(edit.token);
    row.logit(edit.token) = (logit > 0 ? logit / edit.repetition : logit * edit.repetition) + edit.bias;
  }
  if (leads && row.mask() >= 0) {
    __syncthreads();
    apply_mask(row);
  }
  if (row.is_greedy()) return;
  if (row.is_edited()) sync_cutters();
  const bool has_top_k = request.top_k > 0 && request.top_k < args.vocabulary;
  const Extent extent =
      row.is_edited() || has_top_k ? measure_extent(row, request.top_k) : Extent{survey.top.score, survey.bottom};

  // Tokens more than 48 nats down share the last key: the noise never reaches that far.
  const float range = fmaxf(fminf(extent.top - extent.bottom, 48 * request.temperature), 1e-20F);
  Cut cut{extent.top, 0x1.fp31F / range, UINT32_MAX};
  if (has_top_k) {
    cut.last_key = cut.key(extent.floor);
    cut.last_key = select_key(
        row, cut, [](float) { return 1U; }, [&](std::uint64_t) { return static_cast<std::uint64_t>(request.top_k); });
  }
  if (request.top_p < 1) {
    const float scale = fminf(1.44269504F / request.temperature, FLT_MAX);
    cut.last_key = select_key(
        row, cut, [&](float logit) { return __float2uint_rn(fast_exp2((logit - cut.top) * scale) * 0x1p31F); },
        [&](std::uint64_t total) {
          return static_cast<std::uint64_t>(ceil(static_cast<double>(total) * request.top_p));
        });
  }
  if (request.min_p > 0) cut.last_key = min(cut.last_key, cut.key(cut.top + request.temperature * logf(request.min_p)));
  if (leads && threadIdx.x == 0) row.scratch.cut = cut;
}

__global__ void __launch_bounds__(kSliceThreads) draw_kernel(const __grid_constant__ SampleArgs args) {
  const Row row{args};
  wait_for_previous_kernel();
  if (!row.in_use() || !row.needs_draw()) return;
  const SampleRequest& request = row.request;
  Candidate best;
  if (row.is_greedy()) {
    row.for_each_logit([&](int token, float logit) { best = best + Candidate{logit, token}; });
  } else {
    const Cut cut = row.scratch.cut;
    const std::uint64_t key = noise_key(request.seed, request.draw);
    row.for_each_kept(cut, [&](int token, float logit) {
      best = best + Candidate{(logit - cut.top) / request.temperature + gumbel_noise(key, token), token};
    });
  }
  best = block_sum(best);
  if (threadIdx.x == 0) row.scratch.candidates[blockIdx.x] = best;
  if (!arrived_last(&row.scratch.arrivals, gridDim.x)) return;

  best = {};
  if (threadIdx.x < gridDim.x) {
    best = {__ldcg(&row.scratch.candidates[threadIdx.x].score), __ldcg(&row.scratch.candidates[threadIdx.x].token)};
  }
  const int token = min(block_sum(best).token, args.vocabulary - 1);
  bool edited = false;
  for (int i = request.first_edit + threadIdx.x; i < request.first_edit + request.edits; i += kSliceThreads) {
    if (row.header.edits[i].token != token) continue;
    edited = true;
    row.report(token, args.unedited[i]);
  }
  if (!__syncthreads_or(edited) && threadIdx.x == 0) row.report(token, row.logit(token));
}

// Ranks past the end of the vocabulary have nothing to add.
__global__ void merge_kernel(const __grid_constant__ SampleArgs args) {
  const Row row{args};
  wait_for_previous_kernel();
  if (!row.in_use()) return;
  const auto for_each_shard = [&](auto body) {
    for (int rank = threadIdx.x; rank * args.shard < args.vocabulary; rank += blockDim.x) body(row.shard_sample(rank));
  };
  Survey survey;
  Candidate best;
  for_each_shard([&](const ShardSample& shard) {
    survey = survey + Survey{.top = {shard.top, 0}, .total = shard.total};
    best = best + Candidate{shard.edited_logit, shard.token};
  });
  survey = block_sum(survey);
  best = block_sum(best);
  if (row.request.forced_token < 0 && !row.is_greedy()) {
    const std::uint64_t key = noise_key(row.request.seed, row.request.draw);
    Candidate drawn{-INFINITY, best.token};
    for_each_shard([&](const ShardSample& shard) {
      const float scaled = (shard.edited_logit - best.score) / row.request.temperature;
      drawn = drawn + Candidate{scaled + gumbel_noise(key, shard.token), shard.token};
    });
    best = block_sum(drawn);
  }
  const int token = row.request.forced_token >= 0 ? row.request.forced_token : min(best.token, args.vocabulary - 1);
  if (threadIdx.x == 0) {
    row.publish(token, row.shard_sample(token / args.shard).logit - survey.top.score - survey.log_total());
  }
  find_likeliest(
      row,
      [&](auto each) {
        for_each_shard([&](const ShardSample& shard) {
          for (int i = 0; i < row.places(); ++i) each(shard.likeliest[i].token, shard.likeliest[i].logprob);
        });
      },
      [&](int place, Candidate candidate) { row.publish_likeliest(place, candidate, survey); });
}

}  // namespace

void sample(const Launch& launch, const SampleArgs& args, bool has_clusters) {
  const int to_fill = args.invariant ? kMaxSlices / 2 : ceil_div(8 * launch.multiprocessors, args.bucket);
  const int slices = std::min({to_fill, kMaxSlices, ceil_div(args.shard, 4 * kSliceThreads)});
  start(launch, survey_kernel, dim3(slices, args.bucket), kSliceThreads, 0, args);
  const unsigned spare = has_clusters && args.shard_samples == nullptr ? launch.multiprocessors / args.bucket : 1;
  // Large clusters cannot fill the whole card.
  const unsigned cutters = std::bit_floor(std::clamp(spare > 3 ? spare / 2 : spare, 1U, kMaxCutters));
  start_clusters(launch, cut_kernel, dim3(cutters, args.bucket), cutters, kCutThreads, 0, args, slices);
  start(launch, draw_kernel, dim3(slices, args.bucket), kSliceThreads, 0, args);
}

void merge_shard_samples(const Launch& launch, const SampleArgs& args) {
  start(launch, merge_kernel, dim3(1, args.bucket), 32, 0, args);
}

}  // namespace yoke::cuda
