// Copies from global to shared memory that bypass the registers and run while the thread goes on.
// Each moves 16 bytes, between addresses that are multiples of 16.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/common/vectors.cuh"

namespace lastbit::cuda {

__device__ __forceinline__ void copy_async(void* shared, const void* global) {
  __pipeline_memcpy_async(shared, global, 16);
}

/// `copy_async` if `wanted`, and otherwise zeros, with no read of `global`.
__device__ __forceinline__ void copy_async_or_clear(void* shared, const void* global, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(wanted ? 16 : 0)
               : "memory");
}

/// Waits for every copy that this thread has started. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_own_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

/// Waits for every copy that the block has started. It is a `__syncthreads` too.
__device__ __forceinline__ void wait_for_block_copies() {
  wait_for_own_copies();
  __syncthreads();
}

/// Asks for an element's cache line to be brought into the L2 cache.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}
__device__ __forceinline__ void prefetch(const View& view, Index offset) {
  prefetch(elements<const char>(view) + offset * size_of(view.dtype));
}

}  // namespace lastbit::cuda
