// A block computes 16 outputs for every input row. Its warps split the columns, and weights go from memory straight
// into tensor-core operands. The outputs are two runs of eight, so that RoPE and the gate find their pairs in one thread.
#include <algorithm>

#include "kernels/cuda/int4.cuh"
#include "kernels/cuda/linear.h"
#include "kernels/cuda/rope.cuh"

namespace yoke::cuda {
namespace {

constexpr int kChunkBytes = 256;  // Of one weight row: what a warp takes at a time.

// One warp's 16 rows of one chunk, and the inputs that they meet. `inputs` is a lane's row of each tile of eight.
template <class T, int kTiles>
struct DenseChunk {
  static constexpr int kRowTiles = kTiles;
  static constexpr int kColumns = kChunkBytes / 2;
  static constexpr int kRegisters = kTiles == 1 ? 64 : 96;
  uint4 low[4], high[4], input[kTiles][4];

  __device__ void load_weights(const Weights& weights, int2 rows, int column) {
    const auto* values = static_cast<const uint4*>(weights.values);
    const unsigned row_vectors = weights.columns / 8, vector = static_cast<unsigned>(column) / 8 + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low[i] = load_streaming(values + (rows.x * row_vectors + vector) + 4 * i);
      high[i] = load_streaming(values + (rows.y * row_vectors + vector) + 4 * i);
    }
  }

  __device__ static const uint4* lane_input(Rows inputs, int tile, int column) {
    const unsigned row = min(tile * 8 + static_cast<int>(threadIdx.x % 32 / 4), inputs.count - 1);
    return static_cast<const uint4*>(inputs.data) + (row * inputs.stride + column) / 8;
  }

  __device__ void load_inputs(const Weights&, Rows inputs, int column) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) input[i / 4][i % 4] = (lane_input(inputs, i / 4, column) + threadIdx.x % 4)[i % 4 * 4];
  }

  __device__ void multiply(const Weights&, Rows, int, float4 (&sums)[kTiles]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) mma_vectors<T>(sums[tile], low[i], high[i], input[tile][i]);
    }
  }
};

template <class T>
struct Int4Chunk {
  static constexpr int kRowTiles = 1;
  static constexpr int kColumns = kChunkBytes * 2;
  static constexpr int kRegisters = 80;
  CodeRun low[4], high[4];

  __device__ void load_weights(const Weights& weights, int2 rows, int column) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + 128 * i >= weights.columns) break;
      low[i] = CodeRun::load(weights, rows.x, column + 128 * i + threadIdx.x % 4 * 32);
      high[i] = CodeRun::load(weights, rows.y, column + 128 * i + threadIdx.x % 4 * 32);
    }
  }

  // Only as far as L1: they would not fit in registers.
  __device__ void load_inputs(const Weights& weights, Rows inputs, int column) {
    column = min(column + static_cast<int>(threadIdx.x % 32) * 16, weights.columns - 1);
#pragma unroll 1
    for (int row = 0; row < inputs.count; ++row) asm volatile("prefetch.global.L1 [%0];" ::"l"(row_of<T>(inputs, row) + column));
  }

  __device__ void multiply(const Weights& weights, Rows inputs, int column, float4 (&sums)[1]) {
    const uint4* input = DenseChunk<T, 1>::lane_input(inputs, 0, column) + threadIdx.x % 4 * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + 128 * i >= weights.columns) break;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        mma_vectors<T>(sums[0], low[i].template expand<T>(word), high[i].template expand<T>(word), input[16 * i + word]);
      }
    }
  }
};

// An epilogue names the first weight rows of the block's two runs, and stores one pair of sums for one input row.
// prepare() runs before the previous kernel has finished.
struct NothingToPrepare {
  struct Prepared {};
  __device__ Prepared prepare(int, int) const { return {}; }
};

template <class T>
struct StoreSums : NothingToPrepare {
  void* output;
  int stride;
  bool wide;  // float32 rather than T

  __device__ int2 runs() const { return make_int2(blockIdx.x * 16, blockIdx.x * 16 + 8); }
  __device__ void store(Prepared, int row, int pair, float2 sums) const {
    const int index = row * stride + runs().x + pair;
    if (wide) {
      static_cast<float*>(output)[index] = sums.x;
      static_cast<float*>(output)[index + 8] = sums.y;
    } else {
      static_cast<T*>(output)[index] = T(sums.x);
      static_cast<T*>(output)[index + 8] = T(sums.y);
    }
  }
};

__device__ float gated(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

template <class T>
struct StoreGated : NothingToPrepare {
  Rows output;

  __device__ int2 runs() const { return make_int2(blockIdx.x * 8, (gridDim.x + blockIdx.x) * 8); }
  __device__ void store(Prepared, int row, int pair, float2 sums) const {
    row_of<T>(output, row)[runs().x + pair] = T(gated(sums.x, sums.y));
  }
};

template <class T>
struct StoreRotated {
  struct Prepared {
    float2 rotation;
    T* destination;
  };
  RopeArgs rope;

  __device__ int head() const { return blockIdx.x * 16 / rope.heads.head_dim; }
  __device__ int first_pair() const { return blockIdx.x * 16 % rope.heads.head_dim / 2; }
  __device__ int2 runs() const {
    const int low = head() * rope.heads.head_dim + first_pair();
    return {low, low + rope.heads.head_dim / 2};
  }
  __device__ Prepared prepare(int row, int pair) const {
    const RowInfo info = rope.rows[row];
    T* destination = head_destination<T>(rope, row, info, head());
    return {is_value_head(rope.heads, head()) ? float2{1, 0} : rotation(rope, info.position, first_pair() + pair),
            destination != nullptr ? destination + first_pair() + pair : nullptr};
  }
  __device__ void store(Prepared prepared, int, int, float2 sums) const {
    if (prepared.destination == nullptr) return;
    const float2 rotated = rotate(sums, prepared.rotation);
    prepared.destination[0] = T(rotated.x);
    prepared.destination[rope.heads.head_dim / 2] = T(rotated.y);
  }
};

struct Pacing {
  int prefetch_rounds;  // How far L2 runs ahead of the registers.
  int running;
  int release_round;    // When the next kernel may start to fetch its own weights.
};

// A round is one chunk for each warp.
template <class T, class Chunk, class Epilogue>
__global__ void __maxnreg__(Chunk::kRegisters) skinny_kernel(Weights weights, Rows input, Epilogue epilogue, Pacing pacing) {
  constexpr int kTiles = Chunk::kRowTiles;
  extern __shared__ float2 partials[];  // [warps, kTiles * 8 input rows, 8 pairs]
  __shared__ typename Epilogue::Prepared prepared[kTiles * 64];
  __shared__ float2 biases[8];
  // The shuffle tells the compiler that what follows from `warp` needs no per-lane registers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), warps = blockDim.x / 32, g = threadIdx.x % 32 / 4;
  const int2 runs = epilogue.runs();
  const int2 rows{runs.x + g, runs.y + g};
  const int round_columns = warps * Chunk::kColumns;

  Chunk chunk;
  int column = warp * Chunk::kColumns;
  if (column < weights.columns) chunk.load_weights(weights, rows, column);
  const auto prefetch = [&](int first_round, int rounds) {
    const int begin = first_round * round_columns, count = min(rounds * round_columns, weights.columns - begin);
    if (count <= 0) return;
#pragma unroll 1
    for (int i = warp; i < 16; i += warps) {
      const std::size_t first = static_cast<std::size_t>(i < 8 ? runs.x + i : runs.y + i - 8) * weights.columns + begin;
      if (threadIdx.x % 32 != 0) continue;
      prefetch_to_l2(static_cast<const char*>(weights.values) + first * kChunkBytes / Chunk::kColumns,
                     count * kChunkBytes / Chunk::kColumns);
    }
  };
  prefetch(1, pacing.prefetch_rounds);
  const bool stores = threadIdx.x < input.count * 8;
  if (stores) prepared[threadIdx.x] = epilogue.prepare(threadIdx.x / 8, threadIdx.x % 8);
  if (threadIdx.x < 8) {
    const auto* bias = static_cast<const T*>(weights.bias);
    biases[threadIdx.x] = bias != nullptr ? float2{bias[runs.x + threadIdx.x], bias[runs.y + threadIdx.x]} : float2{};
  }
  if (pacing.release_round < 0) release_next_kernel();
  wait_for_previous_kernel();

  if (column < weights.columns) chunk.load_inputs(weights, input, column);
  float4 sums[kTiles] = {};
#pragma unroll 1
  for (int round = 0; column < weights.columns; ++round) {
    if (round == pacing.release_round && warp == 0) release_next_kernel();
    if (pacing.running) prefetch(round + 1 + pacing.prefetch_rounds, 1);
    chunk.multiply(weights, input, column, sums);
    column += round_columns;
    if (column >= weights.columns) break;
    chunk.load_weights(weights, rows, column);
    chunk.load_inputs(weights, input, column);
  }

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    float2* mine = partials + ((warp * kTiles + tile) * 8 + threadIdx.x % 4 * 2) * 8 + g;
    mine[0] = {sums[tile].x, sums[tile].z};
    mine[8] = {sums[tile].y, sums[tile].w};
  }
  __syncthreads();
  if (!stores) return;
  float2 total = biases[threadIdx.x % 8];
#pragma unroll 4
  for (int from = 0; from < warps; ++from) {
    const float2 part = partials[from * kTiles * 64 + threadIdx.x];
    total = {total.x + part.x, total.y + part.y};
  }
  epilogue.store(prepared[threadIdx.x], threadIdx.x / 8, threadIdx.x % 8, total);
}

template <class T, class Chunk, class Epilogue>
void start_skinny(const Launch& launch, const Weights& weights, Rows input, Epilogue epilogue) {
  constexpr int kTiles = Chunk::kRowTiles;
  static const int k_warps = knob("K_WARPS", 8), k_few = knob("K_FEW", 16), k_lead = knob("K_LEAD", 1), k_many = knob("K_MANY", 0),
                   k_mb = knob("K_MB", 16), k_run = knob("K_RUN", 1), k_mlead = knob("K_MLEAD", 1);
  const int blocks = weights.rows / 16;
  const int chunks = ceil_div(weights.columns, Chunk::kColumns);
  const bool many = blocks > 4 * launch.multiprocessors;
  const int warps = std::clamp(chunks, 2 * kTiles, blocks <= launch.multiprocessors ? k_few : many && k_many ? k_many : k_warps);
  const int rounds = ceil_div(chunks, warps);
  const int round_bytes = std::min(blocks, 32 / warps * launch.multiprocessors) * warps * 16 * kChunkBytes;
  const int ahead = std::max(0, ((k_mb << 20) + round_bytes / 2) / round_bytes - 1);
  const int lead = many ? k_mlead : k_lead;
  const Pacing pacing{ahead, k_run && ahead > 0, lead >= 100 ? -1 : std::max(rounds - lead, 0)};
  start(launch, skinny_kernel<T, Chunk, Epilogue>, blocks, warps * 32, warps * kTiles * 64 * sizeof(float2),
        weights, input, epilogue, pacing);
}

template <class T, class Epilogue>
void project(const Launch& launch, const Weights& weights, Rows input, Epilogue epilogue) {
  if (weights.is_int4()) {
    start_skinny<T, Int4Chunk<T>>(launch, weights, input, epilogue);
  } else if (input.count <= 8) {
    start_skinny<T, DenseChunk<T, 1>>(launch, weights, input, epilogue);
  } else {
    start_skinny<T, DenseChunk<T, 2>>(launch, weights, input, epilogue);
  }
}

constexpr int kGateThreads = 256;

template <class T>
__global__ void gate_kernel(Rows projected, int vectors, Rows output) {
  release_next_and_wait();
  // Last rows first: the projection has just left them in L2.
  const int row = gridDim.y - 1 - blockIdx.y, vector = blockIdx.x * kGateThreads + threadIdx.x;
  if (vector >= vectors) return;
  Eight values = unpack<T>(__ldcs(row_of<uint4>(projected, row) + vector));
  const Eight up = unpack<T>(__ldcs(row_of<uint4>(projected, row) + vectors + vector));
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] = gated(values.at[i], up.at[i]);
  row_of<uint4>(output, row)[vector] = pack<T>(values);
}

}  // namespace

void project_skinny(const Launch& launch, const Weights& weights, Rows input, Rows output) {
  with_element(launch.dtype, [&]<class T>(T) {
    project<T>(launch, weights, input, StoreSums<T>{{}, output.data, output.stride, false});
  });
}

void project_skinny_logits(const Launch& launch, const Weights& weights, Rows input, float* output, int stride) {
  with_element(launch.dtype,
               [&]<class T>(T) { project<T>(launch, weights, input, StoreSums<T>{{}, output, stride, true}); });
}

void project_skinny_gated(const Launch& launch, const Weights& weights, Rows input, Rows output) {
  with_element(launch.dtype, [&]<class T>(T) { project<T>(launch, weights, input, StoreGated<T>{{}, output}); });
}

void project_skinny_qkv(const Launch& launch, const Weights& weights, Rows input, const RopeArgs& rope) {
  with_element(launch.dtype, [&]<class T>(T) { project<T>(launch, weights, input, StoreRotated<T>{rope}); });
}

void apply_gate(const Launch& launch, Rows projected, int width, Rows output) {
  const dim3 grid(ceil_div(width / 8, kGateThreads), projected.count);
  with_element(launch.dtype,
               [&]<class T>(T) { start(launch, gate_kernel<T>, grid, kGateThreads, 0, projected, width / 8, output); });
}

}  // namespace yoke::cuda
