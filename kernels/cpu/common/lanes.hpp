// Floats that take the same steps side by side. Putting them through the scalar definitions in
// arith/orders.hpp vectorises those across independent columns, which leaves every order as it is.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/arith/fp32.hpp"

namespace lastbit::cpu {

inline constexpr int lane_count = 32;

struct Lanes {
  /// One AVX2 register; without AVX2 the compiler splits it.
  using Register = float __attribute__((vector_size(32)));
  using Unaligned = float __attribute__((vector_size(32), aligned(4), may_alias));
  static constexpr int width = sizeof(Register) / sizeof(float);

  Register a{}, b{}, c{}, d{};

  static Lanes at(const float* from) {
    const auto* parts = reinterpret_cast<const Unaligned*>(from);
    return {parts[0], parts[1], parts[2], parts[3]};
  }
  void put(float* to) const {
    auto* parts = reinterpret_cast<Unaligned*>(to);
    parts[0] = a;
    parts[1] = b;
    parts[2] = c;
    parts[3] = d;
  }
};
static_assert(sizeof(Lanes) == lane_count * sizeof(float));

inline Lanes add_rn(const Lanes& x, const Lanes& y) {
  return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d};
}
inline Lanes sub_rn(const Lanes& x, const Lanes& y) {
  return {x.a - y.a, x.b - y.b, x.c - y.c, x.d - y.d};
}
inline Lanes mul_rn(const Lanes& x, const Lanes& y) {
  return {x.a * y.a, x.b * y.b, x.c * y.c, x.d * y.d};
}
inline Lanes mul_rn(float x, const Lanes& y) { return {x * y.a, x * y.b, x * y.c, x * y.d}; }

inline Lanes fma_rn(float x, const Lanes& y, const Lanes& z) {
  const auto fuse = [x](const Lanes::Register& factor, Lanes::Register& sum) {
    Lanes::Register fused;
#pragma GCC unroll 8
    for (int i = 0; i < Lanes::width; ++i) fused[i] = arith::fma_rn(x, factor[i], sum[i]);
    sum = fused;
  };
  Lanes result{z.a, z.b, z.c, z.d};
  fuse(y.a, result.a);
  fuse(y.b, result.b);
  fuse(y.c, result.c);
  fuse(y.d, result.d);
  return result;
}

}  // namespace lastbit::cpu
