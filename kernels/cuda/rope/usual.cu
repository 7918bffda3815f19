// RoPE as most models have it: halves, and `step` in one 16-bit dtype. To run at a copy's speed it
// is shaped like a copy. A thread moves one group of 8 lanes of a head or two, the threads follow
// the order of memory, and finding a thread's place takes only a few 32-bit instructions.
#include "kernels/cuda/rope/usual.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <limits>

#include "kernels/arith/plan.hpp"
#include "kernels/arith/rope_step.hpp"
#include "kernels/cuda/common/vectors.cuh"

namespace lastbit::cuda {
namespace {

constexpr int group_lanes = 8;
constexpr int block_threads = 128;
/// The whole batch goes through a stretch of tokens before the next, so that a table that it shares
/// is read from DRAM once. DRAM wants long runs, and a run is shorter if it holds only one head.
constexpr Index stretch_of_all_heads = 1024;
constexpr Index stretch_of_one_head = 8192;
constexpr Index max_index = std::numeric_limits<int>::max();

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

/// A view of up to four axes, as groups.
struct GroupView {
  void* data = nullptr;
  std::array<int, 3> steps{};

  /// False unless every group of `view` can be reached in 32 bits.
  bool set(const View& view) {
    data = view.data;
    Index reach = view.shape[view.ndim - 1];
    for (int axis = 0; axis + 1 < view.ndim; ++axis) {
      const Index step = view.shape[axis] > 1 ? view.strides[axis] / group_lanes : 0;
      reach += std::abs(step) * (view.shape[axis] - 1);
      steps[axis] = static_cast<int>(step);
    }
    return reach <= max_index;
  }

  template <class Group>
  [[nodiscard]] __device__ Group& at(int i, int j, int k, int group) const {
    return static_cast<Group*>(data)[i * steps[0] + j * steps[1] + k * steps[2] + group];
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
  int half;  ///< of the rotated groups
  int rotated_start;
  int passed_start;
  std::array<std::array<GroupView, 2>, 2> operands;  ///< q and k, each in and out
  GroupView cos;
  GroupView sin;
  arith::RopePass pass;
  RopeProblem problem;
};

/// Two 16-bit lanes in a word, through mul.rn and add.rn of their own format. Those round once,
/// where eager rounds to FP32 first, but FP32 is wide enough that its rounding never changes the
/// next.
template <class T>
struct TwoLanes {
  using Native = std::conditional_t<std::is_same_v<T, arith::BFloat16>, __nv_bfloat162, __half2>;
  static constexpr std::uint32_t signs = 0x80008000U;

  __device__ static std::uint32_t mul_rn(std::uint32_t a, std::uint32_t b) {
    return as<std::uint32_t>(__hmul2_rn(as<Native>(a), as<Native>(b)));
  }
  __device__ static std::uint32_t add_rn(std::uint32_t a, std::uint32_t b) {
    return as<std::uint32_t>(__hadd2_rn(as<Native>(a), as<Native>(b)));
  }

 private:
  template <class To, class From>
  __device__ static To as(From from) {
    To to;
    memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
    return to;
  }
};

template <class T, int heads>
__global__ void __launch_bounds__(block_threads)
    common_rope_kernel(const __grid_constant__ CommonParams params) {
  using Group = Packed<T, group_lanes>;
  using Two = TwoLanes<T>;
  const RopeProblem& problem = params.problem;
  const arith::RopePass& pass = params.pass;
  unsigned digits = blockIdx.x * block_threads + threadIdx.x;
  const unsigned place = params.groups.take_from(digits);
  const unsigned inner = params.inner.take_from(digits);
  const unsigned outer = params.outer.take_from(digits);
  const int b = params.batch.take_from(digits);
  const int t = digits * params.stretch + (params.heads_inner ? outer : inner);
  const int head = heads * (params.heads_inner ? inner : outer);
  if (t >= params.tokens) return;

  // The two members of a pair are in neighbouring threads.
  const int member = place % 2;
  const int own = place / 2 + member * params.half;
  const int partner = place / 2 + (1 - member) * params.half;
  bool rotates = place < 2 * params.half;
  const int group =
      rotates ? params.rotated_start + own : params.passed_start + place - 2 * params.half;
  const bool is_k = head >= params.q_heads;
  const auto& [in, out] = params.operands[is_k ? 1 : 0];
  const int own_head = is_k ? head - params.q_heads : head;
  std::array<Group, heads> x;
#pragma unroll
  for (int i = 0; i < heads; ++i) x[i] = in.template at<Group>(b, t, own_head + i, group);

  float zero = rotates ? pass.zero_after_cast : pass.zero_for_passed;
  std::array<int, 2> row{b, t};
  if (problem.positions.given()) {
    row = {static_cast<int>(problem.position(b, t)), 0};
    if (!problem.has_table_row(b, t)) {
      rotates = false;
      zero = arith::quiet_nan();
    }
  }
  Group cos{};
  Group sin{};
  if (rotates) {
    const bool by_lane = problem.recipe.table == TableLayout::lane;
    cos = params.cos.at<Group>(row[0], row[1], 0, by_lane ? own : place / 2);
    sin = params.sin.at<Group>(row[0], row[1], 0,
                               !by_lane        ? place / 2
                               : pass.backward ? partner
                                               : own);
  }
  const std::uint32_t sign = (pass.backward != pass.negate_sin) == (member == 1) ? Two::signs : 0;
  const std::uint32_t added = arith::narrow_pair<T>(zero, zero);
#pragma unroll
  for (int i = 0; i < heads; ++i) {
    Group y;
#pragma unroll
    for (int j = 0; j < group_lanes / 2; ++j) {
      const std::uint32_t word = x[i].words[j];
      const std::uint32_t z = __shfl_xor_sync(all_lanes, word, 1);
      const std::uint32_t turned =
          Two::add_rn(Two::mul_rn(word, cos.words[j]), Two::mul_rn(z, sin.words[j] ^ sign));
      y.words[j] = Two::add_rn(rotates ? turned : word, added);
    }
    out.template at<Group>(b, t, own_head + i, group) = y;
  }
}

bool has_common_recipe(const RopeProblem& problem) {
  const RopeRecipe& recipe = problem.recipe;
  const auto& [in, out] = problem.operands[0];
  return recipe.pairing == Pairing::half && recipe.table != TableLayout::doubled &&
         arith::RopePass::of(problem).rounding == Rounding::step &&
         recipe.grad_zeros != GradZeros::before_cast && size_of(in.dtype) == 2 &&
         out.dtype == in.dtype && problem.cos.dtype == in.dtype;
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
  if (!has_common_recipe(problem) || (k.given() && k.shape[3] != size) || stretches == 0)
    return false;
  const Index stretch = ceil_div(problem.tokens, stretches);
  const Index threads = size / group_lanes * heads * problem.batch * stretch * stretches;
  if (threads == 0 || threads > max_index - block_threads) return false;

  const auto divisor = [](Index n) { return Divisor{static_cast<unsigned>(n)}; };
  const auto in_groups = [](Index lanes) { return static_cast<int>(lanes / group_lanes); };
  CommonParams params{.groups = divisor(size / group_lanes),
                      .inner = divisor(heads_inner ? heads : stretch),
                      .outer = divisor(heads_inner ? stretch : heads),
                      .batch = divisor(problem.batch),
                      .heads_inner = heads_inner,
                      .stretch = static_cast<int>(stretch),
                      .tokens = static_cast<int>(problem.tokens),
                      .q_heads = static_cast<int>(q.shape[2]),
                      .half = in_groups(problem.pairs),
                      .rotated_start = in_groups(problem.rotated_start(size)),
                      .passed_start = in_groups(problem.passed_start()),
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
