#include "runtime/backend/cuda/device.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"

namespace yoke::cuda {
namespace {

std::string dotted(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

void require_usable_driver() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "asking for the driver's version");
  if (driver == 0) throw RunError("no NVIDIA driver was found: install one, or pass --device cpu");
  // Within one major version, a newer runtime works on an older driver.
  if (driver / 1000 < CUDART_VERSION / 1000) {
    throw RunError(
        fmt::format("the NVIDIA driver supports CUDA {}, but this build needs CUDA {}: update the driver, or rebuild "
                    "with a {}.x toolkit",
                    dotted(driver), dotted(CUDART_VERSION), driver / 1000));
  }
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw RunError(
      fmt::format("CUDA failed while {}: {} ({})", action, cudaGetErrorString(status), cudaGetErrorName(status)));
}

StreamHandle make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return StreamHandle(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

DeviceMemory allocate_device(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)), fmt::format("taking {} MiB of GPU memory", bytes >> 20));
  return DeviceMemory(memory);
}

PinnedMemory allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), fmt::format("pinning {} MiB of host memory", bytes >> 20));
  return PinnedMemory(memory);
}

// Found at run time, so that a CUDA build starts on a host with no driver.
struct Device::Driver {
  Handle<void*, dlclose> library{dlopen("libcuda.so.1", RTLD_NOW)};

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = library ? dlsym(library.get(), name) : nullptr;
    if (symbol == nullptr) throw RunError(fmt::format("the NVIDIA driver's library lacks {}", name));
    return reinterpret_cast<Function*>(symbol);
  }

  decltype(cuDeviceGet)* get_device = find<decltype(cuDeviceGet)>("cuDeviceGet");
  decltype(cuDevicePrimaryCtxRetain)* retain = find<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(cuDevicePrimaryCtxRelease)* release =
      find<decltype(cuDevicePrimaryCtxRelease)>("cuDevicePrimaryCtxRelease_v2");
  decltype(cuCtxPushCurrent)* push = find<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  decltype(cuCtxPopCurrent)* pop = find<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
};

Device::Device(int ordinal) {
  require_usable_driver();
  check(cudaGetDeviceProperties(&properties_, ordinal), fmt::format("opening GPU {}", ordinal));
  if (properties_.major < 8) {
    throw InputError(fmt::format("the {} has compute capability {}.{}, and Yoke needs 8.0 or newer",
                                 &properties_.name[0], properties_.major, properties_.minor));
  }
  driver_ = std::make_unique<const Driver>();
  CUresult status = driver_->get_device(&device_, ordinal);
  if (status == CUDA_SUCCESS) status = driver_->retain(&context_, device_);
  // The driver's and the runtime's error numbers agree.
  check(static_cast<cudaError_t>(status), fmt::format("creating a context on GPU {}", ordinal));
}

Device::~Device() { driver_->release(device_); }

// A push fails only for a context that is gone, which the next CUDA call reports.
Device::Scope::Scope(const Device& device) : device_(device) { device.driver_->push(device.context_); }

Device::Scope::~Scope() {
  CUcontext popped = nullptr;
  device_.driver_->pop(&popped);
}

}  // namespace yoke::cuda
