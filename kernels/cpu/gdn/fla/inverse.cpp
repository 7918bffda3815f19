// The inverse grows by doubling: two diagonal blocks X11 and X22 that are already inverted get the
// block X21 = -X22 L21 X11 between them. A tensor core takes no FP32, so Triton splits each operand
// into a high and a low part and adds three products. The parts are TF32 up to blocks of 16, and
// BF16 above.
#include "kernels/cpu/gdn/fla/inverse.hpp"

#include "kernels/cpu/common/tensor_product.hpp"

namespace lastbit::cpu::fla {
namespace {

using arith::fma_rn;
using arith::mul_rn;

/// A square matrix in two parts.
struct Split {
  Format format;
  Matrix high;
  Matrix low;

  /// Of x_ij factors[i]. The compiler fuses that product into the subtraction that finds the low
  /// part.
  Split(Format part_format, const Block& x, const float* factors = nullptr)
      : format(part_format), high(x.rows, x.cols), low(x.rows, x.cols) {
    const auto factor = [factors](int i) { return factors == nullptr ? 1.0F : factors[i]; };
    assign(high, [&](int i, int j) { return mul_rn(x[i][j], factor(i)); });
    if (format == Format::tf32) {
      assign(high, [&](int i, int j) { return arith::fla::tf32_high(high[i][j]); });
    } else {
      round_in_place(format, high);
    }
    assign(low, [&](int i, int j) { return fma_rn(x[i][j], factor(i), -high[i][j]); });
    if (format != Format::tf32) round_in_place(format, low);
  }
};

/// c += a b, adding the terms with an even k first.
void add_even_then_odd(const Block& a, const Block& b, const Block& c) {
  const Matrix half(a.rows, a.cols / 2);
  for (int odd = 0; odd < 2; ++odd) {
    assign(half, [&](int i, int k) { return a[i][2 * k + odd]; });
    add_tensor_product(Format::tf32, half, {b[odd], b.rows / 2, b.cols, 2 * b.stride}, c);
  }
}

class Inverter {
 public:
  Inverter(const arith::fla::Plan& plan, const Block& decayed, const float* beta, const Block& x)
      : plan_(plan), decayed_(decayed), beta_(beta), x_(x) {}

  void run() const {
    for (int at = 0; at < 64; at += 16) invert_diagonal(at);
    for (int at = 0; at < 64; at += 32) join(at, 16);
    join(0, 32);
  }

 private:
  /// c = a b, the small products first.
  void multiply(const Split& a, const Split& b, const Block& c) const {
    const auto add = [&](const Block& left, const Block& right) {
      if (a.format == Format::tf32 && plan_.narrow_beta) return add_even_then_odd(left, right, c);
      add_tensor_product(a.format, left, right, c);
    };
    assign(c, [](int, int) { return 0.0F; });
    add(a.low, b.high);
    add(a.high, b.low);
    add(a.high, b.high);
  }

  /// The 16 x 16 block at `at`. Each level joins all pairs of blocks at once, as M += (M N) M,
  /// where N holds -L21 of each pair.
  void invert_diagonal(int at) const {
    const Block m = x_.part(at, at, 16, 16);
    const Block decayed = decayed_.part(at, at, 16, 16);
    const float* beta = beta_ + at;
    const auto between = [](int i, int j, int size) { return i > j && (i ^ j) / size == 1; };
    const auto minus_l = [&](int i, int j, int size) {
      return between(i, j, size) ? mul_rn(-decayed[i][j], beta[i]) : 0.0F;
    };
    assign(m, [&](int i, int j) { return i == j ? 1.0F : minus_l(i, j, 1); });
    const Matrix n(16, 16);
    const Matrix product(16, 16);
    for (int size = 2; size <= 8; size *= 2) {
      // Only at the last level does the compiler see through the mask to the product with beta.
      const bool fused = size == 8;
      assign(n, [&](int i, int j) {
        return fused && between(i, j, size) ? -decayed[i][j] : minus_l(i, j, size);
      });
      const Split parts(Format::tf32, m);
      multiply(parts, {Format::tf32, n, fused ? beta : nullptr}, product);
      multiply({Format::tf32, product}, parts, product);
      assign(m, [&](int i, int j) { return arith::add_rn(product[i][j], m[i][j]); });
    }
  }

  /// Fills in X21 between the two blocks of `size` from `at` on.
  void join(int at, int size) const {
    constexpr Format parts = Format::bfloat16;
    const int below = at + size;
    const Split x11(parts, x_.part(at, at, size, size));
    const Split x22(parts, x_.part(below, below, size, size));
    const Split l21(parts, decayed_.part(below, at, size, size), beta_ + below);
    const Block x21 = x_.part(below, at, size, size);
    if (size == 16) {
      multiply(l21, x11, x21);
      multiply(x22, {parts, x21}, x21);
    } else {
      multiply(x22, l21, x21);
      multiply({parts, x21}, x11, x21);
    }
    assign(x21, [&](int i, int j) { return -x21[i][j]; });
  }

  const arith::fla::Plan& plan_;
  Block decayed_;
  const float* beta_;
  Block x_;
};

}  // namespace

void invert_chunk(const arith::fla::Plan& plan, const Block& decayed, const float* beta,
                  const Block& x) {
  Inverter(plan, decayed, beta, x).run();
}

}  // namespace lastbit::cpu::fla
