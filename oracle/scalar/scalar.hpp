// The scalars that the oracles are templated on, and the way numbers come in and go out.
#pragma once

#include <cmath>
#include <limits>

#include "oracle/scalar/wide.hpp"
#include "support/index.hpp"

namespace lastbit::oracle {

/// Calls `visit` with a zero of the scalar that has `bits` significant bits.
template <class Visit>
void with_precision(int bits, const Visit& visit) {
  switch (bits) {
    case 53: return visit(0.0);
    case 113: return visit(Wide<113>{});
    case 256: return visit(Wide<256>{});
    case 512: return visit(Wide<512>{});
    default: return visit(Widest{});
  }
}

constexpr int next_precision(int bits) { return bits == 53 ? 113 : bits == 113 ? 256 : 2 * bits; }

/// A guess at the nanoseconds of a multiply and an add, for `parallel_for`.
template <class S>
inline constexpr double step_cost = std::is_same_v<S, double> ? 0.5 : 200;

/// An IEEE binary format. Exponents are frexp's: 1 has exponent 1.
struct Encoding {
  int width;
  int digits;
  int min_exponent;

  static constexpr Encoding of(DType dtype) {
    if (dtype == DType::bfloat16) return {16, 8, -125};
    if (dtype == DType::float16) return {16, 11, -13};
    return dtype == DType::float32 ? Encoding{32, 24, -125} : Encoding{64, 53, -1021};
  }
  [[nodiscard]] constexpr std::uint64_t sign() const { return std::uint64_t{1} << (width - 1); }
  [[nodiscard]] constexpr std::uint64_t hidden() const { return std::uint64_t{1} << (digits - 1); }
  [[nodiscard]] constexpr std::uint64_t infinity() const { return sign() - hidden(); }
};

/// The exact value of a bit pattern.
double decode(std::uint64_t bits, DType dtype);

/// The bits of x rounded to nearest even. `lost` is the sign of whatever x itself lacks of the true
/// value; it breaks a tie that the working precision has made.
template <class S>
std::uint64_t encode(const S& x, DType dtype, int lost = 0);

void write_bits(const View& view, Index offset, std::uint64_t bits);

/// Any float element, exactly.
double read(const View& view, Index offset);

/// The last axis of `view` from `offset` on, exactly.
void read_row(const View& view, Index offset, double* to);

}  // namespace lastbit::oracle
