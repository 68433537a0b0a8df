#pragma once
// Instructions and small helpers that the kernels share.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/cuda/launch.h"

namespace yoke::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
auto with_element(DType dtype, Body body) {
  return dtype == DType::float16 ? body(__half{}) : body(__nv_bfloat16{});
}

// Only Hopper and later have clusters of more than one block.
template <class... Parameters, class... Arguments>
void start_clusters(const Launch& launch, void (*kernel)(Parameters...), dim3 grid, dim3 cluster, int threads,
                    std::size_t shared_bytes, Arguments... arguments) {
  if (shared_bytes > 32 * 1024) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes));
  }
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, launch.stream, attributes, 0};
  if (launch.overlap) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster.x * cluster.y * cluster.z > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <class... Parameters, class... Arguments>
void start(const Launch& launch, void (*kernel)(Parameters...), dim3 grid, int threads, std::size_t shared_bytes,
           Arguments... arguments) {
  start_clusters(launch, kernel, grid, 1, threads, shared_bytes, arguments...);
}

// Until this returns, a kernel may read only weights and the step's input, and may write nothing. At least one block
// of every kernel must call it, so that a finished kernel implies that all before it have finished.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block has called this or ended.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For short kernels, which let the one after them fetch its weights in the meantime.
__device__ inline void release_next_and_wait() {
  release_next_kernel();
  wait_for_previous_kernel();
}

// For data that is read once, so that it does not push code, activations and norm weights out of L2.
__device__ inline std::uint64_t evict_first() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline std::uint64_t evict_normal() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// A hint. Address and size are multiples of 16.
__device__ inline void prefetch_to_l2([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address), "r"(bytes),
               "l"(evict_first()));
#endif
}

__device__ inline uint4 load_streaming(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address), "l"(evict_first()));
  return value;
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Copies 16 bytes to shared memory in the background, or writes zeros there if `valid` is false.
// It takes no cache policy: with one, ptxas 13.0 can emit an illegal instruction.
__device__ inline void cp_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0));
}

// The same for 4, 8 or 16 bytes, through L1.
template <int kBytes = 4>
__device__ inline void cp_async_cached(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)), "l"(global), "n"(kBytes));
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest kPending batches of copies.
template <int kPending>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices, whose rows the lanes name in turn.
template <bool kTransposed>
__device__ inline uint4 ldmatrix(const uint4* row) {
  const auto address = shared_address(row);
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  }
  return m;
}

// The reverse of ldmatrix<true>(), on Hopper and later.
__device__ inline void stmatrix_transposed(uint4* row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

// c[16, 8] += a[16, 16] * b[16, 8] on the tensor cores. With g = lane / 4 and t = lane % 4, and each word a pair along
// k:
//   a = (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8);  b = (2t, g), (2t + 8, g);
//   c = (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
template <class T>
__device__ inline void mma(float4& c, uint4 a, unsigned b0, unsigned b1) {
  if constexpr (kIsHalf<T>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
}

// The same over 32 values of k, of which a lane brings any eight, the same for rows g and g + 8 and for column g.
// A sum does not care about its order, so operands come straight from 16-byte loads.
template <class T>
__device__ inline void mma_vectors(float4& c, uint4 low_row, uint4 high_row, uint4 column) {
  mma<T>(c, {low_row.x, high_row.x, low_row.y, high_row.y}, column.x, column.y);
  mma<T>(c, {low_row.z, high_row.z, low_row.w, high_row.w}, column.z, column.w);
}

template <class T>
using PairOf = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

template <class To, class From>
__device__ inline To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <class T>
__device__ inline unsigned pack(float low, float high) {
  if constexpr (kIsHalf<T>) {
    return bits_as<unsigned>(__floats2half2_rn(low, high));
  } else {
    return bits_as<unsigned>(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
__device__ inline float2 unpack(unsigned word) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(bits_as<__half2>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U)};
  }
}

// Two neighbouring results of mma(), as the left operand of another.
template <class T>
__device__ inline uint4 as_operand(float4 left, float4 right) {
  return {pack<T>(left.x, left.y), pack<T>(left.z, left.w), pack<T>(right.x, right.y), pack<T>(right.z, right.w)};
}

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Run {
  T at[kWidth];
};

// The values of one 16-byte vector of a 16-bit type.
using Eight = Run<float, 8>;

template <class T>
__device__ inline Eight unpack(uint4 vector) {
  const float2 x = unpack<T>(vector.x), y = unpack<T>(vector.y), z = unpack<T>(vector.z), w = unpack<T>(vector.w);
  return {{x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y}};
}

template <class T>
__device__ inline uint4 pack(const Eight& values) {
  const float* v = values.at;
  return {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])};
}

// `index` must be known at compile time, or the vector leaves its registers.
__device__ inline unsigned word_of(uint4 vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

template <class T>
__device__ inline T* row_of(const Rows& rows, int row) {
  return reinterpret_cast<T*>(static_cast<std::uint16_t*>(rows.data) + static_cast<std::size_t>(row) * rows.stride);
}

__device__ inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Every thread gets it. warp_sums: [warps], shared, and not to be written again before another barrier.
__device__ inline float block_total(float value, float* warp_sums) {
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? warp_sums[threadIdx.x % 32] : 0);
}

// A barrier for some of a block's warps. Number 0 is that of __syncthreads(). With a number known only at run time, a
// block would take all 16, which on some cards leaves room for no other.
template <int kBarrier, int kThreads>
__device__ inline void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// Over the four lanes that hold one row of a tensor-core result.
__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// True, for the whole block, in the last of `blocks` to call it, which then sees what the others wrote before their
// calls if it reads past L1. Leaves the counter at zero for the next launch.
__device__ inline bool arrived_last(unsigned* counter, unsigned blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    unsigned before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
    last = before == blocks - 1;
  }
  return __syncthreads_or(last);
}

}  // namespace yoke::cuda
