#pragma once
// Hopper's tensor memory accelerator (TMA), and rings of shared memory that it fills.
#include <cuda.h>
#include <dlfcn.h>

#include <array>

#include "kernels/cuda/wgmma.cuh"

namespace yoke::cuda {

struct Axis {
  int size;
  std::size_t stride_bytes;
  int box;  // How much of it one copy takes.
};

// A tensor of 16-bit elements whose innermost axis, left out here, is one swizzled panel row of 64. Copies read zeros
// outside it. On failure the map stays empty, and the kernel that uses it faults.
inline CUtensorMap make_tensor_map(const void* data, const std::array<Axis, 3>& axes) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  cuuint64_t sizes[4] = {64}, strides[3];
  cuuint32_t box[4] = {64}, steps[4] = {1, 1, 1, 1};
  for (int i = 0; i < 3; ++i) sizes[i + 1] = axes[i].size, strides[i] = axes[i].stride_bytes, box[i + 1] = axes[i].box;
  CUtensorMap map{};
  encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), sizes, strides, box, steps,
         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// Keeps a value in a register, which the compiler would work out again at each use. The whole warp calls it.
__device__ inline unsigned kept(unsigned value) { return __shfl_xor_sync(kAllLanes, value, 0); }

// The block's dynamic shared memory. The shuffle keeps its address in a register: the compiler would otherwise work it
// out again at each use, from a special register that is slow to read.
template <class Shared>
__device__ Shared& dynamic_shared() {
  extern __shared__ __align__(1024) uint4 memory[];
  return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(memory), 0)));
}

#if __CUDA_ARCH__ >= 900
#define YOKE_BARRIER_TEST "try_wait"
#else
#define YOKE_BARRIER_TEST "test_wait"
#endif

struct alignas(8) Barrier {
  std::uint64_t state;

  __device__ unsigned address() const { return shared_address(&state); }
  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  // A warp arrives once at this barrier of each block of its cluster.
  __device__ void arrive_in_cluster(int blocks) {
    if (threadIdx.x % 32 >= blocks) return;
    asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}" ::"r"(
                     address()),
                 "r"(threadIdx.x % 32)
                 : "memory");
  }
  // Arrives when this thread's cp_async() calls so far have landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Only this cluster's own work is ever awaited, so a wait this long is a fault.
  __device__ void wait(unsigned phase) const {
#pragma unroll 1
    for (int tries = 0; tries < 1 << 24; ++tries) {
      unsigned done;
      asm volatile("{.reg .pred p; mbarrier." YOKE_BARRIER_TEST
                   ".parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(done)
                   : "r"(address()), "r"(phase % 2)
                   : "memory");
      if (done) return;
    }
    __trap();
  }
};

// Turn n uses slot n % kSlots. Every reader must wait for, and release, every turn.
template <int kSlots>
struct Ring {
  Barrier filled[kSlots], released[kSlots];

#if YOKE_WGMMA
  __device__ void initialize(int readers, int writers = 1) {
    for (int slot = 0; slot < kSlots; ++slot) filled[slot].initialize(writers), released[slot].initialize(readers);
  }
  // Waits until the turn's slot is free.
  __device__ Barrier& claim(unsigned turn) {
    if (turn >= kSlots) released[turn % kSlots].wait(turn / kSlots - 1);
    return filled[turn % kSlots];
  }
  __device__ void wait(unsigned turn) const { filled[turn % kSlots].wait(turn / kSlots); }
  // A reader is a warp.
  __device__ void release(unsigned turn) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) released[turn % kSlots].arrive();
  }
  // For a ring that the blocks of a cluster fill together.
  __device__ void release_in_cluster(unsigned turn, int blocks) {
    __syncwarp();
    released[turn % kSlots].arrive_in_cluster(blocks);
  }
#endif
};

#if YOKE_WGMMA
// Copies the box at (first, second, 0) of the map's three axes.
template <bool kReadOnce>
__device__ inline void tma_load(void* shared, const CUtensorMap& map, int first, int second, Barrier& landed) {
  if constexpr (kReadOnce) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
        "{%2,%3,%4,%2}], [%5], %6;" ::"r"(shared_address(shared)),
        "l"(&map), "r"(0), "r"(first), "r"(second), "r"(landed.address()), "l"(evict_first())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4,%2}], "
        "[%5];" ::"r"(shared_address(shared)),
        "l"(&map), "r"(0), "r"(first), "r"(second), "r"(landed.address())
        : "memory");
  }
}

// The same, to this place and barrier in each of the cluster's blocks.
__device__ inline void tma_multicast(void* shared, const CUtensorMap& map, int first, int second, Barrier& landed,
                                     int blocks) {
  if (blocks == 1) return tma_load<false>(shared, map, first, second, landed);
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, "
      "{%2,%3,%4,%2}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(0), "r"(first), "r"(second), "r"(landed.address()),
      "h"(static_cast<std::uint16_t>((1 << blocks) - 1))
      : "memory");
}

// A block's barriers must exist while another block uses them. These wait for the cluster's threads that have not
// ended.
__device__ inline void await_cluster_barriers() {
  __syncwarp();
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

__device__ inline void leave_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Copies a run of bytes. Addresses and size are multiples of 16.
__device__ inline void bulk_load(void* shared, const void* global, int bytes, std::uint64_t policy, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(landed.address()), "l"(policy)
      : "memory");
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// True in one lane of the warp, which the compiler then knows.
__device__ inline bool is_elected() {
  unsigned elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}
#endif

// A place in a ring of stages. The lap's parity is that of the stage's barriers.
struct Cursor {
  int stage = 0;
  unsigned lap = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, ++lap;
  }
};

}  // namespace yoke::cuda
