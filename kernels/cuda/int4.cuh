#pragma once
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/int4.h"

namespace yoke::cuda {

// From this value up, the type's last four mantissa bits count ones: a code ORed into it needs no conversion.
template <class T>
inline constexpr float kCodeOffset = kIsHalf<T> ? 1024 : 128;

// Eight weights, in column order.
template <class T>
__device__ inline uint4 expand_codes(unsigned codes, unsigned group) {
  constexpr unsigned kOffsetBits = kIsHalf<T> ? 0x64006400U : 0x43004300U;
  const auto scale = bits_as<PairOf<T>>(__byte_perm(group, 0, 0x1010));
  const auto zero = bits_as<PairOf<T>>(__byte_perm(group, 0, 0x3232));
  const auto pair = [&](int shift) {
    unsigned offset_codes;  // (codes & mask) | offset, which the compiler would make two instructions.
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(offset_codes) : "r"(codes >> shift), "r"(kOffsetBits));
    return bits_as<unsigned>(__hmul2(__hsub2(bits_as<PairOf<T>>(offset_codes), zero), scale));
  };
  return {pair(0), pair(4), pair(8), pair(12)};
}

// A lane's 32 columns of one row. They lie in one group.
struct CodeRun {
  uint4 codes;
  unsigned group;

  __device__ static CodeRun load(const Weights& weights, int row, int column) {
    return {load_streaming(static_cast<const uint4*>(weights.values) + row * (weights.columns / 32) + column / 32),
            __ldg(weights.groups + row * weights.group_count() + (column >> weights.group_shift))};
  }

  template <class T>
  __device__ uint4 expand(int word) const {
    return expand_codes<T>(word_of(codes, word), group);
  }
};

}  // namespace yoke::cuda
