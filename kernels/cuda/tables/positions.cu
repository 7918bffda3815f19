// RoPE from positions. A block makes one token's cosines and sines in shared memory, for all its
// heads. In the usual recipe (rope/usual.cuh) the heads are on their way to the registers
// meanwhile. In any other, each warp then turns a head at a time.
#include "kernels/cuda/tables/positions.hpp"

#include "kernels/cuda/common/compact.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/rope/usual.cuh"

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

constexpr int most_threads = 256;
constexpr int groups_each = 4;  ///< for a thread of the usual kernel

struct UsualParams {
  Divisor blocks_per_token;
  Divisor tokens;
  Divisor groups;  ///< of a head
  unsigned q_heads;
  unsigned heads;  ///< of q and k
  HeadGroups head;
  std::array<std::array<GroupView, 2>, 2> operands;  ///< q and k, each in and out
  arith::RopePass pass;
  arith::TablesJob tables;
};

template <class T>
__global__ void __launch_bounds__(most_threads)
    usual_positions_kernel(const __grid_constant__ UsualParams params) {
  using Group = Packed<T, group_lanes>;
  const unsigned token = params.blocks_per_token.quotient(blockIdx.x);
  const unsigned b = params.tokens.quotient(token);
  const unsigned t = params.tokens.remainder(token);
  const unsigned first =
      params.blocks_per_token.remainder(blockIdx.x) * groups_each * blockDim.x + threadIdx.x;
  const auto place_of = [&](int i) {
    return params.head.place(params.groups.remainder(first + i * blockDim.x));
  };
  // Where the thread's group i lies in the input (side 0) or the output, if there is such a group.
  const auto address = [&](int i, int side) -> Group* {
    const unsigned head = params.groups.quotient(first + i * blockDim.x);
    const bool is_k = head >= params.q_heads;
    if (head >= params.heads) return nullptr;
    return &params.operands[is_k ? 1 : 0][side].template at<Group>(
        b, t, is_k ? head - params.q_heads : head, place_of(i).group);
  };
  std::array<Group, groups_each> x{};
#pragma unroll
  for (int i = 0; i < groups_each; ++i) {
    if (const Group* from = address(i, 0)) x[i] = *from;
  }

  const int pairs = params.head.half * group_lanes;
  T* cos = &shared_as<T>();
  T* sin = cos + pairs;
#pragma unroll 1
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    const arith::CosSin entry = arith::table_pair(params.tables, b, t, pair);
    cos[pair] = arith::narrow<T>(entry.cos);
    sin[pair] = arith::narrow<T>(entry.sin);
  }
  __syncthreads();

  const arith::RopePass& pass = params.pass;
#pragma unroll
  for (int i = 0; i < groups_each; ++i) {
    const GroupPlace place = place_of(i);
    const int entry = place.rotates ? place.pairs * group_lanes : 0;
    const Group y = turn_group<T>(pass, place, x[i], Group::at(cos + entry), Group::at(sin + entry),
                                  place.rotates ? pass.zero_after_cast : pass.zero_for_passed);
    if (Group* to = address(i, 1)) *to = y;
  }
}

/// False if the job is not one for the usual kernel.
bool launch_usual(const Launcher& launcher, const arith::PositionsJob& job) {
  const RopeProblem& rope = job.rope;
  const View& q = rope.operands[0].in;
  const View& k = rope.operands[1].in;
  const Index size = q.shape[3];
  const Index heads = q.shape[2] + k.shape[2];
  const Index groups = heads * size / group_lanes;
  if (!has_common_recipe(rope) || (k.given() && (k.dtype != q.dtype || k.shape[3] != size)) ||
      rope.pairs % group_lanes != 0 || groups == 0 || groups > max_index / 2 || rope.tokens == 0) {
    return false;
  }
  const Index blocks_per_token = ceil_div(groups, groups_each * most_threads);
  const Index warps = ceil_div(groups, blocks_per_token * groups_each * warp_size);
  UsualParams params{.blocks_per_token = Divisor(blocks_per_token),
                     .tokens = Divisor(rope.tokens),
                     .groups = Divisor(size / group_lanes),
                     .q_heads = static_cast<unsigned>(q.shape[2]),
                     .heads = static_cast<unsigned>(heads),
                     .head = HeadGroups::of(rope),
                     .pass = arith::RopePass::of(rope),
                     .tables = job.tables};
  for (int i = 0; i < (k.given() ? 2 : 1); ++i) {
    const auto& [in, out] = rope.operands[i];
    if (!moves_in_groups(in, 2 * group_lanes) || !moves_in_groups(out, 2 * group_lanes) ||
        !params.operands[i][0].set(in) || !params.operands[i][1].set(out)) {
      return false;
    }
  }
  launcher.launch(q.dtype == DType::bfloat16 ? usual_positions_kernel<arith::BFloat16>
                                             : usual_positions_kernel<arith::Float16>,
                  rope.batch * rope.tokens * blocks_per_token, static_cast<int>(warps) * warp_size,
                  2 * rope.pairs * size_of(q.dtype), params);
  return true;
}

}  // namespace

void rope_positions(const arith::PositionsJob& job, const Context& context) {
  const RopeProblem& rope = job.rope;
  const Launcher launcher(rope.operands[0].in.device, context);
  if (launch_usual(launcher, job)) return;
  launcher.launch(positions_kernel, rope.batch * rope.tokens, block_threads,
                  rope.pairs * sizeof(arith::CosSin), job);
}

}  // namespace lastbit::cuda
