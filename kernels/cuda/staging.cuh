#pragma once
// A warp's results of mma() pass through shared memory on their way out, so that whole cache lines leave.
#include "kernels/cuda/wgmma.cuh"

namespace yoke::cuda {

inline constexpr int kStagingVectors = 16 * 8;

// Stores the 16 rows by 8 * kCount columns that result(i) gives, as far as the output has `rows` and `columns`.
template <int kCount, class Element, class Result>
__device__ __forceinline__ void store_results(Element* output, int stride, int rows, int columns,
                                              SharedTile<16> staging, Result result) {
  constexpr int kVectorElements = 16 / sizeof(Element), kLineResults = kVectorElements;
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int row = lane / 8, column = lane % 8 * kVectorElements;
  Element* first = output + row * stride + column;
#pragma unroll
  for (int line = 0; line < kCount; line += kLineResults) {
#pragma unroll
    for (int i = 0; i < kLineResults; ++i) {
      if (line + i >= kCount) break;
      const float4 values = result(line + i);
      if constexpr (std::is_same_v<Element, float>) {
        reinterpret_cast<float2*>(staging.at(g, 2 * i + t / 2))[t % 2] = {values.x, values.y};
        reinterpret_cast<float2*>(staging.at(g + 8, 2 * i + t / 2))[t % 2] = {values.z, values.w};
      } else {
        reinterpret_cast<unsigned*>(staging.at(g, i))[t] = pack<Element>(values.x, values.y);
        reinterpret_cast<unsigned*>(staging.at(g + 8, i))[t] = pack<Element>(values.z, values.w);
      }
    }
    __syncwarp();
    const bool exists = column + 8 * line < min(columns, 8 * kCount);
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const uint4 vector = *staging.at(i + row, lane % 8);
      if (exists && row + i < rows) *reinterpret_cast<uint4*>(first + i * stride + 8 * line) = vector;
    }
    __syncwarp();
  }
}

}  // namespace yoke::cuda
