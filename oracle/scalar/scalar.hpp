// The scalars that the oracles are templated on, and the way numbers come in and go out.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "oracle/scalar/ball.hpp"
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
    default: return visit(Ball{});
  }
}

template <class S>
inline constexpr int precision_of = 1024;
template <>
inline constexpr int precision_of<double> = 53;
template <unsigned bits>
inline constexpr int precision_of<Wide<bits>> = bits;

constexpr int next_precision(int bits) { return bits == 53 ? 113 : bits == 113 ? 256 : 2 * bits; }

/// A guess at the nanoseconds of a multiply and an add, for `parallel_for`.
template <class S>
inline constexpr double step_cost = std::is_same_v<S, double> ? 0.5
                                    : std::is_same_v<S, Ball> ? 5000
                                                              : 200;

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

struct Rounded {
  std::uint64_t bits = 0;
  bool near_tie = false;
};

/// x rounded to nearest even, and whether it lies within `window` of a tie, in steps of the dtype.
/// `lost` is the sign of whatever x itself lacks of the true value, which breaks a tie.
template <class S>
Rounded round_once(const S& x, DType dtype, double window, int lost = 0);

template <class S>
std::uint64_t encode(const S& x, DType dtype, int lost = 0) {
  return round_once(x, dtype, 0, lost).bits;
}

inline std::uint64_t encode(const Ball& x, DType dtype) {
  return encode(x.head(), dtype, x.lost());
}

/// Which power of two x is nearest below, up to a constant. Subnormal doubles all count as one.
inline int binade(double x) { return static_cast<int>(std::bit_cast<std::uint64_t>(x) << 1 >> 53); }
template <unsigned bits>
int binade(const Wide<bits>& x) {
  int exponent = 0;
  frexp(x, &exponent);
  return exponent;
}

/// How many leading bits a sum has lost to cancellation, given its largest term or any bound on it.
template <class S>
int cancelled_bits(const S& sum, const S& largest) {
  using std::isinf, std::isnan;
  constexpr std::int64_t all = 1024;
  if (isinf(sum) || isnan(sum)) return all;  // it may only have overflowed
  if (sum == 0) return largest == 0 ? 0 : all;
  return static_cast<int>(
      std::clamp<std::int64_t>(std::int64_t{binade(largest)} - binade(sum), 0, all));
}

/// A ball's radius holds what it has lost.
template <>
inline int cancelled_bits(const Ball& /*sum*/, const Ball& /*largest*/) {
  return 0;
}

void write_bits(const View& view, Index offset, std::uint64_t bits);

/// Any float element, exactly.
double read(const View& view, Index offset);

/// The last axis of `view` from `offset` on, exactly.
void read_row(const View& view, Index offset, double* to);

}  // namespace lastbit::oracle
