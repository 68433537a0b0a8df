#pragma once
// Hopper's warpgroup products, in which four warps share one instruction and operands come from shared memory.
// The instructions exist only where YOKE_WARPGROUPS is 1.
#include "kernels/cuda/device.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define YOKE_WARPGROUPS 1
#else
#define YOKE_WARPGROUPS 0
#endif

namespace yoke::cuda {

// An operand in panel rows of 128 swizzled bytes, from vector `first` of `base`. Its groups of eight rows lie
// `group_bytes` apart.
__device__ inline std::uint64_t describe_operand(const void* base, int first, unsigned group_bytes) {
  const std::uint64_t stride = group_bytes / 16;
  return (1ULL << 62 | stride << 32 | stride << 16) + (shared_address(base) % (1U << 18) / 16 + first);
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
    return describe_operand(vectors, (column / 64 * kRows + row) * 8 + column % 64 / 8, 1024);
  }
};

// Between a thread's writes to shared memory and the barrier after which warpgroup products read them.
// It waits for all of the thread's copy_async() calls.
__device__ inline void publish_to_warpgroups() {
#if YOKE_WARPGROUPS
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

#if YOKE_WARPGROUPS

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void close_product_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ inline void finish_product_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across the calls above, which do not name them.
template <int kCount>
__device__ inline void pin(float4 (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    asm volatile("" : "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)::"memory");
}

#define YOKE_SUMS(i) "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i].z), "+f"(c[i].w)
#define YOKE_SUMS_16 YOKE_SUMS(0), YOKE_SUMS(1), YOKE_SUMS(2), YOKE_SUMS(3)
#define YOKE_SUMS_32 YOKE_SUMS_16, YOKE_SUMS(4), YOKE_SUMS(5), YOKE_SUMS(6), YOKE_SUMS(7)
#define YOKE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define YOKE_NAMES_32 YOKE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define YOKE_PRODUCT(shape, operands, ...)                                                        \
  if constexpr (kIsHalf<T>) {                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);   \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  }

// c[64, 8 * kCount] (+)= a[64, 16] * b[8 * kCount, 16]^T. Warp w holds rows 16w and up, as kCount results of mma().
template <class T, bool kAccumulate = true, int kCount>
__device__ inline void multiply_by_transposed(float4 (&c)[kCount], std::uint64_t a, std::uint64_t b) {
  if constexpr (kCount == 4) {
    YOKE_PRODUCT("m64n32k16", "{" YOKE_NAMES_16 "}, %16, %17, %18, 1, 1, 0, 0;", YOKE_SUMS_16
                 : "l"(a), "l"(b), "n"(int{kAccumulate}))
  } else {
    static_assert(kCount == 8);
    YOKE_PRODUCT("m64n64k16", "{" YOKE_NAMES_32 "}, %32, %33, %34, 1, 1, 0, 0;", YOKE_SUMS_32
                 : "l"(a), "l"(b), "n"(int{kAccumulate}))
  }
}

// The same, with `a` in registers as for mma().
template <class T, int kCount>
__device__ inline void multiply_by_transposed(float4 (&c)[kCount], uint4 a, std::uint64_t b) {
  if constexpr (kCount == 4) {
    YOKE_PRODUCT("m64n32k16", "{" YOKE_NAMES_16 "}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;", YOKE_SUMS_16
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
  } else {
    YOKE_PRODUCT("m64n64k16", "{" YOKE_NAMES_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;", YOKE_SUMS_32
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
  }
}

// c[64, 64] += a[64, 16] * b[16, 64], with `a` in registers as for mma().
template <class T>
__device__ inline void multiply(float4 (&c)[8], uint4 a, std::uint64_t b) {
  YOKE_PRODUCT("m64n64k16", "{" YOKE_NAMES_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;", YOKE_SUMS_32
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
}

#endif

}  // namespace yoke::cuda
