// GCC sees out-of-range limbs in paths of Boost's integer code that a normalised float never takes.
#pragma GCC diagnostic ignored "-Warray-bounds"

#include "oracle/scalar/wide.hpp"

namespace lastbit::oracle {

namespace mp = boost::multiprecision;

template <unsigned bits>
Wide<bits>::Wide(double x) : value_(x) {
  if (x == 0 && std::signbit(x) != sign_bit()) value_.backend().negate();
}

template <unsigned bits>
Wide<bits>& Wide<bits>::operator+=(const Wide& x) {
  value_ += x.value_;
  return *this;
}

template <unsigned bits>
Wide<bits>& Wide<bits>::operator-=(const Wide& x) {
  value_ -= x.value_;
  return *this;
}

template <unsigned bits>
Wide<bits>& Wide<bits>::operator*=(const Wide& x) {
  value_ *= x.value_;
  return *this;
}

template <unsigned bits>
Wide<bits>& Wide<bits>::operator/=(const Wide& x) {
  value_ /= x.value_;
  return *this;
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
Widest Wide<bits>::widest() const {
  Widest wider;
  wider.value_ = static_cast<decltype(wider.value_)>(value_);
  return wider;
}

template <unsigned bits>
Wide<bits> Wide<bits>::apply(Function function) const {
  Wide result;
  switch (function) {
    case Function::floor: result.value_ = mp::floor(value_); break;
    case Function::sqrt: result.value_ = mp::sqrt(value_); break;
    case Function::exp: result.value_ = mp::exp(value_); break;
    case Function::log: result.value_ = mp::log(value_); break;
    case Function::sin: result.value_ = mp::sin(value_); break;
    case Function::cos: result.value_ = mp::cos(value_); break;
  }
  return result;
}

template <unsigned bits>
Wide<bits> Wide<bits>::scaled(int exponent) const {
  Wide result;
  result.value_ = mp::ldexp(value_, exponent);
  return result;
}

template <unsigned bits>
Wide<bits> Wide<bits>::split(int* exponent) const {
  Wide fraction;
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

}  // namespace lastbit::oracle
