#include "kernels/cpu/inverse/triangular.hpp"

#include "kernels/arith/plan.hpp"

#include <bit>

#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {
namespace {

using simulate::Inverse;

template <class Element>
void assign(const Block& to, const Element& element) {
  for (int i = 0; i < to.rows; ++i) {
    for (int j = 0; j < to.cols; ++j) to[i][j] = element(i, j);
  }
}

float identity(int i, int j) { return i == j ? 1.0F : 0.0F; }

/// `x` holds whole rows of a Matrix, whose padding is solved for too.
void substitute_rows(arith::SolveOrder order, const Block& l, const Block& x, Format format) {
  for (int i = 0; i < x.rows; ++i) {
    vectorised([=] {
      for (int col = 0; col < x.cols; col += lane_count) {
        const auto solved = [&](int j) { return Lanes::at(x[j] + col); };
        arith::substitute(order, i, solved(i), l[i], solved).put(x[i] + col);
      }
    });
    round_in_place(format, x.part(i, 0, 1, x.cols));
  }
}

/// [A 0; C B]^-1 has -B^-1 (C A^-1) below its diagonal blocks. n is padded to a power of two.
void invert_by_doubling(const Block& l, const Block& result, Format format,
                        ProductFormats products) {
  const auto n = static_cast<int>(std::bit_ceil(static_cast<unsigned>(l.rows)));
  const Matrix x(n, n);
  const Matrix scratch(n / 2, n / 2);
  assign(x, [&](int i, int j) { return j < i && i < l.rows ? l[i][j] : identity(i, j); });
  for (int size = 1; size < n; size *= 2) {
    for (int start = 0; start < n; start += 2 * size) {
      const Block below = x.part(start + size, start, size, size);
      const Block product = scratch.part(0, 0, size, size);
      multiply(below, x.part(start, start, size, size), product, products);
      round_in_place(format, product);
      multiply(x.part(start + size, start + size, size, size), product, below, products);
      assign(below, [&](int i, int j) { return arith::sub_rn(0.0F, below[i][j]); });
      round_in_place(format, below);
    }
  }
  copy(x.part(0, 0, l.rows, l.rows), result);
}

/// x = x + x y, the step that both iterations share.
void add_product(const Block& x, const Block& y, const Block& scratch, Format format,
                 ProductFormats products) {
  multiply(x, y, scratch, products);
  assign(x, [&](int i, int j) { return arith::add_rn(x[i][j], scratch[i][j]); });
  round_in_place(format, x);
}

void invert_by_squaring(const Block& l, const Block& x, Format format, ProductFormats products) {
  const Matrix power(l.rows, l.rows);
  const Matrix scratch(l.rows, l.rows);
  copy(l, power);
  assign(x, [&](int i, int j) { return arith::sub_rn(identity(i, j), l[i][j]); });
  for (int exponent = 2; exponent < l.rows; exponent *= 2) {
    multiply(power, power, scratch, products);
    copy(scratch, power);
    round_in_place(format, power);
    add_product(x, power, scratch, format, products);
  }
}

void invert_by_newton_schulz(const Block& l, const Block& x, Format format,
                             ProductFormats products) {
  const Matrix a(l.rows, l.rows);
  const Matrix residual(l.rows, l.rows);
  const Matrix scratch(l.rows, l.rows);
  assign(a, [&](int i, int j) { return i == j ? 1.0F : l[i][j]; });
  assign(x, identity);
  for (int step = 0; step < arith::ceil_log2(l.rows) + 2; ++step) {
    multiply(a, x, scratch, products);
    assign(residual, [&](int i, int j) { return arith::sub_rn(identity(i, j), scratch[i][j]); });
    round_in_place(format, residual);
    add_product(x, residual, scratch, format, products);
  }
}

}  // namespace

void keep_strictly_lower(const Block& l) {
  for (int i = 0; i < l.rows; ++i) std::fill(l[i] + i, l[i] + l.cols, 0.0F);
}

void solve_in_place(arith::SolveOrder order, const Block& l, const Matrix& x, Format format) {
  if (order != arith::SolveOrder::blocked) return substitute_rows(order, l, x, format);
  // The dots of all later rows with a solved block are one matrix product, which is faster.
  const Matrix dots(x.rows, x.cols);
  for (int start = 0; start < x.rows; start += arith::solve_block) {
    const int size = std::min(arith::solve_block, x.rows - start);
    const Block solved = x.part(start, 0, size, x.cols);
    substitute_rows(order, l.part(start, start, size, size), solved, format);
    const Block later = x.part(start + size, 0, x.rows - start - size, x.cols);
    multiply(l.part(start + size, start, later.rows, size), solved,
             dots.part(0, 0, later.rows, x.cols));
    vectorised([&] {
      assign(later, [&](int i, int j) { return arith::sub_rn(later[i][j], dots[i][j]); });
    });
  }
}

void invert(const InversePlan& plan, const Block& l, const Matrix& x, ProductFormats products) {
  switch (plan.method) {
    case Inverse::doubling: return invert_by_doubling(l, x, plan.format, products);
    case Inverse::squaring: return invert_by_squaring(l, x, plan.format, products);
    case Inverse::newton_schulz: return invert_by_newton_schulz(l, x, plan.format, products);
    case Inverse::solve:
    case Inverse::substitution:
      assign(x, identity);
      solve_in_place(plan.method == Inverse::solve ? plan.order : arith::SolveOrder::sweep, l, x,
                     plan.format);
  }
}

void invert_by_rows(const Block& l, const Matrix& x, Format format) {
  assign(x, [&](int i, int j) { return -l[i][j]; });
  const Matrix sums(1, x.cols);
  for (int i = 1; i < x.rows; ++i) {
    for (int col = 0; col < i; col += lane_count) {
      vectorised([&] {
        arith::ordered_sum<Lanes, 1>({.threads = 1}, i, [&](int k) {
          return mul_rn(x[i][k], Lanes::at(x[k] + col));
        }).put(sums[0] + col);
      });
    }
    for (int j = 0; j < i; ++j) x[i][j] = arith::add_rn(x[i][j], sums[0][j]);
    round_in_place(format, x.part(i, 0, 1, i));
  }
  assign(x, [&](int i, int j) { return arith::add_rn(x[i][j], identity(i, j)); });
}

void tri_inverse(const View& l, const View& out, Index count, const InversePlan& plan,
                 const Context& context) {
  const Index n = l.shape[l.ndim - 1];
  const double cost = 50 + static_cast<double>(n * n * n) / 10;
  parallel_for(count, cost, context, [&](Index begin, Index end, Ticker&) {
    const Matrix lower(n, n);
    const Matrix inverse(n, n);
    for (Index m = begin; m < end; ++m) {
      load_block(l, l.flat_offset(m, l.ndim - 2), lower);
      keep_strictly_lower(lower);
      if (plan.order == arith::SolveOrder::blocked) {  // torch forms I + L, which holds no -0
        assign(lower, [&](int i, int j) { return arith::add_rn(lower[i][j], 0.0F); });
      }
      round_in_place(plan.format, lower);
      invert(plan, lower, inverse);
      store_block(out, out.flat_offset(m, out.ndim - 2), inverse);
    }
  });
}

}  // namespace lastbit::cpu
