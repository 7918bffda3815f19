// RoPE from positions. A block makes one token's cosines and sines in shared memory, and then each
// of its warps turns a head at a time.
#include "kernels/cuda/tables/positions.hpp"

#include "kernels/cuda/common/warp.cuh"

namespace lastbit::cuda {
namespace {

constexpr int block_threads = 128;

__global__ void __launch_bounds__(block_threads)
    positions_kernel(const __grid_constant__ arith::PositionsJob job) {
  const RopeProblem& rope = job.rope;
  auto* row = &shared_as<arith::CosSin>();
  const Index b = blockIdx.x / rope.tokens;
  const Index t = blockIdx.x % rope.tokens;
  for (Index pair = threadIdx.x; pair < rope.pairs; pair += block_threads) {
    row[pair] = arith::table_pair(job.tables, b, t, pair);
  }
  __syncthreads();
  for (const RopeOperand& operand : rope.operands) {
    arith::with_float_type(operand.in.dtype, [&]<class T>(T) {
      for (Index head = warp_index(); head < operand.in.shape[2];
           head += block_threads / warp_size) {
        arith::turn_head<T>(rope, operand, row, b, t, head, lane_index(), warp_size);
      }
    });
  }
}

}  // namespace

void rope_positions(const arith::PositionsJob& job, const Context& context) {
  const RopeProblem& rope = job.rope;
  Launcher(rope.operands[0].in.device, context)
      .launch(positions_kernel, rope.batch * rope.tokens, block_threads,
              rope.pairs * sizeof(arith::CosSin), job);
}

}  // namespace lastbit::cuda
