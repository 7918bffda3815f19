// Large copies from global to shared memory. From Hopper on, the tensor memory accelerator (TMA)
// makes them, and costs the block one instruction. Before Hopper, the threads share the work.
//
//     one thread:     copy.init();                     then a barrier of the block
//     the producers:  copy.start(thread, to, from, n); once nobody still reads `to`
//     any consumer:   copy.wait(i);                    for copy number i = 0, 1, 2, ...
#pragma once

#include <cuda_awbarrier_primitives.h>

#include "kernels/cuda/common/async_copy.cuh"

// The older name for the block's own shared memory, shared::cluster, costs a call into the driver
// on sm_120.
#if CUDART_VERSION >= 12080
#define LASTBIT_BULK_DESTINATION "shared::cta"
#else
#define LASTBIT_BULK_DESTINATION "shared::cluster"
#endif

namespace lastbit::cuda {

/// An mbarrier that tracks one copy at a time. It lives in shared memory. A group of `threads`
/// threads starts each copy together, and any thread of the block may wait for it.
template <int threads>
class BulkCopy {
 public:
  /// For one thread to call. A barrier must come between this and any other use.
  __device__ void init() {
    __mbarrier_init(&barrier_, has_tma ? 1 : threads);
    fence_before_tma();
  }

  /// Starts a copy of `count` elements. Both addresses, and the size in bytes, are multiples of 16.
  /// `thread` is counted within the group. A barrier must come between the last use of `to` and
  /// this, and every wait for the copy before must have returned.
  template <class T>
  __device__ __forceinline__ void start(int thread, T* to, const T* from, int count) {
    constexpr int element_bytes = sizeof(T);
    if constexpr (has_tma) {
      if (thread != 0) return;
      fence_before_tma();
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
          "cp.async.bulk." LASTBIT_BULK_DESTINATION
          ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
          :
          : "r"(shared_address(to)), "l"(from), "r"(count * element_bytes),
            "r"(shared_address(&barrier_))
          : "memory");
    } else {
      constexpr int each = 16 / element_bytes;
      for (int i = each * thread; i < count; i += each * threads) copy_async(to + i, from + i);
      __pipeline_arrive_on(&barrier_);
      __mbarrier_arrive(&barrier_);
    }
  }

  /// Whether copy `number` has arrived. The barrier keeps only the number's parity, so ask only
  /// once the copy before it has arrived, and before the next one has.
  __device__ __forceinline__ bool arrived(unsigned number) {
    unsigned done = 0;
    asm volatile(
        "{.reg .pred done;\n"
        "mbarrier.test_wait.parity.shared.b64 done, [%1], %2;\n"
        "selp.u32 %0, 1, 0, done;}"
        : "=r"(done)
        : "r"(shared_address(&barrier_)), "r"(number & 1U)
        : "memory");
    return done != 0;
  }

  __device__ __forceinline__ void wait(unsigned number) {
    while (!arrived(number)) {
    }
  }

 private:
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  static constexpr bool has_tma = true;
#else
  static constexpr bool has_tma = false;
#endif

  /// The TMA reaches shared memory by another path than threads do, which PTX calls the async
  /// proxy. Barriers do not order the two paths; this puts the threads' accesses first.
  __device__ __forceinline__ static void fence_before_tma() {
    if constexpr (has_tma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __mbarrier_t barrier_;
};

}  // namespace lastbit::cuda
