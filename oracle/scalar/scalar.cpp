#include "oracle/scalar/scalar.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace lastbit::oracle {
namespace {

template <class Word>
Word word_at(const View& view, Index offset) {
  Word word{};
  std::memcpy(&word, elements<const char>(view) + offset * Index{sizeof word}, sizeof word);
  return word;
}

template <class Word>
void put_word(const View& view, Index offset, std::uint64_t bits) {
  const auto word = static_cast<Word>(bits);
  std::memcpy(elements<char>(view) + offset * Index{sizeof word}, &word, sizeof word);
}

[[gnu::always_inline]] inline double element(const View& view, Index offset) {
  if (view.dtype == DType::float64) return word_at<double>(view, offset);
  if (view.dtype == DType::float32) return word_at<float>(view, offset);
  if (view.dtype == DType::bfloat16) {  // the upper half of an FP32
    return std::bit_cast<float>(std::uint32_t{word_at<std::uint16_t>(view, offset)} << 16);
  }
  return decode(word_at<std::uint16_t>(view, offset), view.dtype);
}

}  // namespace

double decode(std::uint64_t bits, DType dtype) {
  if (dtype == DType::float64) return std::bit_cast<double>(bits);
  const Encoding format = Encoding::of(dtype);
  const std::uint64_t magnitude = bits & (format.sign() - 1);
  double size = magnitude == format.infinity() ? HUGE_VAL : std::nan("");
  if (magnitude < format.infinity()) {
    // Subnormals share the lowest binade's spacing.
    const std::uint64_t binade = std::max<std::uint64_t>(magnitude >> (format.digits - 1), 1) - 1;
    const auto steps = static_cast<std::int64_t>(magnitude - binade * format.hidden());
    const std::uint64_t biased_exponent = binade + (1023 + format.min_exponent - format.digits);
    size = static_cast<double>(steps) * std::bit_cast<double>(biased_exponent << 52);
  }
  return std::bit_cast<double>(std::bit_cast<std::uint64_t>(size) | (bits >> (format.width - 1))
                                                                        << 63);
}

template <class S>
Rounded round_once(const S& x, DType dtype, double window, int lost) {
  using std::abs, std::floor, std::frexp, std::isinf, std::isnan, std::ldexp, std::signbit;
  if constexpr (std::is_same_v<S, double>) {
    if (dtype == DType::float64) return {std::bit_cast<std::uint64_t>(x)};
  }
  const Encoding format = Encoding::of(dtype);
  if (isnan(x)) return {format.infinity() | format.hidden() >> 1};
  const std::uint64_t sign = signbit(x) ? format.sign() : 0;
  if (x == 0) return {sign};
  if (isinf(x)) return {sign | format.infinity()};

  int exponent = 0;
  frexp(x, &exponent);
  if (exponent > 3 - format.min_exponent) return {sign | format.infinity()};
  exponent = std::max(exponent, format.min_exponent);
  const S steps = ldexp(abs(x), format.digits - exponent);
  const S whole = floor(steps);
  const S rest = steps - whole;
  const auto below = static_cast<std::uint64_t>(whole);
  const int outward = sign != 0 ? -lost : lost;
  const bool up = rest > 0.5 || (rest == 0.5 && (outward != 0 ? outward > 0 : below % 2 == 1));
  // A carry out of the significand lands in the exponent, up to infinity itself.
  const auto binade = static_cast<std::uint64_t>(exponent - format.min_exponent);
  return {sign | (binade * format.hidden() + below + (up ? 1 : 0)),
          window > 0 && abs(rest - 0.5) <= window};
}

template Rounded round_once(const double&, DType, double, int);
template Rounded round_once(const Wide<113>&, DType, double, int);
template Rounded round_once(const Wide<256>&, DType, double, int);
template Rounded round_once(const Wide<512>&, DType, double, int);

void write_bits(const View& view, Index offset, std::uint64_t bits) {
  if (view.dtype == DType::float64) return put_word<std::uint64_t>(view, offset, bits);
  if (view.dtype == DType::float32) return put_word<std::uint32_t>(view, offset, bits);
  put_word<std::uint16_t>(view, offset, bits);
}

double read(const View& view, Index offset) { return element(view, offset); }

void read_row(const View& view, Index offset, double* to) {
  const View own = view;  // a copy, which the stores below cannot be feared to change
  const int last = own.ndim - 1;
  if (own.dtype == DType::bfloat16 && own.strides[last] == 1) {  // the usual case, which vectorises
    for (Index i = 0; i < own.shape[last]; ++i) to[i] = element(own, offset + i);
    return;
  }
  for (Index i = 0; i < own.shape[last]; ++i) to[i] = element(own, offset + i * own.strides[last]);
}

}  // namespace lastbit::oracle
