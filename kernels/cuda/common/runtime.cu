#include "kernels/cuda/common/runtime.cuh"

#include <limits>

#include "kernels/cuda/kernels.hpp"

namespace lastbit::cuda {
namespace {

constexpr std::size_t default_shared_limit = std::size_t{48} * 1024;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading the device's properties");
  return value;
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

Launcher::Launcher(int device, const Context& context) : context_(context), device_(device) {
  check(cudaGetDevice(&previous_device_), "looking for a device");
  if (device != previous_device_) check(cudaSetDevice(device), "selecting the arrays' device");
}

Launcher::~Launcher() {
  if (owned_scratch_ != nullptr) {
    cudaFreeAsync(owned_scratch_, static_cast<cudaStream_t>(context_.stream));
  }
  if (device_ != previous_device_) cudaSetDevice(previous_device_);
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
                              std::size_t shared_bytes, const void* params) const {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max()) {
    throw ValueError("got work for " + std::to_string(blocks) +
                     " thread blocks, wanted under 2^31");
  }
  if (shared_bytes > default_shared_limit) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          "reserving shared memory (this GPU may have too little for the head size)");
  }
  void* argument = const_cast<void*>(params);
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), &argument,
                         shared_bytes, static_cast<cudaStream_t>(context_.stream)),
        "launching a kernel");
}

}  // namespace lastbit::cuda
