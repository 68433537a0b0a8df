// The experts of a few tokens, in two kernels. Every warp routes its token for itself, which is quicker than a kernel
// more, and then multiplies one strip, or a stretch of it.
#include <algorithm>

#include "kernels/cuda/experts/choose.cuh"
#include "kernels/cuda/experts/strips.cuh"
#include "kernels/cuda/norm/deferred.cuh"

namespace yoke::cuda {
namespace {

constexpr int kRegisters = 80, kResidentWarps = 24;
static_assert(kMaxExpertsPerToken <= kResidentWarps);

// Grid: (strips, per_token, tokens). The warps divide K.
template <class T, class Strip>
__global__ void __maxnreg__(kRegisters) gate_up_kernel(const __grid_constant__ ExpertArgs args, DeferredNorm norm) {
  __shared__ float2 warp_sums[kResidentWarps][8];
  const int strip = blockIdx.x, slot = blockIdx.y, token = blockIdx.z;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), warps = blockDim.x / 32;
  wait_for_previous_kernel();
  // No sooner: down_kernel reads the router's logits before its own wait. A chain's first loads would queue behind
  // those of the next kernels, so it lets them start later still.
  if (!Strip::kInvariant) release_next_kernel();
  const int expert = __shfl_sync(kAllLanes, choose_experts<T>(args.router, token, slot + 1).expert, slot);
  if (expert < 0) return;
  Strip stream(args.gate_up, expert, strip, warp, warps);
  const float2 bias = strip_bias(args.gate_up, expert, strip);
  const float scale = norm.squares != nullptr ? inverse_rms(norm, norm.squares[token]) : 1;
  const float2 sums = stream.multiply(row_of<T>(args.input, token));
  const int g = threadIdx.x % 32 / 4;
  if (threadIdx.x % 4 == 0) warp_sums[warp][g] = sums;
  __syncthreads();
  if (warp > 0 || threadIdx.x % 4 > 0) return;
  float2 total{};
  for (int from = 0; from < warps; ++from) total = total + warp_sums[from][g];
  row_of<T>(args.gated, token * args.router.per_token + slot)[8 * strip + g] =
      T(activate(args.activation, total.x * scale + bias.x, total.y * scale + bias.y));
}

template <class T>
__device__ void count_experts(const ExpertArgs& args) {
  __shared__ bool is_read[kMaxExperts];
  for (int i = threadIdx.x; i < kMaxExperts; i += 32) is_read[i] = false;
  __syncwarp();
  for (int token = 0; token < args.input.count; ++token) {
    const int expert = choose_experts<T>(args.router, token, args.router.per_token).expert;
    if (expert >= 0) is_read[expert] = true;
  }
  __syncwarp();
  unsigned count = 0;
  for (int i = threadIdx.x; i < kMaxExperts; i += 32) count += is_read[i] ? 1 : 0;
  count = __reduce_add_sync(kAllLanes, count);
  if (threadIdx.x == 0) atomicAdd(args.experts_read, static_cast<unsigned long long>(count));
}

// Grid: (1 + strips, tokens). The warps divide the token's experts, and then K.
template <class T, class Strip>
__global__ void __maxnreg__(kRegisters) down_kernel(const __grid_constant__ ExpertArgs args, DeferredNorm norm) {
  // What only the end needs waits here, as the stream takes every register.
  alignas(16) __shared__ float residuals[kStripRows];
  __shared__ float norm_weights[kStripRows], weights[kResidentWarps];
  __shared__ float warp_sums[kResidentWarps][kStripRows], biases[kResidentWarps][kStripRows];
  const int strip = blockIdx.x - 1, token = blockIdx.y, lane = threadIdx.x % 32;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), warps = blockDim.x / 32;
  release_next_kernel();
  if (strip < 0) {
    if (token == 0 && warp == 0) count_experts<T>(args);
    return;
  }
  const int parts = warps / args.router.per_token, slot = warp / parts;
  const Choice choice = choose_experts<T>(args.router, token, args.router.per_token);
  const int expert = __shfl_sync(kAllLanes, choice.expert, slot);
  const float weight = __shfl_sync(kAllLanes, choice.weight, slot);
  if (lane == 0) weights[warp] = expert >= 0 ? weight : 0;
  const int column = strip * kStripRows + lane % kStripRows, element = token * args.update.stride + column;
  if (lane < kStripRows) {
    if (args.down.bias != nullptr && expert >= 0 && warp % parts == 0) {
      cp_async_cached(&biases[warp][lane], args.down.bias + expert * args.down.rows() + column);
    } else {
      biases[warp][lane] = 0;
    }
    if (warp == 0 && norm.squares != nullptr) cp_async_cached(&norm_weights[lane], norm.weight + column);
  }
  Strip stream(args.down, expert, strip, warp % parts, parts);
  wait_for_previous_kernel();
  if (warp == 0 && lane < kStripRows / 4 && norm.squares != nullptr)
    cp_async(&residuals[4 * lane], norm.residual + token * args.update.stride + strip * kStripRows + 4 * lane);

  const float2 sums = stream.multiply(row_of<T>(args.gated, token * args.router.per_token + slot));
  if (lane % 4 < 2) warp_sums[warp][lane % 4 * 8 + lane / 4] = lane % 4 == 0 ? sums.x : sums.y;
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  if (warp > 0) return;
  const int row = stored_row(ExpertPart::down, lane % kStripRows);
  float value = 0;
#pragma unroll 8
  for (int from = 0; from < warps; ++from) {
    const float output = warp_sums[from][row] + biases[from][row];
    // The grouped kernel stores each expert's output.
    value = fmaf(weights[from], Strip::kInvariant ? static_cast<float>(T(output)) : output, value);
  }
  if (norm.squares != nullptr) {
    value = residuals[lane % kStripRows] + norm.update_scale * value;
    if (lane < kStripRows) norm.residual[element] = value;
    const float squares = warp_sum(lane < kStripRows ? value * value : 0);
    if (lane == 0) add_squares(norm.squares[token], squares);
    if (lane == 0 && strip == 0) norm.next_squares[token] = {};
    value *= norm_weights[lane % kStripRows];
  }
  if (lane < kStripRows) static_cast<T*>(args.update.data)[element] = T(value);
}

// Starts kernel_of(the kind of strip) with `strips` strips a block.
template <class KernelOf>
void start_streamed(const Launch& launch, const ExpertArgs& args, const DeferredNorm& norm, const ExpertMatrix& matrix,
                    dim3 grid, int strips, KernelOf kernel_of) {
  with_element(launch.dtype, [&]<class T>(T) {
    with_format(matrix.format, [&]<class Format>(Format) {
      if (args.invariant) {
        // The rings of both kernels fit a multiprocessor together.
        constexpr int kMostRingBytes = 72 << 10, kMostSlots = 3;
        const int batch = chain_batch(matrix.format), slot_bytes = strips * chain_slot_bytes(matrix);
        const int slots =
            std::clamp(kMostRingBytes / slot_bytes, 1, std::min(ceil_div(matrix.k_tiles, batch), kMostSlots));
        return start(launch, kernel_of(T{}, std::type_identity<StripChain<T, Format::value>>{}), grid, 32 * strips,
                     slots * slot_bytes, args, norm);
      }
      // As many as are resident at once. A block that fills a multiprocessor would keep the kernels around it away.
      const int blocks = ceil_div<int>(grid.x * grid.y * grid.z, launch.multiprocessors);
      const int parts = std::clamp(std::min(kResidentWarps / blocks, 16) / strips, 1, matrix.k_tiles);
      start(launch, kernel_of(T{}, std::type_identity<StripStream<T, Format::value>>{}), grid, 32 * strips * parts, 0,
            args, norm);
    });
  });
}

}  // namespace

void stream_gate_up(const Launch& launch, const ExpertArgs& args, const DeferredNorm& before) {
  const dim3 grid(args.gate_up.bands * kBandStrips, args.router.per_token, args.input.count);
  start_streamed(launch, args, before, args.gate_up, grid, 1,
                 []<class T, class Strip>(T, std::type_identity<Strip>) { return gate_up_kernel<T, Strip>; });
}

void stream_down(const Launch& launch, const ExpertArgs& args, const DeferredNorm& after) {
  const dim3 grid(1 + args.down.bands * kBandStrips, args.input.count);
  start_streamed(launch, args, after, args.down, grid, args.router.per_token,
                 []<class T, class Strip>(T, std::type_identity<Strip>) { return down_kernel<T, Strip>; });
}

}  // namespace yoke::cuda
