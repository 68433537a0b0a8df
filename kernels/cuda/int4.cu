#include <algorithm>

#include "kernels/cuda/int4.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void interleave_kernel(std::uint32_t* codes, std::size_t words) {
  const std::size_t index = static_cast<std::size_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= words) return;
  const unsigned ordered = codes[index];
  unsigned interleaved = 0;
  for (int column = 0; column < 8; ++column) {
    interleaved |= (ordered >> (4 * column) & 15U) << (column / 2 * 4 + column % 2 * 16);
  }
  codes[index] = interleaved;
}

template <class T>
__global__ void dequantize_kernel(Weights weights, uint4* dense) {
  release_next_and_wait();
  const int words = weights.columns / 8;
  const std::size_t row = blockIdx.x;
#pragma unroll 4
  for (int word = threadIdx.x; word < words; word += kThreads) {
    dense[row * words + word] =
        expand_codes<T>(__ldg(static_cast<const unsigned*>(weights.values) + row * words + word),
                        __ldg(weights.groups + row * weights.group_count() + (word * 8 >> weights.group_shift)));
  }
}

__global__ void gather_columns_kernel(Rows input, const std::int32_t* source, Rows output) {
  const int column = blockIdx.y * kRowAlignment + threadIdx.x;
  const int from = source[column];
  release_next_and_wait();
  row_of<std::uint16_t>(output, blockIdx.x)[column] = from < 0 ? 0 : row_of<std::uint16_t>(input, blockIdx.x)[from];
}

// The tiled projection: a warp takes 32 weight rows, and the block shares its input rows through shared memory.
constexpr int kTileWarps = 4;
constexpr int kTileOutputs = kTileWarps * 32;
constexpr int kTileColumns = 128;
constexpr int kTileRowVectors = kTileColumns / 8 + 4;  // The padding keeps neighbouring rows in different banks.

// Grid: (output tiles, splits of the columns, row tiles). With several splits, partials is [splits, rows, outputs].
template <class T, int kRowTiles>
__global__ void __launch_bounds__(kTileWarps * 32, 3)
    tiled_kernel(Weights weights, Rows input, Rows output, float* partials) {
  __shared__ uint4 staged[2][kRowTiles * 8][kTileRowVectors];
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.z * kRowTiles * 8;
  const int first_output = blockIdx.x * kTileOutputs + threadIdx.x / 32 * 32 + g;
  const int steps = weights.columns / kTileColumns;
  const int begin = steps * blockIdx.y / gridDim.y, end = steps * (blockIdx.y + 1) / gridDim.y;

  CodeRun next[4];
  const auto load_weights = [&](int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      next[i] = CodeRun::load(weights, min(first_output + 8 * i, weights.rows - 1), step * kTileColumns + t * 32);
    }
  };
  const auto stage_input = [&](int step) {
    for (int i = threadIdx.x; i < kRowTiles * 8 * 16; i += kTileWarps * 32) {
      const int row = i / 16, vector = i % 16;
      copy_async(&staged[step % 2][row][vector % 4 * 4 + vector / 4],
                 row_of<uint4>(input, min(first_row + row, input.count - 1)) + step * 16 + vector);
    }
  };
  constexpr int kPrefetchSteps = 8;
  const auto prefetch = [&](int step) {
    const std::size_t row = blockIdx.x * kTileOutputs + threadIdx.x;
    if (row >= weights.rows || step >= end) return;
    prefetch_to_l2(static_cast<const char*>(weights.values) + (row * weights.columns + step * kTileColumns) / 2,
                   min(kPrefetchSteps, end - step) * kTileColumns / 2);
  };
  prefetch(begin);
  load_weights(begin);
  release_next_and_wait();
  stage_input(begin);

  float4 sums[2][kRowTiles] = {};
  for (int step = begin; step < end; ++step) {
    const CodeRun runs[4] = {next[0], next[1], next[2], next[3]};
    finish_copies();
    if (step + 1 < end) {
      stage_input(step + 1);
      load_weights(step + 1);
    }
    if ((step - begin) % kPrefetchSteps == kPrefetchSteps / 2) prefetch(step + kPrefetchSteps / 2);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint4 expanded[4] = {runs[0].expand<T>(word), runs[1].expand<T>(word), runs[2].expand<T>(word),
                                 runs[3].expand<T>(word)};
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const uint4 column = staged[step % 2][tile * 8 + g][word * 4 + t];
        mma_vectors<T>(sums[0][tile], expanded[0], expanded[1], column);
        mma_vectors<T>(sums[1][tile], expanded[2], expanded[3], column);
      }
    }
  }

  const auto store = [&](int row, int column, float sum) {
    if (row >= input.count || column >= weights.rows) return;
    if (gridDim.y > 1) {
      partials[(blockIdx.y * input.count + row) * weights.rows + column] = sum;
    } else {
      if (weights.bias != nullptr) sum += static_cast<float>(static_cast<const T*>(weights.bias)[column]);
      row_of<T>(output, row)[column] = T(sum);
    }
  };
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const float4 sum = sums[i % 2][i / 2];
    const int row = first_row + i / 2 * 8 + 2 * t, column = first_output + i % 2 * 16;
    store(row, column, sum.x);
    store(row + 1, column, sum.y);
    store(row, column + 8, sum.z);
    store(row + 1, column + 8, sum.w);
  }
}

template <class T>
__global__ void sum_splits_kernel(Weights weights, const float* partials, int splits, Rows output) {
  release_next_and_wait();
  const int pair = blockIdx.y * kThreads + threadIdx.x;
  if (2 * pair >= weights.rows) return;
  float2 sum = weights.bias != nullptr ? unpack<T>(static_cast<const unsigned*>(weights.bias)[pair]) : float2{};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const float2 part = reinterpret_cast<const float2*>(partials + (split * gridDim.x + blockIdx.x) * weights.rows)[pair];
    sum = {sum.x + part.x, sum.y + part.y};
  }
  row_of<unsigned>(output, blockIdx.x)[pair] = pack<T>(sum.x, sum.y);
}

}  // namespace

void interleave_codes(const Launch& launch, std::uint32_t* codes, std::size_t words) {
  interleave_kernel<<<ceil_div<std::size_t>(words, kThreads), kThreads, 0, launch.stream>>>(codes, words);
}

std::uint32_t group_word(DType dtype, float scale, int zero) {
  std::uint32_t word = 0;
  with_element(dtype, [&]<class T>(T) {
    const T pair[] = {T(scale), T(kCodeOffset<T> + zero)};
    memcpy(&word, pair, sizeof(word));
  });
  return word;
}

void dequantize(const Launch& launch, const Weights& weights, void* dense) {
  with_element(launch.dtype, [&]<class T>(T) {
    start(launch, dequantize_kernel<T>, weights.rows, kThreads, 0, weights, static_cast<uint4*>(dense));
  });
}

void gather_columns(const Launch& launch, Rows input, const std::int32_t* source, Rows output) {
  start(launch, gather_columns_kernel, dim3(input.count, output.stride / kRowAlignment), kRowAlignment, 0, input, source,
        output);
}

void project_int4_tiled(const Launch& launch, const Weights& weights, Rows input, Rows output, float* scratch) {
  const int tile_rows = input.count <= 16 ? 16 : input.count <= 32 ? 32 : 64;
  dim3 grid(ceil_div(weights.rows, kTileOutputs), 1, ceil_div(input.count, tile_rows));
  // Split the columns until the card is full, while each block keeps enough work to pay for its partial sums.
  const int to_fill = 3 * launch.multiprocessors / static_cast<int>(grid.x * grid.z);
  const auto fit = static_cast<int>(kInt4TiledScratchBytes / sizeof(float) / input.count / weights.rows);
  const int splits = std::max(1, std::min({to_fill, fit, weights.columns / (4 * kTileColumns)}));
  grid.y = splits;
  with_element(launch.dtype, [&]<class T>(T) {
    const auto kernel = tile_rows == 16 ? tiled_kernel<T, 2> : tile_rows == 32 ? tiled_kernel<T, 4> : tiled_kernel<T, 8>;
    start(launch, kernel, grid, kTileWarps * 32, 0, weights, input, output, scratch);
    if (splits == 1) return;
    start(launch, sum_splits_kernel<T>, dim3(input.count, ceil_div(weights.rows / 2, kThreads)), kThreads, 0, weights,
          scratch, splits, output);
  });
}

}  // namespace yoke::cuda
