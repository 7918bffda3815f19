// Barriers for some of a block's warps.
#pragma once

namespace lastbit::cuda {

/// One of the hardware's 16 named barriers. Number 0 is that of `__syncthreads`. It opens once
/// `threads` threads have come, by `sync` or by `arrive`, and is then ready for its next use. What
/// they wrote to memory before they came is visible to those that waited.
///
/// Whole warps make each call. A warp must not come a second time before the barrier has opened.
template <int threads>
struct NamedBarrier {
  static_assert(threads % 32 == 0);

  int number;

  /// Comes, and waits for the others.
  __device__ __forceinline__ void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(threads) : "memory");
  }

  /// Comes, and goes on at once.
  __device__ __forceinline__ void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(threads) : "memory");
  }
};

}  // namespace lastbit::cuda
