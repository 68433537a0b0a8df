#include <algorithm>

#include "kernels/cuda/projection/e4m3.cuh"

#include "kernels/cuda/projection/quantized.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256, kQuantizeThreads = 512;

__global__ void interleave_kernel(std::uint32_t* codes, std::size_t words) {
  const std::size_t index = static_cast<std::size_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= words) return;
  const unsigned ordered = codes[index];
  unsigned interleaved = 0;
  for (int column = 0; column < 8; ++column) {
    interleaved |= (ordered >> (4 * column) & 15U) << interleaved_shift(column);
  }
  codes[index] = interleaved;
}

// A thread takes a span.
template <int kBits>
__global__ void lane_order_kernel(Run<unsigned, 16>* spans, std::size_t count) {
  constexpr int kWordCodes = 32 / kBits, kLaneCodes = 4 * kWordCodes;
  const std::size_t index = static_cast<std::size_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= count) return;
  const auto shift = [](int place) { return kBits == 4 ? interleaved_shift(place % 8) : place % 4 * 8; };
  const Run<unsigned, 16> from = spans[index];
  Run<unsigned, 16> to{};
#pragma unroll
  for (int place = 0; place < 4 * kLaneCodes; ++place) {
    const int column = place % kLaneCodes / 2 * 8 + place / kLaneCodes * 2 + place % 2;
    to.at[place / kWordCodes] |= (from.at[column / kWordCodes] >> shift(column) & ((1U << kBits) - 1)) << shift(place);
  }
  spans[index] = to;
}

template <class T, WeightFormat kFormat>
__global__ void dequantize_kernel(Weights weights, uint4* dense) {
  release_next_and_wait();
  const int words = weights.columns / 8;
  const std::size_t row = blockIdx.x;
#pragma unroll 4
  for (int word = threadIdx.x; word < words; word += kThreads) {
    const std::size_t index = row * words + word;
    const unsigned group = __ldg(weights.groups + row * weights.group_count() + (word * 8 >> weights.group_shift));
    if constexpr (kFormat == WeightFormat::fp8) {
      const uint2 codes = __ldg(static_cast<const uint2*>(weights.values) + index);
      dense[index] = expand_e4m3<T>(codes.x, codes.y, e4m3_factor<T>(__uint_as_float(group)));
    } else {
      dense[index] = expand_nibbles<T, kFormat>(__ldg(static_cast<const unsigned*>(weights.values) + index), group);
    }
  }
}

// A block takes a row. Its first kKept vectors a thread stay in registers between the two passes.
template <class T>
__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_kernel(Rows input, int vectors, uint2* codes, float* scales) {
  constexpr int kKept = 4;
  __shared__ float warp_peaks[kQuantizeThreads / 32];
  release_next_and_wait();
  // Last rows first: the kernel before has just left them in L2.
  const std::size_t row = input.count - 1 - blockIdx.x;
  const uint4* values = row_of<uint4>(input, row);
  uint4 kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = values[min(i * blockDim.x + threadIdx.x, vectors - 1)];
  const auto for_each_vector = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (const int vector = i * blockDim.x + threadIdx.x; vector < vectors) body(vector, unpack<T>(kept[i]));
    }
    for (int vector = kKept * blockDim.x + threadIdx.x; vector < vectors; vector += blockDim.x)
      body(vector, unpack<T>(values[vector]));
  };
  float peak = 0;
  for_each_vector([&](int, const Eight& eight) {
    for (const float value : eight.at) peak = fmaxf(peak, fabsf(value));
  });
  const float scale = e4m3_scale(block_max(peak, warp_peaks));
  if (threadIdx.x == 0) scales[row] = scale;
  for_each_vector([&](int vector, const Eight& eight) { codes[row * vectors + vector] = pack_e4m3(eight, 1 / scale); });
}

__global__ void gather_columns_kernel(Rows input, const std::int32_t* source, Rows output) {
  const int column = blockIdx.y * kRowAlignment + threadIdx.x;
  const int from = source[column];
  release_next_and_wait();
  row_of<std::uint16_t>(output, blockIdx.x)[column] = from < 0 ? 0 : row_of<std::uint16_t>(input, blockIdx.x)[from];
}

}  // namespace

void interleave_codes(const Launch& launch, std::uint32_t* codes, std::size_t words) {
  interleave_kernel<<<ceil_div<std::size_t>(words, kThreads), kThreads, 0, launch.stream>>>(codes, words);
}

void put_in_lane_order(const Launch& launch, const Weights& weights) {
  auto* spans = static_cast<Run<unsigned, 16>*>(const_cast<void*>(weights.values));
  const std::size_t count = weights.rows * weights.row_bytes() / sizeof(*spans);
  const auto kernel = weights.format == WeightFormat::fp8 ? lane_order_kernel<8> : lane_order_kernel<4>;
  kernel<<<ceil_div<std::size_t>(count, kThreads), kThreads, 0, launch.stream>>>(spans, count);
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
    const auto kernel = weights.format == WeightFormat::int4  ? dequantize_kernel<T, WeightFormat::int4>
                        : weights.format == WeightFormat::fp8 ? dequantize_kernel<T, WeightFormat::fp8>
                                                              : dequantize_kernel<T, WeightFormat::mxfp4>;
    start(launch, kernel, weights.rows, kThreads, 0, weights, static_cast<uint4*>(dense));
  });
}

void quantize_rows(const Launch& launch, Rows input, int columns, void* codes, float* scales) {
  const int vectors = columns / 8, threads = std::min(round_up(ceil_div(vectors, 2), 32), kQuantizeThreads);
  with_element(launch.dtype, [&]<class T>(T) {
    start(launch, quantize_kernel<T>, input.count, threads, 0, input, vectors, static_cast<uint2*>(codes), scales);
  });
}

void gather_columns(const Launch& launch, Rows input, const std::int32_t* source, Rows output) {
  start(launch, gather_columns_kernel, dim3(input.count, output.stride / kRowAlignment), kRowAlignment, 0, input,
        source, output);
}

}  // namespace yoke::cuda
