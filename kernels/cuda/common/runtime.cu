#include "kernels/cuda/common/runtime.cuh"

#include <cudaTypedefs.h>
#include <array>

#include <algorithm>
#include <limits>

#include "kernels/cuda/common/device.hpp"

namespace lastbit::cuda {
namespace {

constexpr std::size_t default_shared_limit = std::size_t{48} * 1024;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading the device's properties");
  return value;
}

/// A function of the driver's, which the library does not link.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  check(function == nullptr ? cudaErrorSymbolNotFound : status, "looking into the driver");
  return reinterpret_cast<Function>(function);
}

/// Lets a kernel use `bytes` of dynamic shared memory. The limit belongs to the whole process, so
/// it is only ever set to the most that the device allows: no thread can lower it under another.
void allow_shared_memory(const void* kernel, int device, int bytes) {
  cudaFuncAttributes now{};
  check(cudaFuncGetAttributes(&now, kernel), "reading a kernel's properties");
  if (bytes <= now.maxDynamicSharedSizeBytes) return;
  const int most = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) -
                   static_cast<int>(now.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             std::max(bytes, most)),
        "reserving shared memory (this GPU may have too little for the head size)");
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so not left for the caller's next CUDA call to find
  throw CudaError(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

bool is_hopper(int device) { return attribute(cudaDevAttrComputeCapabilityMajor, device) == 9; }

int multiprocessor_count(int device) { return attribute(cudaDevAttrMultiProcessorCount, device); }

int blocks_that_fit(int device, std::size_t shared_bytes) {
  const std::size_t each =
      shared_bytes + attribute(cudaDevAttrReservedSharedMemoryPerBlock, device);
  return static_cast<int>(attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) / each);
}

// Going back with cudaSetDevice would make a context on a device that the thread may never have
// used. So the thread gets back the very context that it had, which may be none.
Launcher::Launcher(int device, const Context& context) : context_(context), device_(device) {
  int current = 0;
  check(cudaGetDevice(&current), "looking for a device");
  if (device == current) return;
  static const auto get = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  static const auto set = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  CUcontext previous = nullptr;
  get(&previous);
  check(cudaSetDevice(device), "selecting the arrays' device");
  restore_device_ = [previous] { set(previous); };
}

Launcher::~Launcher() {
  if (owned_scratch_ != nullptr) {
    cudaFreeAsync(owned_scratch_, static_cast<cudaStream_t>(context_.stream));
  }
  if (restore_device_) restore_device_();
}

void* Launcher::scratch(std::size_t bytes) {
  if (context_.allocate) {
    void* memory = context_.allocate(bytes);
    if (memory != nullptr) return memory;
    throw CudaError("allocate: got a null pointer, wanted " + std::to_string(bytes) + " bytes");
  }
  check(cudaMallocAsync(&owned_scratch_, bytes, static_cast<cudaStream_t>(context_.stream)),
        "allocating scratch memory");
  return owned_scratch_;
}

void Launcher::launch_untyped(const void* kernel, Index blocks, int threads,
                              std::size_t shared_bytes, const void* params,
                              LaunchOptions options) const {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max()) {
    throw ValueError("got work for " + std::to_string(blocks) +
                     " thread blocks, wanted under 2^31");
  }
  if (shared_bytes > default_shared_limit) {
    allow_shared_memory(kernel, device_, static_cast<int>(shared_bytes));
  }
  void* argument = const_cast<void*>(params);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (options.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(options.cluster), 1, 1};
  }
  if (options.overlaps) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(blocks)),
                                  .blockDim = dim3(threads),
                                  .dynamicSmemBytes = shared_bytes,
                                  .stream = static_cast<cudaStream_t>(context_.stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
}

}  // namespace lastbit::cuda
