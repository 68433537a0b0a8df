#include "kernels/cuda/attention/fp8.cuh"
#include "kernels/cuda/attention/rope.cuh"
#include "kernels/cuda/projection/splits.cuh"

namespace yoke::cuda {
namespace {

constexpr int kWarps = 8;

template <class Element, int kWidth>
__device__ void store_run(Element* to, const Run<float, kWidth>& values) {
  Run<Element, kWidth> run;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if constexpr (sizeof(Element) == 1) {
      run.at[i] = to_cache_code(values.at[i]);
    } else {
      run.at[i] = Element(values.at[i]);
    }
  }
  *reinterpret_cast<Run<Element, kWidth>*>(to) = run;
}

// kLanes neighbours share a head, and each takes kRuns runs of kWidth pairs. A block's heads share one row's angles.
template <class T, int kLanes, int kWidth, int kRuns, bool kSplit>
__global__ void __launch_bounds__(kWarps * 32) rope_kernel(Splits projected, int keys, int values, RopeArgs rope) {
  __shared__ float2 rotations[kMaxHeadDim / 2];
  const int row = blockIdx.x;
  const RowInfo info = rope.rows[row];
  const HeadLayout heads = rope.heads;
  const int half = heads.head_dim / 2, turned = rope.rotated / 2;
  if (threadIdx.x < half) {
    rotations[threadIdx.x] = threadIdx.x < turned ? rotation(rope, info.position, threadIdx.x) : float2{1, 0};
  }

  // The gates are numbered after the values. Like them, they are not turned.
  const int head = (blockIdx.y * blockDim.x + threadIdx.x) / kLanes;
  const int gate = head - heads.query_heads - 2 * heads.kv_heads, query_width = rope.gates.data != nullptr ? 2 : 1;
  const bool present = gate < (query_width - 1) * heads.query_heads;
  const bool is_query = head < heads.query_heads, is_value = is_value_head(heads, head);
  const int column = is_query    ? head * query_width * heads.head_dim
                     : gate >= 0 ? (2 * gate + 1) * heads.head_dim
                     : is_value  ? values + (head - heads.query_heads - heads.kv_heads) * heads.head_dim
                                 : keys + (head - heads.query_heads) * heads.head_dim;
  const auto first_pair = [&](int run) { return (run * kLanes + static_cast<int>(threadIdx.x) % kLanes) * kWidth; };
  // The elements that pass are paired among themselves.
  const auto elements_of = [&](int pair) {
    return pair < turned ? int2{pair, pair + turned} : int2{pair + turned, pair + half};
  };
  const float* norm = is_query ? rope.query_norm : is_value ? nullptr : rope.key_norm;
  const bool is_normed = norm != nullptr || (rope.value_norm && is_value && gate < 0);
  const bool as_codes = rope.fp8_cache && !is_query && gate < 0;
  void* destination = !present    ? nullptr
                      : gate >= 0 ? row_of<T>(rope.gates, row) + gate * heads.head_dim
                      : as_codes  ? static_cast<void*>(head_destination<std::uint8_t>(rope, row, info, head))
                                  : head_destination<T>(rope, row, info, head);
  float2 weights[kRuns * kWidth];
#pragma unroll
  for (int i = 0; i < kRuns * kWidth; ++i) {
    const int2 at = elements_of(min(first_pair(i / kWidth) + i % kWidth, half - 1));
    weights[i] = norm != nullptr ? float2{norm[at.x], norm[at.y]} : float2{1, 1};
  }
  __syncthreads();
  wait_for_previous_kernel();
  // No sooner: attention that starts beside the projection inherits its small L1.
  release_next_kernel();

  std::array<Run<float, kWidth>, 2> halves[kRuns];
  float squares = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (!present || first_pair(run) >= half) continue;
    const int2 at = elements_of(first_pair(run));
    halves[run] = sum_splits<T, kWidth, kSplit>(projected, row, {column + at.x, column + at.y});
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float x = halves[run][0].at[i], y = halves[run][1].at[i];
      squares += x * x + y * y;
    }
  }
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) squares += __shfl_xor_sync(kAllLanes, squares, distance);
  const float scale = is_normed ? rsqrtf(__fdividef(squares, heads.head_dim) + rope.epsilon) : 1;

#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (destination == nullptr || first_pair(run) >= half) continue;
    auto& [low, high] = halves[run];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float2 weight = weights[run * kWidth + i];
      float2 pair{low.at[i] * scale * weight.x, high.at[i] * scale * weight.y};
      if (!is_value) pair = rotate(pair, rotations[first_pair(run) + i]);
      low.at[i] = pair.x, high.at[i] = pair.y;
    }
    const int2 at = elements_of(first_pair(run));
    if (as_codes) {
      store_run(static_cast<std::uint8_t*>(destination) + at.x, low);
      store_run(static_cast<std::uint8_t*>(destination) + at.y, high);
    } else {
      store_run(static_cast<T*>(destination) + at.x, low);
      store_run(static_cast<T*>(destination) + at.y, high);
    }
  }
}

template <class T, bool kSplit, int kWidth>
void start_rope(const Launch& launch, const Splits& projected, int keys, int values, const RopeArgs& rope) {
  const auto start_with = [&](auto kernel, int lanes) {
    const int threads =
        ((rope.gates.data != nullptr ? 2 : 1) * rope.heads.query_heads + 2 * rope.heads.kv_heads) * lanes;
    start(launch, kernel, dim3(projected.first.count, ceil_div(threads, kWarps * 32)), kWarps * 32, 0, projected, keys,
          values, rope);
  };
  const int size = rope.rotated % (2 * kWidth) == 0 ? rope.heads.head_dim : 0;
  if (size == 512) return start_with(rope_kernel<T, 32, kWidth, 8 / kWidth, kSplit>, 32);
  if (size == 256) return start_with(rope_kernel<T, 128 / kWidth, kWidth, 1, kSplit>, 128 / kWidth);
  if (size == 128) return start_with(rope_kernel<T, 64 / kWidth, kWidth, 1, kSplit>, 64 / kWidth);
  if (size == 64) return start_with(rope_kernel<T, 32 / kWidth, kWidth, 1, kSplit>, 32 / kWidth);
  start_with(rope_kernel<T, 32, 1, kMaxHeadDim / 64, kSplit>, 32);
}

}  // namespace

void apply_rope(const Launch& launch, const Splits& projected, int keys, int values, const RopeArgs& rope) {
  with_element(launch.dtype, [&]<class T>(T) {
    // A load is 16 bytes, unless a head's squares must be added as they are without splits.
    const auto of_splits = projected.rounded ? start_rope<T, true, 8> : start_rope<T, true, 4>;
    (projected.count > 1 ? of_splits : start_rope<T, false, 8>)(launch, projected, keys, values, rope);
  });
}

}  // namespace yoke::cuda
