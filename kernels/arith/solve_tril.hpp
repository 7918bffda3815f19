// The inverse of I + L as FLA's `solve_tril` finds it on 4 warps, in FP32 with FMAs: forward
// substitution in each 16 x 16 block of the diagonal, and then between the blocks.
#pragma once

#include <array>

#include "kernels/arith/fp32.hpp"

namespace lastbit::arith::fla {

/// The storage and steps for one matrix of up to `size` rows.
struct SolveTril {
  static constexpr int size = 64;
  static constexpr int block = 16;
  using Square = std::array<std::array<float, size + 1>, size>;  // padded against bank conflicts

  Square l;  ///< the input, strictly lower
  Square x;  ///< the result; blocks above the diagonal hold sums on the way, and are not cleared

  /// `each(count, step)` must call step(i) for all i below count, in any order, and wait for them.
  template <class Each>
  LASTBIT_HD void run(int blocks, const Each& each) {
    each(blocks * block, [&](int col) { substitute(col); });
    for (int distance = 1; distance < blocks; ++distance) {
      const auto each_element = [&](const auto& step) {
        each((blocks - distance) * block * block, [&](int i) {
          const int left = i / (block * block) * block;
          step(left + distance * block, left, i / block % block, i % block);
        });
      };
      // X21 = -(X22 L21) X11 next to the diagonal, and further out X31 = -X33 (L31 X11 + L32 X21).
      // The inner product waits in the block's mirror image.
      each_element([&](int top, int left, int i, int j) {
        x[left + i][top + j] = distance == 1
                                   ? dot(&x[top + i][top], l, top, left + j, block)
                                   : dot(&l[top + i][left], x, left, left + j, top - left);
      });
      each_element([&](int top, int left, int i, int j) {
        x[top + i][left + j] =
            sub_rn(0, distance == 1 ? dot(&x[left + i][top], x, left, left + j, block)
                                    : dot(&x[top + i][top], x, left, top + j, block));
      });
    }
  }

 private:
  /// The chain of FMAs over `a` and column `col` of b, from row `first` down.
  LASTBIT_HD static float dot(const float* a, const Square& b, int first, int col, int count) {
    float sum = 0;
    for (int k = 0; k < count; ++k) sum = fma_rn(a[k], b[first + k][col], sum);
    return sum;
  }

  /// One column of a block on the diagonal.
  LASTBIT_HD void substitute(int col) {
    const int first = col / block * block;
    std::array<float, block> m;  // of the inverse less I
    for (int i = 0; i < block; ++i) m[i] = sub_rn(0, l[first + i][col]);
    for (int i = 2; i < block; ++i) {
      // Each warp sums four rows by butterfly, whose first addition is fused, and then the warps
      // are folded.
      const auto a = [&](int k) { return sub_rn(0, l[first + i][first + k]); };
      const auto pair = [&](int k) { return fma_rn(a(k), m[k], mul_rn(a(k + 2), m[k + 2])); };
      const auto warp = [&](int w) { return add_rn(pair(4 * w), pair(4 * w + 1)); };
      m[i] = add_rn(m[i], add_rn(add_rn(warp(0), warp(2)), add_rn(warp(1), warp(3))));
    }
    for (int i = 0; i < block; ++i) x[first + i][col] = add_rn(m[i], first + i == col ? 1 : 0);
  }
};

}  // namespace lastbit::arith::fla
