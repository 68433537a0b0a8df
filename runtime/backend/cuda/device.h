#pragma once
// One GPU: its context, its memory and the owners of CUDA's handles.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "runtime/base/tensor.h"

namespace yoke::cuda {

// Throws RunError.
void check(cudaError_t status, std::string_view action);

template <auto Destroy>
struct Destroyer {
  template <class Object>
  void operator()(Object* object) const {
    Destroy(object);
  }
};

template <class Pointer, auto Destroy>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroyer<Destroy>>;

using StreamHandle = Handle<cudaStream_t, cudaStreamDestroy>;
using Event = Handle<cudaEvent_t, cudaEventDestroy>;
using Graph = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;
using DeviceMemory = Handle<void*, cudaFree>;
using PinnedMemory = Handle<void*, cudaFreeHost>;

// These, and the handles' destructors, need a Device::Scope.
StreamHandle make_stream();
Event make_event(unsigned flags = cudaEventDisableTiming);
DeviceMemory allocate_device(std::size_t bytes);
// The device reaches it at the same address.
PinnedMemory allocate_pinned(std::size_t bytes);

class Device {
 public:
  // Makes the device current on this thread, and puts back what was current. It pushes the context rather than call
  // cudaSetDevice, which on the way back would create a context on a GPU that the thread never used.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Device& device_;
  };

  explicit Device(int ordinal);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] const cudaDeviceProp& properties() const { return properties_; }

 private:
  struct Driver;
  std::unique_ptr<const Driver> driver_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  cudaDeviceProp properties_{};
};

}  // namespace yoke::cuda
