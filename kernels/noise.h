#pragma once
// Counter-based sampling noise, the same on every back end and rank.
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define YOKE_HOST_DEVICE __host__ __device__
#else
#define YOKE_HOST_DEVICE
#endif

namespace yoke {

// A bijection in which every input bit reaches every output bit. The constants are SplitMix64's.
YOKE_HOST_DEVICE inline std::uint64_t mix_bits(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

// The index-th value of the random stream that `key` names.
YOKE_HOST_DEVICE inline std::uint64_t random_bits(std::uint64_t key, std::uint64_t index) {
  return mix_bits(key + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

YOKE_HOST_DEVICE inline std::uint64_t noise_key(std::uint64_t seed, std::uint32_t draw) {
  return random_bits(mix_bits(seed), draw);
}

// Standard Gumbel noise. The winning values come from uniforms near zero, where a float is densest.
YOKE_HOST_DEVICE inline float gumbel_noise(std::uint64_t key, int token) {
  const auto bits = static_cast<float>(random_bits(key, static_cast<std::uint64_t>(token)) >> 16);
  const float uniform = fminf((bits + 0.5F) * 0x1p-48F, 0x1.fffffep-1F);
  return -logf(-log1pf(-uniform));
}

}  // namespace yoke
