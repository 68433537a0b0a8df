#pragma once
// Hopper's warpgroup MMA (WGMMA), in which four warps share one instruction and operands come from shared memory.
// The instructions exist only where YOKE_WGMMA is 1.
#include "kernels/cuda/device.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define YOKE_WGMMA 1
#else
#define YOKE_WGMMA 0
#endif

namespace yoke::cuda {

struct E4m3 {};

// An operand in panel rows of 128 swizzled bytes, from vector `first` of `base`. Its groups of eight rows lie
// `group_bytes` apart. Where one instruction spans several panels, those lie a group's 1 KiB apart.
__device__ inline std::uint64_t smem_descriptor(const void* base, int first, unsigned group_bytes) {
  const std::uint64_t group_stride = group_bytes / 16, panel_stride = 1024 / 16;
  return (1ULL << 62 | group_stride << 32 | panel_stride << 16) + (shared_address(base) % (1U << 18) / 16 + first);
}

// A matrix of 16-bit elements in shared memory, aligned to 1 KiB, in panels of 64 columns. A panel row's eight vectors
// are swizzled, so that a column of eight rows meets every bank.
template <int kRows>
struct SharedTile {
  uint4* vectors;

  __device__ uint4* at(int row, int vector) const {
    return vectors + (vector / 8 * kRows + row) * 8 + (vector % 8 ^ row % 8);
  }

  // Names the part from `row`, a multiple of 8, and `column`, a multiple of 16.
  __device__ std::uint64_t operand(int row, int column) const {
    return smem_descriptor(vectors, offset(row, column), 1024);
  }
  // How far that is from operand(0, 0).
  static constexpr int offset(int row, int column) { return (column / 64 * kRows + row) * 8 + column % 64 / 8; }
};

// Between a thread's writes to shared memory and the barrier after which WGMMA reads them.
// It waits for all of the thread's cp_async() calls.
__device__ inline void fence_async_proxy() {
#if YOKE_WGMMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Keeps the compiler from moving a use of the sums across the WGMMA calls below, which do not name them.
template <int kCount>
__device__ inline void pin(float4 (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    asm volatile("" : "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)::"memory");
}

// A warpgroup lowers or raises its threads' registers to kCount.
template <int kCount>
__device__ inline void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

#if YOKE_WGMMA

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The sums of a product with n columns, as operands and by name.
#define YOKE_SUM(i) "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i].z), "+f"(c[i].w)
#define YOKE_SUMS_16 YOKE_SUM(0), YOKE_SUM(1)
#define YOKE_SUMS_32 YOKE_SUMS_16, YOKE_SUM(2), YOKE_SUM(3)
#define YOKE_SUMS_48 YOKE_SUMS_32, YOKE_SUM(4), YOKE_SUM(5)
#define YOKE_SUMS_64 YOKE_SUMS_48, YOKE_SUM(6), YOKE_SUM(7)
#define YOKE_SUMS_80 YOKE_SUMS_64, YOKE_SUM(8), YOKE_SUM(9)
#define YOKE_SUMS_96 YOKE_SUMS_80, YOKE_SUM(10), YOKE_SUM(11)
#define YOKE_SUMS_112 YOKE_SUMS_96, YOKE_SUM(12), YOKE_SUM(13)
#define YOKE_SUMS_128 YOKE_SUMS_112, YOKE_SUM(14), YOKE_SUM(15)
#define YOKE_SUMS_144 YOKE_SUMS_128, YOKE_SUM(16), YOKE_SUM(17)
#define YOKE_SUMS_160 YOKE_SUMS_144, YOKE_SUM(18), YOKE_SUM(19)
#define YOKE_SUMS_176 YOKE_SUMS_160, YOKE_SUM(20), YOKE_SUM(21)
#define YOKE_SUMS_192 YOKE_SUMS_176, YOKE_SUM(22), YOKE_SUM(23)
#define YOKE_SUMS_208 YOKE_SUMS_192, YOKE_SUM(24), YOKE_SUM(25)
#define YOKE_SUMS_224 YOKE_SUMS_208, YOKE_SUM(26), YOKE_SUM(27)
#define YOKE_SUMS_256 YOKE_SUMS_224, YOKE_SUM(28), YOKE_SUM(29), YOKE_SUM(30), YOKE_SUM(31)
#define YOKE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define YOKE_NAMES_32 YOKE_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define YOKE_NAMES_48 YOKE_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define YOKE_NAMES_64 YOKE_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define YOKE_NAMES_80 YOKE_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define YOKE_NAMES_96 YOKE_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define YOKE_NAMES_112 YOKE_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define YOKE_NAMES_128 YOKE_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define YOKE_NAMES_144 YOKE_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define YOKE_NAMES_160 YOKE_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define YOKE_NAMES_176 YOKE_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define YOKE_NAMES_192 YOKE_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define YOKE_NAMES_208 YOKE_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define YOKE_NAMES_224 YOKE_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define YOKE_NAMES_256 YOKE_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define YOKE_MMA_ASYNC(shape, operands, ...)                                                      \
  if constexpr (kIsHalf<T>) {                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);   \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  }

// c[64, 8 * kCount] (+)= a[64, 16] * b[8 * kCount, 16]^T. Warp w holds rows 16w and up, as kCount results of mma().
// With T = E4m3 the same 32 bytes of a row are 32 values.
template <class T, bool kAccumulate = true, int kCount>
__device__ inline void wgmma(float4 (&c)[kCount], std::uint64_t a, std::uint64_t b) {
#define YOKE_WIDTH(n, last_operands)                                                                             \
  if constexpr (8 * kCount == n && std::is_same_v<T, E4m3>) {                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" YOKE_NAMES_##n "}, " last_operands \
                                                                                             ", 1, 1;"           \
                 : YOKE_SUMS_##n                                                                                 \
                 : "l"(a), "l"(b), "n"(int{kAccumulate}));                                                       \
  } else if constexpr (8 * kCount == n) {                                                                        \
    YOKE_MMA_ASYNC("m64n" #n "k16", "{" YOKE_NAMES_##n "}, " last_operands ", 1, 1, 0, 0;", YOKE_SUMS_##n        \
                   : "l"(a), "l"(b), "n"(int{kAccumulate}))                                                      \
  } else
  YOKE_WIDTH(16, "%8, %9, %10")
  YOKE_WIDTH(32, "%16, %17, %18")
  YOKE_WIDTH(64, "%32, %33, %34")
  YOKE_WIDTH(96, "%48, %49, %50")
  YOKE_WIDTH(112, "%56, %57, %58")
  YOKE_WIDTH(128, "%64, %65, %66")
  YOKE_WIDTH(144, "%72, %73, %74")
  YOKE_WIDTH(160, "%80, %81, %82")
  YOKE_WIDTH(192, "%96, %97, %98")
  YOKE_WIDTH(224, "%112, %113, %114")
  static_assert(kCount < 0, "no such width");
#undef YOKE_WIDTH
}

// The same, with `a` in registers as for mma().
template <class T, int kCount>
__device__ inline void wgmma(float4 (&c)[kCount], uint4 a, std::uint64_t b) {
#define YOKE_WIDTH(n, a_and_b)                                                                      \
  if constexpr (8 * kCount == n) {                                                                  \
    YOKE_MMA_ASYNC("m64n" #n "k16", "{" YOKE_NAMES_##n "}, " a_and_b ", 1, 1, 1, 0;", YOKE_SUMS_##n \
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))                                \
  } else
  YOKE_WIDTH(16, "{%8,%9,%10,%11}, %12")
  YOKE_WIDTH(32, "{%16,%17,%18,%19}, %20")
  YOKE_WIDTH(48, "{%24,%25,%26,%27}, %28")
  YOKE_WIDTH(64, "{%32,%33,%34,%35}, %36")
  YOKE_WIDTH(128, "{%64,%65,%66,%67}, %68")
  YOKE_WIDTH(256, "{%128,%129,%130,%131}, %132")
  static_assert(kCount < 0, "no such width");
#undef YOKE_WIDTH
}

// c[64, kWidth] += a[64, 16] * b[16, kWidth], with `a` in registers as for mma().
template <class T, int kWidth>
__device__ inline void wgmma_row_major(float4* c, uint4 a, std::uint64_t b) {
#define YOKE_WIDTH(n, a_and_b)                                                                      \
  if constexpr (kWidth == n) {                                                                      \
    YOKE_MMA_ASYNC("m64n" #n "k16", "{" YOKE_NAMES_##n "}, " a_and_b ", 1, 1, 1, 1;", YOKE_SUMS_##n \
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))                                \
  } else
  YOKE_WIDTH(64, "{%32,%33,%34,%35}, %36")
  YOKE_WIDTH(128, "{%64,%65,%66,%67}, %68")
  static_assert(kWidth < 0, "no such width");
#undef YOKE_WIDTH
}

#endif

}  // namespace yoke::cuda
