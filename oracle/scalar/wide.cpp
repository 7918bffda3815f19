// GCC sees bad limbs in paths of Boost's integer code that a valid number never takes.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "oracle/scalar/wide.hpp"

#include <array>
#include <cstring>

namespace lastbit::oracle {
namespace {

namespace mp = boost::multiprecision;
using Integer = mp::number<mp::cpp_int_backend<>, mp::et_off>;

/// Angles are reduced in fixed point. The largest is a product of two doubles, below 2^2048, and
/// 1024 bits of what is left must be right however near it lies to a multiple of pi / 2.
constexpr int fraction_bits = 3400;

/// pi / 2 in that fixed point, from Machin's formula: pi / 4 = 4 atan(1 / 5) - atan(1 / 239).
const Integer& half_pi() {
  const auto atan_of_inverse = [](int n) {
    Integer sum = 0;
    Integer power = (Integer(1) << fraction_bits) / n;
    for (int odd = 1; power != 0; odd += 2, power /= -n * n) sum += power / odd;
    return sum;
  };
  // Never destroyed, since a thread may still be at work while the process exits.
  static const Integer& value = *new Integer(8 * atan_of_inverse(5) - 2 * atan_of_inverse(239));
  return value;
}

}  // namespace

template <unsigned bits>
Wide<bits>::Wide(double x) : value_(x) {
  if (x == 0 && std::signbit(x) != sign_bit()) value_.backend().negate();
}

template <unsigned bits>
std::int64_t Wide<bits>::lowest_bit() const {
  const auto& number = value_.backend();
  return std::int64_t{number.exponent()} - (bits - 1) +
         static_cast<std::int64_t>(mp::backends::eval_lsb(number.bits()));
}

// A result is exact if the lowest bit of the true result is still there.

template <unsigned bits>
Wide<bits>& Wide<bits>::operator+=(const Wide& x) {
  exact_ = exact_ && x.exact_;
  if (!exact_ || !normal() || !x.normal()) {
    value_ += x.value_;
    return *this;
  }
  const std::int64_t mine = lowest_bit();
  const std::int64_t theirs = x.lowest_bit();
  value_ += x.value_;
  // Two lowest bits in one place cancel, which makes room for the carry.
  exact_ = mine == theirs || (normal() && lowest_bit() == std::min(mine, theirs));
  return *this;
}

template <unsigned bits>
Wide<bits>& Wide<bits>::operator-=(const Wide& x) {
  return *this += -x;
}

template <unsigned bits>
Wide<bits>& Wide<bits>::operator*=(const Wide& x) {
  if (!normal() || !x.normal()) {
    exact_ = (exact_ && !normal()) || (x.exact_ && !x.normal());  // as in 0 times anything
    value_ *= x.value_;
    return *this;
  }
  exact_ = exact_ && x.exact_;
  const std::int64_t lowest = exact_ ? lowest_bit() + x.lowest_bit() : 0;
  value_ *= x.value_;
  exact_ = exact_ && normal() && lowest_bit() == lowest;
  return *this;
}

template <unsigned bits>
bool Wide<bits>::is_product_of(Wide a, const Wide& b) const {
  a *= b;
  return a.exact_ && a == *this;
}

template <unsigned bits>
Wide<bits>& Wide<bits>::operator/=(const Wide& x) {
  Wide quotient;
  quotient.value_ = value_ / x.value_;
  if (normal() && x.normal()) {
    quotient.exact_ = exact_ && x.exact_ && is_product_of(quotient, x);
  } else {
    quotient.exact_ = (exact_ && !normal()) || (x.exact_ && !x.normal());
  }
  return *this = quotient;
}

template <unsigned bits>
Wide<bits> Wide<bits>::operator-() const {
  Wide negated = *this;
  negated.value_.backend().negate();
  return negated;
}

template <unsigned bits>
bool Wide<bits>::operator==(const Wide& x) const {
  return (*this <=> x) == 0;
}

template <unsigned bits>
std::partial_ordering Wide<bits>::operator<=>(const Wide& x) const {
  if (isnan(*this) || isnan(x)) return std::partial_ordering::unordered;
  if (classify() == FP_ZERO && x.classify() == FP_ZERO) return std::partial_ordering::equivalent;
  return value_.compare(x.value_) <=> 0;
}

template <unsigned bits>
Wide<bits>::operator std::uint64_t() const {
  return value_.template convert_to<std::uint64_t>();
}

template <unsigned bits>
template <unsigned other>
Wide<other> Wide<bits>::to() const {
  Wide<other> result;
  result.value_ = static_cast<decltype(result.value_)>(value_);
  result.exact_ = exact_ && (!normal() || result.lowest_bit() == lowest_bit());
  return result;
}

template <unsigned bits>
void Wide<bits>::pack(std::byte* bytes) const {
  const std::int32_t exponent = value_.backend().exponent();
  std::array<std::uint64_t, (bits + 63) / 64> words{};
  if (normal()) {
    const mp::number<typename decltype(value_)::backend_type::rep_type> significand(
        value_.backend().bits());
    mp::export_bits(significand, words.begin(), 64, /*msv_first=*/false);
  }
  const int kind = normal() ? 0 : isnan(*this) ? 1 : isinf(*this) ? 2 : 3;
  bytes[0] = static_cast<std::byte>(2 * kind + (sign_bit() ? 1 : 0));
  std::memcpy(bytes + 1, &exponent, sizeof exponent);
  std::memcpy(bytes + 1 + sizeof exponent, words.data(), sizeof words);
}

template <unsigned bits>
Wide<bits> Wide<bits>::unpack(const std::byte* bytes, unsigned packed_bits) {
  constexpr std::array<double, 4> kinds{1, std::numeric_limits<double>::quiet_NaN(), HUGE_VAL, 0};
  const auto code = std::to_integer<unsigned>(bytes[0]);
  Wide result = kinds[code / 2];
  if (result.normal()) {
    std::int32_t exponent = 0;
    std::array<std::uint64_t, (bits + 63) / 64> words{};
    std::memcpy(&exponent, bytes + 1, sizeof exponent);
    std::memcpy(words.data(), bytes + 1 + sizeof exponent,
                std::size_t{8} * ((packed_bits + 63) / 64));
    mp::number<typename decltype(value_)::backend_type::rep_type> significand;
    mp::import_bits(significand, words.begin(), words.end(), 64, /*msv_first=*/false);
    significand <<= bits - packed_bits;
    result.value_.backend().bits() = significand.backend();
    result.value_.backend().exponent() = exponent;
  }
  return code % 2 == 1 ? -result : result;
}

/// Boost reduces an angle at the working precision, which loses as many bits as the angle has
/// before its point.
template <unsigned bits>
Wide<bits> Wide<bits>::sin_or_cos(bool cosine) const {
  Wide rest = abs(*this);
  int quarters = 0;
  if (normal() && rest > 0.75) {
    const auto& number = value_.backend();
    const mp::number<typename decltype(value_)::backend_type::rep_type> significand(number.bits());
    const Integer angle = Integer(significand)
                          << (fraction_bits + number.exponent() - static_cast<int>(bits - 1));
    const Integer count = (angle + half_pi() / 2) / half_pi();
    quarters = static_cast<int>(count & 3);
    rest.value_ =
        mp::ldexp(static_cast<decltype(value_)>(angle - count * half_pi()), -fraction_bits);
  }
  if (cosine) ++quarters;  // cos x = sin(x + pi / 2)
  Wide result;
  result.value_ = quarters % 2 == 0 ? mp::sin(rest.value_) : mp::cos(rest.value_);
  return (quarters % 4 >= 2) != (!cosine && sign_bit()) ? -result : result;
}

template <unsigned bits>
Wide<bits> Wide<bits>::apply(Function function) const {
  // Boost's exponents end near 2^31, and its exp goes wrong before it overflows.
  constexpr double largest_exponent = 0x1p30;
  Wide result;
  bool exact = !normal();
  switch (function) {
    case Function::floor:
      result.value_ = mp::floor(value_);
      exact = true;
      break;
    case Function::sqrt:
      result.value_ = mp::sqrt(value_);
      exact = exact || is_product_of(result, result);
      break;
    case Function::exp:
      if (abs(*this) > largest_exponent) {
        result = sign_bit() ? 0 : HUGE_VAL;
      } else {
        result.value_ = mp::exp(value_);
      }
      break;
    case Function::log:
      result.value_ = mp::log(value_);
      exact = exact || *this == 1;
      break;
    case Function::sin:
    case Function::cos: result = sin_or_cos(function == Function::cos); break;
  }
  result.exact_ = exact_ && exact;
  return result;
}

template <unsigned bits>
Wide<bits> Wide<bits>::scaled(int exponent) const {
  Wide result = *this;
  result.value_ = mp::ldexp(value_, exponent);
  return result;
}

template <unsigned bits>
Wide<bits> Wide<bits>::split(int* exponent) const {
  Wide fraction = *this;
  fraction.value_ = mp::frexp(value_, exponent);
  return fraction;
}

template <unsigned bits>
bool Wide<bits>::sign_bit() const {
  return value_.backend().sign();
}

template <unsigned bits>
int Wide<bits>::classify() const {
  return mp::backends::eval_fpclassify(value_.backend());
}

template class Wide<113>;
template class Wide<256>;
template class Wide<512>;
template class Wide<1024>;
template Wide<1024> Wide<512>::to() const;
template Wide<512> Wide<1024>::to() const;

}  // namespace lastbit::oracle
