// The orders in which torch and cuBLAS add on Hopper, each written out as it was measured, and the
// shapes at which one order gives way to another.
#include <doctest/doctest.h>

#include <vector>

#include "kernels/arith/formats.hpp"
#include "kernels/arith/plan.hpp"
#include "kernels/cpu/common/matrix.hpp"
#include "lastbit/random.hpp"

namespace lastbit::test {
namespace {

using namespace arith;
using List = std::vector<float>;

constexpr int seeds = 20;  // two orders may agree on one list, but not on this many

List draw(int count, int seed) {
  List x(count);
  fill_random(View::contiguous(x.data(), DType::float32, {count}),
              {.seed = static_cast<std::uint64_t>(seed)});
  return x;
}

/// x[first] + x[first + step] + ..., from left to right.
float chain(const List& x, int first = 0, int step = 1) {
  float sum = 0;
  for (int i = first; i < std::ssize(x); i += step) sum += x[i];
  return sum;
}

/// Adds the upper half to the lower half until one is left.
float fold(List x) {
  for (std::size_t half = x.size() / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) x[i] += x[i + half];
  }
  return x[0];
}

template <class Element>
List list_of(int count, const Element& element) {
  List x;
  for (int i = 0; i < count; ++i) x.push_back(element(i));
  return x;
}

float sum_in(SumOrder order, const List& x) {
  return ordered_sum<float>(order, static_cast<int>(x.size()), [&](int i) { return x.at(i); });
}

/// In each group of 2, 4, 8, ..., the last of the lower half is added to all of the upper half.
void sklansky(float* x, int count) {
  for (int s = 1; s < count; s *= 2) {
    for (int group = 0; group < count; group += 2 * s) {
      for (int i = s; i < 2 * s; ++i) x[group + i] += x[group + s - 1];
    }
  }
}

float fused_dot(const float* a, const float* b, int count) {
  float sum = 0;
  for (int k = 0; k < count; ++k) sum = std::fma(a[k], b[k], sum);
  return sum;
}

TEST_CASE("orders: a sum over the last axis") {
  for (int seed = 0; seed < seeds; ++seed) {
    for (const int n : {64, 96}) {
      const List x = draw(n, seed);
      const List lanes = list_of(32, [&](int i) { return chain(x, i, 32); });
      CHECK(sum_in(row_sum_order(n, 16, DType::float32), x) == fold(lanes));
    }
    for (const int n : {128, 256}) {
      const List x = draw(n, seed);
      const List lanes = list_of(32, [&](int i) {
        return chain(list_of(4, [&](int a) { return chain(x, 4 * i + a, 128); }));
      });
      CHECK(sum_in(row_sum_order(n, 16, DType::float32), x) == fold(lanes));
      if (n == 128) CHECK(sum_in(order_of_128, x) == fold(lanes));
    }
  }
}

TEST_CASE("orders: a sum over the rows of the state") {
  for (int seed = 0; seed < seeds; ++seed) {
    for (const int n : {64, 96, 128, 192, 256}) {
      const List x = draw(n, seed);
      const List sums = list_of(16, [&](int r) { return chain(x, r, 16); });
      CHECK(sum_in(state_sum_order, x) ==
            fold(list_of(4, [&](int y) { return chain(sums, y, 4); })));
    }
  }
}

TEST_CASE("orders: a cumsum of 64 is two scans for 33 to 32768 rows, and otherwise one") {
  for (const int rows : {2, 32, 33, 1024, 32768, 32769, 1 << 24}) {
    CAPTURE(rows);
    for (int seed = 0; seed < seeds; ++seed) {
      List got = draw(64, seed);
      List wanted = got;
      ordered_scan(got.data(), 64, scan_width(64, rows));
      if (rows <= 32 || rows > 32768) {
        sklansky(wanted.data(), 64);
      } else {
        sklansky(wanted.data(), 32);
        wanted[32] += wanted[31];
        sklansky(&wanted[32], 32);
      }
      CHECK(got == wanted);
    }
  }
}

TEST_CASE("orders: a solve is one dot for up to 8 matrices, and then goes by blocks of 8") {
  const List x = draw(64, 100);
  for (int i = 0; i < 64; ++i) {
    CAPTURE(i);
    const List row = draw(64, i);
    const float b = row[63];
    const auto solve = [&](SolveOrder order) {
      return substitute(order, i, b, row.data(), [&](int j) { return x[j]; });
    };
    const auto sweep = [&](float v, int from) {
      for (int j = from; j < i; ++j) v = std::fma(-row[j], x[j], v);
      return v;
    };
    float v = b;
    for (int j = 0; j < i / 8 * 8; j += 8) v -= fused_dot(&row[j], &x[j], 8);
    CHECK(solve(solve_order(8)) == b - fused_dot(row.data(), x.data(), i));
    CHECK(solve(solve_order(9)) == sweep(v, i / 8 * 8));
    CHECK(solve(SolveOrder::sweep) == sweep(b, 0));
  }
}

TEST_CASE("orders: a row sum's threads and loads change at 16 rows and at a size of 128") {
  const auto launch = [](Index size, Index rows, DType dtype = DType::float32) {
    const SumOrder order = row_sum_order(size, rows, dtype);
    return std::array{order.threads, order.load_width};
  };
  CHECK(launch(64, 15) == std::array{64, 1});
  CHECK(launch(64, 16) == std::array{32, 1});
  CHECK(launch(256, 15) == std::array{64, 4});
  CHECK(launch(256, 16) == std::array{32, 4});
  CHECK(launch(127, 16) == std::array{32, 1});
  CHECK(launch(128, 1) == std::array{32, 4});
  CHECK(launch(128, 16, DType::bfloat16) == std::array{16, 8});
  CHECK(launch(31, 16) == std::array{16, 1});
  CHECK(launch(1, 1) == std::array{1, 1});
}

TEST_CASE("orders: a plan counts batch, value heads and whole chunks, unless it is invariant") {
  constexpr GdnSizes sizes{.batch = 2, .key_heads = 1, .value_heads = 2, .key_size = 64};
  const GdnPlan eager;
  CHECK(eager.orders(sizes, 3).norm.threads == 64);
  CHECK(eager.orders(sizes, 4).norm.threads == 32);
  CHECK(eager.orders(sizes, 128).solve == SolveOrder::dot);
  CHECK(eager.orders(sizes, 129).solve == SolveOrder::blocked);
  CHECK(eager.orders(sizes, 512).scan_width >= 64);
  CHECK(eager.orders(sizes, 513).scan_width == 32);
  CHECK(eager.orders(sizes, 524288).scan_width == 32);
  CHECK(eager.orders(sizes, 524289).scan_width >= 64);

  for (const Index length : {1, 129, 524289}) {
    const SequenceOrders orders = GdnPlan{.invariant = true}.orders(sizes, length);
    CHECK(orders.norm.threads == 32);
    CHECK(orders.scan_width == 32);
    CHECK(orders.solve == SolveOrder::blocked);
  }
  constexpr GdnSizes wide{.batch = 1, .value_heads = 16, .key_size = 128};
  CHECK(eager.orders(wide, 1, DType::bfloat16).norm.load_width == 4);
  CHECK(GdnPlan{.norm_in_input_dtype = true}.orders(wide, 1, DType::bfloat16).norm.load_width == 8);
}

TEST_CASE("orders: a product that underflows to -0 is finished as +0") {
  const auto tiny = dot_chain<float>(0, 1, [](int) { return -1e-30F; }, [](int) { return 1e-30F; });
  CHECK(is_negative_zero(tiny));
  CHECK(bits_of(finish_product(tiny)) == 0);
}

TEST_CASE("orders: every element of a matrix product is a dot chain, in a tile or at an edge") {
  for (const int rows : {1, 3, 4, 6, 11, 17}) {
    for (const int cols : {1, 15, 16, 17, 50}) {
      for (const int depth : {0, 1, 37}) {
        List a = draw(rows * depth + 1, 1);
        List b = draw(depth * cols + 1, 2);
        const auto product = [&](cpu::ProductFormats formats) {
          List c(static_cast<std::size_t>(rows) * cols, quiet_nan());
          cpu::multiply({a.data(), rows, depth, depth}, {b.data(), depth, cols, cols},
                        {c.data(), rows, cols, cols}, formats);
          return c;
        };
        const auto chains = [&](float (*operand)(float)) {
          return list_of(rows * cols, [&](int at) {
            return dot_chain<float>(
                0, depth, [&](int k) { return operand(a[at / cols * depth + k]); },
                [&](int k) { return operand(b[k * cols + at % cols]); });
          });
        };
        INFO(rows, " x ", depth, " x ", cols);
        CHECK(product({}) == chains(round_to<float>));
        if (depth > 0) CHECK(product({cpu::Format::tf32}) == chains(round_to<TensorFloat32>));
      }
    }
  }
}

}  // namespace
}  // namespace lastbit::test
