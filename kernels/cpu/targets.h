#pragma once
// Chooses Highway's instruction sets, so it comes before any Highway header. SVE's vectors cannot form the arrays that
// tiles need (NEON serves those CPUs), and the others left out would only add build time.
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
