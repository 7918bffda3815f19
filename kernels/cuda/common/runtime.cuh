// What every launcher needs of the CUDA runtime. Nothing here waits for the GPU, and all of it may
// run while a stream is being captured.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <functional>
#include <string>

#include "lastbit/context.hpp"
#include "support/index.hpp"

namespace lastbit::cuda {

inline constexpr int warp_size = 32;
inline constexpr unsigned all_lanes = 0xFFFFFFFFU;

/// Throws a CudaError that says what lastbit was `doing`.
void check(cudaError_t status, const char* doing);

int multiprocessor_count(int device);
/// How many blocks a multiprocessor has the shared memory for.
int blocks_that_fit(int device, std::size_t shared_bytes);

/// Any but the defaults need Hopper.
struct LaunchOptions {
  int cluster = 1;  ///< blocks
  /// Whether it may start as soon as the kernel before it allows (programmatic dependent launch).
  bool overlaps = false;
};

/// Makes a device current for its lifetime, and queues kernels on the context's stream.
class Launcher {
 public:
  Launcher(int device, const Context& context);
  ~Launcher();
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  /// Memory for this call's kernels. Call it once at most.
  void* scratch(std::size_t bytes);

  /// Launches a one-dimensional grid; an empty one is no error.
  template <class Params>
  void launch(void (*kernel)(Params), Index blocks, int threads, std::size_t shared_bytes,
              const Params& params, LaunchOptions options = {}) const {
    launch_untyped(reinterpret_cast<const void*>(kernel), blocks, threads, shared_bytes, &params,
                   options);
  }

 private:
  void launch_untyped(const void* kernel, Index blocks, int threads, std::size_t shared_bytes,
                      const void* params, LaunchOptions options) const;

  const Context& context_;
  int device_;
  std::function<void()> restore_device_;  ///< empty if the device was current already
  void* owned_scratch_ = nullptr;
};

}  // namespace lastbit::cuda
