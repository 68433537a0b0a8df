#pragma once
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/projection/quantized.h"

namespace yoke::cuda {

// Where a word keeps the code of column 0 to 7.
__device__ inline int interleaved_shift(int column) { return column / 2 * 4 + column % 2 * 16; }

template <class T>
__device__ inline unsigned multiply_pairs(unsigned a, unsigned b) {
  return bits_as<unsigned>(__hmul2(bits_as<PairOf<T>>(a), bits_as<PairOf<T>>(b)));
}

// A small float's bits, moved to the same fields of T, are its value divided by a power of two, subnormals included.
// The factor makes up for that.
template <class T>
__device__ inline unsigned e4m3_factor(float scale) {
  const float factor = scale * (kIsHalf<T> ? 0x1p8F : 0x1p120F);
  return pack<T>(factor, factor);
}

// Picks two of eight bytes, and extends their signs.
__device__ inline unsigned e4m3_selector(int first, int second) { return 0x8080 + 0x11 * first + 0x1100 * second; }

template <class T>
__device__ inline unsigned expand_e4m3(unsigned low, unsigned high, unsigned selector, unsigned factor) {
  unsigned pair;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(low), "r"(high), "r"(selector));
  return multiply_pairs<T>(kIsHalf<T> ? pair << 7 & 0xbf80bf80U : pair << 4 & 0x87f087f0U, factor);
}

// Eight weights, in column order.
template <class T>
__device__ inline uint4 expand_e4m3(unsigned low, unsigned high, unsigned factor) {
  const auto pair = [&](int first) { return expand_e4m3<T>(low, high, e4m3_selector(first, first + 1), factor); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Eight MXFP4 weights, in column order. `scale` is a pair, and apart from the factor, with which it could overflow.
template <class T>
__device__ inline uint4 expand_e2m1(unsigned codes, unsigned scale) {
  constexpr float kFactor = kIsHalf<T> ? 0x1p14F : 0x1p126F;
  // Copies the codes at bit `at` of each half to where T has its sign, and to where it has its lowest exponent bits.
  const auto pair = [&](unsigned bits, int at) {
    bits &= 0x000f000fU << at;
    const unsigned fields =
        kIsHalf<T> ? (bits << (12 - at) | bits << (9 - at)) & 0x8e008e00U : bits * (0x1040U >> at) & 0x81c081c0U;
    return multiply_pairs<T>(multiply_pairs<T>(fields, pack<T>(kFactor, kFactor)), scale);
  };
  return {pair(codes, 0), pair(codes, 4), pair(codes >> 8, 0), pair(codes >> 8, 4)};
}

// From this value up, the type's last four mantissa bits count ones: a code ORed into it needs no conversion.
template <class T>
inline constexpr float kCodeOffset = kIsHalf<T> ? 1024 : 128;

// Eight codes in column order, each plus a constant that offset_codes(0) shows.
template <class T>
__device__ inline uint4 offset_codes(unsigned codes) {
  const auto pair = [](unsigned bits, unsigned mask, unsigned offset) {
    unsigned result;  // (bits & mask) | offset, which the compiler would make two instructions.
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(offset));
    return result;
  };
  constexpr unsigned kLow = 0x000f000fU;
  if constexpr (kIsHalf<T>) {
    // In 64 to 128 the next four bits count ones, which saves two shifts.
    constexpr unsigned k1024 = 0x64006400U, k64 = 0x54005400U;
    return {pair(codes, kLow, k1024), pair(codes, kLow << 4, k64), pair(codes >> 8, kLow, k1024),
            pair(codes >> 8, kLow << 4, k64)};
  } else {
    constexpr unsigned k128 = 0x43004300U;
    return {pair(codes, kLow, k128), pair(codes >> 4, kLow, k128), pair(codes >> 8, kLow, k128),
            pair(codes >> 12, kLow, k128)};
  }
}

// Eight weights, in column order.
template <class T>
__device__ inline uint4 expand_codes(unsigned codes, unsigned group) {
  const auto scale = bits_as<PairOf<T>>(__byte_perm(group, 0, 0x1010));
  const auto even_zero = bits_as<PairOf<T>>(__byte_perm(group, 0, 0x3232));
  const auto odd_zero = kIsHalf<T> ? __hsub2(even_zero, bits_as<PairOf<T>>(pack<T>(1024 - 64, 1024 - 64))) : even_zero;
  const auto weights = [&](unsigned pair, PairOf<T> zero) {
    return bits_as<unsigned>(__hmul2(__hsub2(bits_as<PairOf<T>>(pair), zero), scale));
  };
  const uint4 pairs = offset_codes<T>(codes);
  return {weights(pairs.x, even_zero), weights(pairs.y, odd_zero), weights(pairs.z, even_zero),
          weights(pairs.w, odd_zero)};
}

// Eight weights of either four-bit format.
template <class T, WeightFormat kFormat>
__device__ inline uint4 expand_nibbles(unsigned codes, unsigned group) {
  if constexpr (kFormat == WeightFormat::int4)
    return expand_codes<T>(codes, group);
  else
    return expand_e2m1<T>(codes, pack<T>(__uint_as_float(group), __uint_as_float(group)));
}

// Where shared memory keeps a vector of an input row. Eight lanes read vectors 4t + word of two rows, and must meet
// every bank. The halves of a sector stay together, or each would be fetched on its own.
__device__ inline int swizzled_input(int row, int vector) { return vector ^ vector / 8 % 2 * 2 ^ row % 2; }

// A lane's 32 columns of one row. They lie in one group.
struct CodeRun {
  uint4 codes;
  unsigned group;

  __device__ static CodeRun load(const Weights& weights, unsigned row, unsigned column) {
    const uint4* codes = static_cast<const uint4*>(weights.values) + (row * (weights.columns / 32U) + column / 32);
    return {load_streaming(codes),
            __ldg(weights.groups + (row * weights.group_count() + (column >> weights.group_shift)))};
  }

  template <class T, WeightFormat kFormat = WeightFormat::int4>
  __device__ uint4 expand(int word) const {
    return expand_nibbles<T, kFormat>(word_of(codes, word), group);
  }
};

}  // namespace yoke::cuda
