// Packed offsets and pool slots live on the GPU, where no argument check can see them.
#pragma once

#include "kernels/cuda/common/vectors.cuh"
#include "support/problems/gdn.hpp"

namespace lastbit::cuda {

/// The scratch memory that `check_packing` needs: a multiple of 256 bytes, and 0 if not packed.
std::size_t packing_bytes(const GdnProblem& problem);

/// Queues a check of `cu_seqlens`, and points `problem` at a copy that is safe to follow. Bad
/// offsets become empty sequences, and the output NaN. Returns the running count of chunks before
/// each sequence and after the last.
const Index* check_packing(const Launcher& launcher, GdnProblem& problem, int chunk, void* scratch);

/// Whether sequence n has a state to work on. If not, see `fill_missing_output`.
__device__ inline bool has_slot(const GdnProblem& problem, Index n) {
  const Index slot = problem.slot(n);
  return !problem.in.state_indices.given() ||
         (slot >= 0 && slot < problem.in.initial_state.shape[0]);
}

/// Fills columns [col, col + cols) of a slotless sequence's output, with the whole block: zeros for
/// padding, and NaN for an index past the pool.
__device__ inline void fill_missing_output(const GdnProblem& problem, Index n, Index head, int col,
                                           int cols) {
  const Sequence sequence = problem.sequence(n);
  const View& out = problem.out.out;
  const float value = problem.slot(n) < 0 ? 0.0F : arith::quiet_nan();
  for (Index i = threadIdx.x; i < sequence.length * cols; i += blockDim.x) {
    const Index column = col + i % cols;
    if (column >= out.shape[3]) continue;
    arith::store(out, out.offset(sequence.row, sequence.start + i / cols, head, column), value);
  }
}

}  // namespace lastbit::cuda
