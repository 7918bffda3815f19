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

/// Whether a slot has a state to work on.
__device__ inline bool is_in_pool(const GdnProblem& problem, Index slot) {
  return !problem.in.state_indices.given() ||
         (slot >= 0 && slot < problem.in.initial_state.shape[0]);
}

__device__ inline bool has_slot(const GdnProblem& problem, Index n) {
  return is_in_pool(problem, problem.slot(n));
}

/// The output of a sequence with no state: zero for padding, and NaN for a slot past the pool.
__device__ inline float missing_output(Index slot) { return slot < 0 ? 0.0F : arith::quiet_nan(); }

/// Fills columns [col, col + cols) of sequence n's output, with the whole block.
__device__ inline void fill_output(const GdnProblem& problem, Index n, Index head, int col,
                                   int cols, float value) {
  const Sequence sequence = problem.sequence(n);
  const View& out = problem.out.out;
#pragma unroll 1
  for (Index i = threadIdx.x; i < sequence.length * cols; i += blockDim.x) {
    const Index column = col + i % cols;
    if (column >= out.shape[3]) continue;
    arith::store(out, out.offset(sequence.row, sequence.start + i / cols, head, column), value);
  }
}

__device__ inline void fill_missing_output(const GdnProblem& problem, Index n, Index head, int col,
                                           int cols) {
  fill_output(problem, n, head, col, cols, missing_output(problem.slot(n)));
}

}  // namespace lastbit::cuda
