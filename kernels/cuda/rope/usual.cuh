// RoPE as most models have it: halves, and `step` in one 16-bit dtype. A thread moves a *group* of
// 8 lanes, and gets their partners from its neighbour. These steps serve RoPE from tables and from
// positions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <limits>

#include "kernels/arith/rope_step.hpp"
#include "kernels/cuda/common/vectors.cuh"

namespace lastbit::cuda {

inline constexpr int group_lanes = 8;
inline constexpr Index max_index = std::numeric_limits<int>::max();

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

/// A thread's group within a head.
struct GroupPlace {
  bool rotates;
  int group;
  int member;  ///< 0 for the first lanes of 8 pairs, and 1 for the second
  int pairs;   ///< which group of pairs those are
};

/// How a head's groups are shared out: first those that rotate, with the two members of a pair in
/// neighbouring threads, and then those that pass through.
struct HeadGroups {
  int half;  ///< of the rotated groups
  int rotated_start;
  int passed_start;

  static HeadGroups of(const RopeProblem& problem) {
    const auto in_groups = [](Index lanes) { return static_cast<int>(lanes / group_lanes); };
    return {in_groups(problem.pairs),
            in_groups(problem.rotated_start(problem.operands[0].in.shape[3])),
            in_groups(problem.passed_start())};
  }

  [[nodiscard]] __device__ GroupPlace place(unsigned thread) const {
    const bool rotates = thread < 2 * half;
    const int member = thread % 2;
    const int pairs = thread / 2;
    const int group =
        rotates ? rotated_start + pairs + member * half : passed_start + thread - 2 * half;
    return {rotates, group, member, pairs};
  }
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

/// A group's result, with `zero` added. The whole warp calls it together.
template <class T, class Group = Packed<T, group_lanes>>
__device__ __forceinline__ Group turn_group(const arith::RopePass& pass, const GroupPlace& place,
                                            const Group& x, const Group& cos, const Group& sin,
                                            float zero) {
  using Two = TwoLanes<T>;
  const bool negate = (pass.backward != pass.negate_sin) == (place.member == 1);
  const std::uint32_t sign = negate ? Two::signs : 0;
  const std::uint32_t added = arith::narrow_pair<T>(zero, zero);
  Group y;
#pragma unroll
  for (int j = 0; j < group_lanes / 2; ++j) {
    const std::uint32_t word = x.words[j];
    const std::uint32_t z = __shfl_xor_sync(all_lanes, word, 1);
    const std::uint32_t turned =
        Two::add_rn(Two::mul_rn(word, cos.words[j]), Two::mul_rn(z, sin.words[j] ^ sign));
    y.words[j] = Two::add_rn(place.rotates ? turned : word, added);
  }
  return y;
}

/// Whether `turn_group` gives the problem's bits, if its tables are in q's dtype.
inline bool has_common_recipe(const RopeProblem& problem) {
  const RopeRecipe& recipe = problem.recipe;
  const auto& [in, out] = problem.operands[0];
  return recipe.pairing == Pairing::half && recipe.table != TableLayout::doubled &&
         arith::RopePass::of(problem).rounding == Rounding::step &&
         recipe.grad_zeros != GradZeros::before_cast && size_of(in.dtype) == 2 &&
         out.dtype == in.dtype;
}

/// Launches the kernel for the recipe of most models, if the problem is one for it. The operands
/// must have one dtype, and split into aligned groups of 8 lanes.
bool launch_common_rope(const Launcher& launcher, const RopeProblem& problem);

}  // namespace lastbit::cuda
