// Boost.Multiprecision's binary floats behind out-of-line functions. Their arithmetic is then
// compiled once, in wide.cpp, and not inlined into every oracle, which takes minutes.
#pragma once

#include <boost/multiprecision/cpp_bin_float.hpp>
#include <compare>
#include <cstddef>
#include <cstdint>

namespace lastbit::oracle {

/// A class and sign, an exponent, and the significand in words of 64 bits.
constexpr std::size_t packed_size(unsigned bits) {
  return 1 + 4 + std::size_t{8} * ((bits + 63) / 64);
}

/// A float of `bits` significant bits, which knows whether any rounding has gone into it.
template <unsigned bits>
class Wide {
 public:
  // NOLINTNEXTLINE(misc-explicit-constructor): like the conversions between built-in floats
  Wide(double x = 0);

  Wide& operator+=(const Wide& x);
  Wide& operator-=(const Wide& x);
  Wide& operator*=(const Wide& x);
  Wide& operator/=(const Wide& x);
  Wide operator-() const;
  bool operator==(const Wide& x) const;
  std::partial_ordering operator<=>(const Wide& x) const;
  explicit operator std::uint64_t() const;

  [[nodiscard]] bool exact() const { return exact_; }

  /// The value at another precision, rounded to nearest even.
  template <unsigned other>
  [[nodiscard]] Wide<other> to() const;

  /// The value in `packed_size(bits)` bytes. `unpack` takes those of as many bits or fewer.
  void pack(std::byte* bytes) const;
  static Wide unpack(const std::byte* bytes, unsigned packed_bits);

  friend Wide operator+(Wide a, const Wide& b) { return a += b; }
  friend Wide operator-(Wide a, const Wide& b) { return a -= b; }
  friend Wide operator*(Wide a, const Wide& b) { return a *= b; }
  friend Wide operator/(Wide a, const Wide& b) { return a /= b; }

  friend Wide abs(const Wide& x) { return x.sign_bit() ? -x : x; }
  friend Wide floor(const Wide& x) { return x.apply(Function::floor); }
  friend Wide sqrt(const Wide& x) { return x.apply(Function::sqrt); }
  friend Wide exp(const Wide& x) { return x.apply(Function::exp); }
  friend Wide log(const Wide& x) { return x.apply(Function::log); }
  friend Wide sin(const Wide& x) { return x.apply(Function::sin); }
  friend Wide cos(const Wide& x) { return x.apply(Function::cos); }
  friend Wide ldexp(const Wide& x, int exponent) { return x.scaled(exponent); }
  friend Wide frexp(const Wide& x, int* exponent) { return x.split(exponent); }
  friend bool signbit(const Wide& x) { return x.sign_bit(); }
  friend bool isnan(const Wide& x) { return x.classify() == FP_NAN; }
  friend bool isinf(const Wide& x) { return x.classify() == FP_INFINITE; }

 private:
  template <unsigned>
  friend class Wide;

  enum class Function : std::uint8_t { floor, sqrt, exp, log, sin, cos };
  [[nodiscard]] Wide apply(Function function) const;
  [[nodiscard]] Wide scaled(int exponent) const;
  [[nodiscard]] Wide split(int* exponent) const;
  [[nodiscard]] bool sign_bit() const;
  [[nodiscard]] int classify() const;
  [[nodiscard]] bool normal() const { return classify() == FP_NORMAL; }
  /// The exponent of the lowest set bit of a normal number.
  [[nodiscard]] std::int64_t lowest_bit() const;
  [[nodiscard]] Wide sin_or_cos(bool cosine) const;
  /// Whether a b is this very number.
  [[nodiscard]] bool is_product_of(Wide a, const Wide& b) const;

  boost::multiprecision::number<
      boost::multiprecision::cpp_bin_float<bits, boost::multiprecision::digit_base_2>,
      boost::multiprecision::et_off>
      value_;
  bool exact_ = true;
};

}  // namespace lastbit::oracle
