// A block takes one token of one value head at a time through the convolution, the delta rule and the gated norm. The
// state passes through registers once, and is on its way before the projection has ended.
#include <algorithm>

#include "kernels/cuda/delta/head.cuh"

namespace yoke::cuda {
namespace {

// Eight neighbouring lanes share a row of the transposed state, and so one element of the output.
constexpr int kThreads = 256, kResidentBlocks = 2, kRowLanes = 8, kPassRows = kThreads / kRowLanes;
constexpr int kPasses = kMaxDeltaDim / kPassRows, kRuns = kMaxDeltaDim / 4 / kRowLanes;

__device__ float row_sum(float value) {
  for (int distance = 1; distance < kRowLanes; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A thread's share of one head's state.
class StateShare {
 public:
  // Null gives zeros.
  __device__ StateShare(const DeltaHeads& heads, float* stored) : heads_(heads) {
    for_each_run(stored, [](Four& run, const Four& place) { run = place; });
  }

  __device__ void save(float* stored) {
    for_each_run(stored, [](const Four& run, Four& place) { place = run; });
  }

  // Applies the delta rule, and leaves the answer to the query. convolved: [query, key and value, kMaxDeltaDim / 4]
  __device__ void advance(const Four (&convolved)[3][32], float decay, float strength, Four* answers) {
    float written[kPasses] = {}, answer[kPasses] = {};
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Four key = convolved[kKey][run_at(i)];
#pragma unroll
      for (int j = 0; j < 4 * kPasses; ++j)
        written[j / 4] = fmaf(runs_[j / 4][i].at[j % 4], key.at[j % 4], written[j / 4]);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float value = convolved[kValue][row_in(pass) / 4].at[row_in(pass) % 4];
      written[pass] = strength * fmaf(-decay, row_sum(written[pass]), value);
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Four key = convolved[kKey][run_at(i)], query = convolved[kQuery][run_at(i)];
#pragma unroll
      for (int j = 0; j < 4 * kPasses; ++j) {
        float& element = runs_[j / 4][i].at[j % 4];
        element = fmaf(decay, element, written[j / 4] * key.at[j % 4]);
        answer[j / 4] = fmaf(element, query.at[j % 4], answer[j / 4]);
      }
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float sum = row_sum(answer[pass]);
      if (run_at(0) == 0) answers[row_in(pass) / 4].at[row_in(pass) % 4] = sum;
    }
  }

 private:
  __device__ static int row_in(int pass) { return pass * kPassRows + threadIdx.x / kRowLanes; }
  __device__ static int run_at(int i) { return i * kRowLanes + threadIdx.x % kRowLanes; }

  template <class Body>
  __device__ __forceinline__ void for_each_run(float* stored, Body body) {
    const int row_runs = heads_.key_dim / 4, rows = stored != nullptr ? heads_.value_dim : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Four* row = reinterpret_cast<Four*>(stored) + (row_in(pass) * row_runs + run_at(0));
      const int runs = row_in(pass) < rows ? row_runs : 0;
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (run_at(i) < runs) body(runs_[pass][i], row[i * kRowLanes]);
      }
    }
  }

  const DeltaHeads& heads_;
  Four runs_[kPasses][kRuns] = {};
};

// Grid: (value_heads, blocks that take the spans in turn). Warp i reads DeltaPart i of the projection.
template <class T, bool kAnyRows>
__global__ void __launch_bounds__(kThreads, kAnyRows ? 1 : kResidentBlocks)
    decode_kernel(const __grid_constant__ DeltaArgs args, const StateSpan* spans, int count) {
  __shared__ Four convolved[3][32], mixed[32];
  __shared__ float decay, strength;
  __shared__ StateSpan next;
  release_next_kernel();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  StateSpan span = spans[blockIdx.y];
#pragma unroll 1
  for (int index = blockIdx.y; span.rows > 0; span = next) {
    // No kernel of this step writes the slot, but this block.
    StateShare state(args.heads, state_in(args, span.slots.read));
    Convolution<T> convolution(args, span);
    if (warp <= kValue) convolution.start_at(0);
    const StateGates<T> state_gates{args};
    const GatedNorm<T> norm(args);
    index += gridDim.y;
    const StateSpan following = threadIdx.x + 1 == kThreads && index < count ? spans[index] : StateSpan{};
    wait_for_previous_kernel();

    const int rows = kAnyRows ? span.rows : 1;
#pragma unroll 1
    for (int token = 0; token < rows; ++token) {
      const int step_row = span.first_row + token;
      Run<T, 4> gates;
      if (warp <= kValue) {
        convolved[warp][lane] = convolution.next(convolution.inputs(token));
        if (token + 1 == rows) convolution.save();
      }
      if (warp == kOutputGate) gates = norm.gates(step_row);
      if (warp == kStrength && lane == 0) strength = state_gates.strength(step_row);
      if (warp == kDecay && lane == 0) decay = expf(state_gates.log_decay(step_row));
      __syncthreads();
      if (threadIdx.x + 1 == kThreads && token == 0) {
        next = following;
        // Memory would otherwise idle while the block computes.
        if (following.rows > 0 && following.slots.read >= 0)
          prefetch_to_l2(state_in(args, following.slots.read), args.head_bytes);
      }
      state.advance(convolved, decay, strength, mixed);
      __syncthreads();
      if (warp == kOutputGate) norm.store(step_row, mixed[lane], gates);
    }
    state.save(state_in(args, span.slots.write));
  }
}

}  // namespace

void decode_delta(const Launch& launch, const DeltaArgs& args, const StateSpan* spans, int count, bool invariant) {
  with_element(launch.dtype, [&]<class T>(T) {
    const int blocks = std::clamp(kResidentBlocks * launch.multiprocessors / args.heads.value_heads, 1, count);
    start(launch, invariant ? decode_kernel<T, true> : decode_kernel<T, false>, dim3(args.heads.value_heads, blocks),
          kThreads, 0, args, spans, count);
  });
}

}  // namespace yoke::cuda
