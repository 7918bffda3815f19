// Boost.Multiprecision's binary floats behind out-of-line functions. Their arithmetic is then
// compiled once, in wide.cpp, and not inlined into every oracle, which takes minutes.
#pragma once

#include <boost/multiprecision/cpp_bin_float.hpp>
#include <compare>
#include <cstdint>

namespace lastbit::oracle {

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
  [[nodiscard]] Wide<1024> widest() const;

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

  boost::multiprecision::number<
      boost::multiprecision::cpp_bin_float<bits, boost::multiprecision::digit_base_2>,
      boost::multiprecision::et_off>
      value_;
};

/// The yardstick for 512 bits, and what error estimates are subtracted in.
using Widest = Wide<1024>;

inline Widest widest(double x) { return x; }
template <unsigned bits>
Widest widest(const Wide<bits>& x) {
  return x.widest();
}

}  // namespace lastbit::oracle
