// What the blocks of a cluster tell each other. Clusters need Hopper: for earlier GPUs these
// compile to a trap, so their kernel must not be launched.
#pragma once

#include "kernels/cuda/common/vectors.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define LASTBIT_CLUSTER_PTX(text) text
#else
#define LASTBIT_CLUSTER_PTX(text) "trap;"
#endif

namespace lastbit::cuda {

/// The two halves of a barrier of all the cluster's threads. It has no fence, which would wait for
/// every load in flight. So it tells a block only that the others have started, and that they have
/// the values which they have used.
__device__ __forceinline__ void arrive_at_cluster() {
  asm volatile(LASTBIT_CLUSTER_PTX("barrier.cluster.arrive.relaxed.aligned;")::: "memory");
}
__device__ __forceinline__ void wait_for_cluster() {
  asm volatile(LASTBIT_CLUSTER_PTX("barrier.cluster.wait.aligned;")::: "memory");
}

/// Takes floats into a block's shared memory from the next block of its cluster, once. It is an
/// mbarrier that counts their bytes, so the sender neither waits nor needs a fence.
class Mailbox {
 public:
  /// For one thread to call. The cluster's barrier must come between this and any other use.
  __device__ __forceinline__ void init() {
    asm volatile(LASTBIT_CLUSTER_PTX("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                                     "fence.mbarrier_init.release.cluster;")
                 :
                 : "r"(shared_address(&barrier_))
                 : "memory");
  }

  /// For one thread to call, before or after the floats have come.
  __device__ __forceinline__ void expect(int floats) {
    asm volatile(LASTBIT_CLUSTER_PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;")
                 :
                 : "r"(shared_address(&barrier_)), "r"(4 * floats)
                 : "memory");
  }

  /// Stores x in the block before this one, where this block has `place`.
  __device__ __forceinline__ void send_back(float* place, float x) {
    asm volatile(LASTBIT_CLUSTER_PTX("{.reg .b32 rank, to, barrier;\n"
                                     "mov.u32 rank, %%cluster_ctarank;\n"
                                     "sub.u32 rank, rank, 1;\n"
                                     "mapa.shared::cluster.u32 to, %0, rank;\n"
                                     "mapa.shared::cluster.u32 barrier, %1, rank;\n"
                                     "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes."
                                     "f32 [to], %2, [barrier];}")::"r"(shared_address(place)),
                 "r"(shared_address(&barrier_)), "f"(x)
                 : "memory");
  }

  /// Returns once all the floats have come.
  __device__ __forceinline__ void wait() {
    unsigned done = 0;
    for (int tries = 0; done == 0; ++tries) {
      if (tries == 1 << 24) __trap();  // a fault, which would otherwise hang the GPU
      asm volatile(LASTBIT_CLUSTER_PTX("{.reg .pred done;\n"
                                       "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;\n"
                                       "selp.u32 %0, 1, 0, done;}")
                   : "=r"(done)
                   : "r"(shared_address(&barrier_))
                   : "memory");
    }
  }

 private:
  std::uint64_t barrier_;
};

}  // namespace lastbit::cuda
