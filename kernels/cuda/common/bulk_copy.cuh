// Large copies from global to shared memory that the block's threads do not have to make.
#pragma once

#include <cuda_awbarrier_primitives.h>

#include "kernels/cuda/common/vectors.cuh"

namespace lastbit::cuda {

/// Lives in shared memory, and tracks one copy at a time. A team of `threads` threads starts each,
/// and any thread may wait for it. Hopper's copy engine does the work; before Hopper, each thread
/// of the team queues its share.
template <int threads>
class BulkCopy {
 public:
  /// For one thread to call. A barrier must come between this and any other use.
  __device__ void prepare() { __mbarrier_init(&barrier_, has_engine ? 1 : threads); }

  /// `thread` is counted within the team. A barrier must come between the last reads of `to` and
  /// this.
  __device__ __forceinline__ void start(int thread, float* to, const float* from, int floats) {
    if constexpr (has_engine) {
      if (thread != 0) return;
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
          :
          : "r"(shared_address(to)), "l"(from), "r"(floats * 4), "r"(shared_address(&barrier_))
          : "memory");
    } else {
      for (int i = 4 * thread; i < floats; i += 4 * threads) {
        copy_async(to + i, from + i);
      }
      __pipeline_arrive_on(&barrier_);
      __mbarrier_arrive(&barrier_);
    }
  }

  /// Whether the copy that had `earlier` others before it has arrived.
  __device__ __forceinline__ bool arrived(unsigned earlier) {
    unsigned done = 0;
    asm volatile(
        "{.reg .pred done;\n"
        "mbarrier.test_wait.parity.shared.b64 done, [%1], %2;\n"
        "selp.u32 %0, 1, 0, done;}"
        : "=r"(done)
        : "r"(shared_address(&barrier_)), "r"(earlier & 1U)
        : "memory");
    return done != 0;
  }

  __device__ __forceinline__ void wait(unsigned earlier) {
    while (!arrived(earlier)) {
    }
  }

 private:
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  static constexpr bool has_engine = true;
#else
  static constexpr bool has_engine = false;
#endif

  __mbarrier_t barrier_;
};

}  // namespace lastbit::cuda
