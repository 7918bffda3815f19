// RoPE from tables, in the usual recipe. To run at a copy's speed it is shaped like a copy. A
// thread moves one group of a head or two, the threads follow the order of memory, and finding a
// thread's place takes only a few 32-bit instructions.
#include "kernels/cuda/rope/usual.cuh"

#include "kernels/arith/plan.hpp"

namespace lastbit::cuda {
namespace {

constexpr int block_threads = 128;
/// The whole batch goes through a stretch of tokens before the next, so that a table that it shares
/// is read from DRAM once. DRAM wants long runs, and a run is shorter if it holds only one head.
constexpr Index stretch_of_all_heads = 1024;
constexpr Index stretch_of_one_head = 8192;

/// Division of numbers under 2^31 by a multiplication (Granlund and Montgomery, 1994).
struct Divisor {
  unsigned value;
  unsigned shift = arith::ceil_log2(value);
  unsigned multiplier = static_cast<unsigned>((((Index{1} << shift) - value) << 32) / value + 1);

  /// Leaves the quotient in `n`, and returns the remainder.
  __device__ __forceinline__ unsigned take_from(unsigned& n) const {
    const unsigned quotient = (__umulhi(n, multiplier) + n) >> shift;
    const unsigned remainder = n - quotient * value;
    n = quotient;
    return remainder;
  }
};

struct CommonParams {
  // A thread's number has these digits, lowest first, and then its stretch.
  Divisor groups;  ///< of a head
  Divisor inner;   ///< the heads of q and k, or the tokens of a stretch: those closer in memory
  Divisor outer;   ///< the others
  Divisor batch;
  bool heads_inner;
  int stretch;
  int tokens;
  int q_heads;
  HeadGroups head;
  std::array<std::array<GroupView, 2>, 2> operands;  ///< q and k, each in and out
  GroupView cos;
  GroupView sin;
  arith::RopePass pass;
  RopeProblem problem;
};

template <class T, int heads>
__global__ void __launch_bounds__(block_threads)
    common_rope_kernel(const __grid_constant__ CommonParams params) {
  using Group = Packed<T, group_lanes>;
  const RopeProblem& problem = params.problem;
  const arith::RopePass& pass = params.pass;
  unsigned digits = blockIdx.x * block_threads + threadIdx.x;
  GroupPlace place = params.head.place(params.groups.take_from(digits));
  const unsigned inner = params.inner.take_from(digits);
  const unsigned outer = params.outer.take_from(digits);
  const int b = params.batch.take_from(digits);
  const int t = digits * params.stretch + (params.heads_inner ? outer : inner);
  const int head = heads * (params.heads_inner ? inner : outer);
  if (t >= params.tokens) return;

  const bool is_k = head >= params.q_heads;
  const auto& [in, out] = params.operands[is_k ? 1 : 0];
  const int own_head = is_k ? head - params.q_heads : head;
  std::array<Group, heads> x;
#pragma unroll
  for (int i = 0; i < heads; ++i) x[i] = in.template at<Group>(b, t, own_head + i, place.group);

  float zero = place.rotates ? pass.zero_after_cast : pass.zero_for_passed;
  std::array<int, 2> row{b, t};
  if (problem.positions.given()) {
    row = {static_cast<int>(problem.position(b, t)), 0};
    if (!problem.has_table_row(b, t)) {
      place.rotates = false;
      zero = arith::quiet_nan();
    }
  }
  Group cos{};
  Group sin{};
  if (place.rotates) {
    // A table with an entry for each lane has the members' entries in its two halves.
    const int apart = problem.recipe.table == TableLayout::lane ? params.head.half : 0;
    const int sin_member = pass.backward ? 1 - place.member : place.member;
    cos = params.cos.at<Group>(row[0], row[1], 0, place.pairs + place.member * apart);
    sin = params.sin.at<Group>(row[0], row[1], 0, place.pairs + sin_member * apart);
  }
#pragma unroll
  for (int i = 0; i < heads; ++i) {
    out.template at<Group>(b, t, own_head + i, place.group) =
        turn_group<T>(pass, place, x[i], cos, sin, zero);
  }
}

}  // namespace

bool launch_common_rope(const Launcher& launcher, const RopeProblem& problem) {
  const View& q = problem.operands[0].in;
  const View& k = problem.operands[1].in;
  const Index size = q.shape[3];
  // Two heads to a thread keep enough loads in flight for an H200's DRAM.
  const bool two_heads = q.shape[2] % 2 == 0 && k.shape[2] % 2 == 0;
  const Index heads = (q.shape[2] + k.shape[2]) / (two_heads ? 2 : 1);
  const bool heads_inner = q.strides[2] <= q.strides[1];
  const Index stretches =
      ceil_div(problem.tokens, heads_inner ? stretch_of_all_heads : stretch_of_one_head);
  if (!has_common_recipe(problem) || problem.cos.dtype != q.dtype ||
      (k.given() && k.shape[3] != size) || stretches == 0)
    return false;
  const Index stretch = ceil_div(problem.tokens, stretches);
  const Index threads = size / group_lanes * heads * problem.batch * stretch * stretches;
  if (threads == 0 || threads > max_index - block_threads) return false;

  const auto divisor = [](Index n) { return Divisor{static_cast<unsigned>(n)}; };
  CommonParams params{.groups = divisor(size / group_lanes),
                      .inner = divisor(heads_inner ? heads : stretch),
                      .outer = divisor(heads_inner ? stretch : heads),
                      .batch = divisor(problem.batch),
                      .heads_inner = heads_inner,
                      .stretch = static_cast<int>(stretch),
                      .tokens = static_cast<int>(problem.tokens),
                      .q_heads = static_cast<int>(q.shape[2]),
                      .head = HeadGroups::of(problem),
                      .pass = arith::RopePass::of(problem),
                      .problem = problem};
  bool fits = params.cos.set(problem.cos) && params.sin.set(problem.sin);
  for (int i = 0; i < (k.given() ? 2 : 1); ++i) {
    fits = fits && params.operands[i][0].set(problem.operands[i].in) &&
           params.operands[i][1].set(problem.operands[i].out);
  }
  if (!fits) return false;
  const auto kernel = [two_heads]<class T>(T) {
    return two_heads ? common_rope_kernel<T, 2> : common_rope_kernel<T, 1>;
  };
  launcher.launch(q.dtype == DType::bfloat16 ? kernel(arith::BFloat16{}) : kernel(arith::Float16{}),
                  ceil_div(threads, block_threads), block_threads, 0, params);
  return true;
}

}  // namespace lastbit::cuda
