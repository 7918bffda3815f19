// The twins' and the oracles' roundings, against IEEE 754's definition: each code of a format owns
// the numbers between the midpoints to its neighbours, and the midpoints too if it is even.
#include <doctest/doctest.h>

#include <cmath>

#include "kernels/arith/formats.hpp"
#include "oracle/scalar/scalar.hpp"
#include "support/isa.hpp"

namespace lastbit::test {
namespace {

using arith::bits_of;
using arith::from_bits;
using Word = std::uint32_t;

struct BinaryFormat {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] Word infinity() const { return ((1U << exponent_bits) - 1) << fraction_bits; }

  /// Carries on past the largest finite code, as rounding does.
  [[nodiscard]] double unbounded(Word code) const {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const int exponent = static_cast<int>(code >> fraction_bits);
    const double fraction = std::ldexp(code % (1U << fraction_bits), -fraction_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  [[nodiscard]] double value(Word code) const {
    return code < infinity() ? unbounded(code) : code == infinity() ? HUGE_VAL : std::nan("");
  }

  [[nodiscard]] double midpoint_above(Word code) const {
    return (unbounded(code) + unbounded(code + 1)) / 2;
  }

  /// The bits of the largest FP32 value that rounds to `code`.
  [[nodiscard]] Word last_input(Word code) const {
    if (code == infinity()) return arith::infinity_bits;
    return bits_of(static_cast<float>(midpoint_above(code))) - code % 2;
  }
};

constexpr BinaryFormat bfloat16{8, 7};
constexpr BinaryFormat float16{5, 10};
constexpr BinaryFormat tf32{8, 10};
constexpr BinaryFormat float32{8, 23};
constexpr std::array stored_formats{std::pair{DType::bfloat16, bfloat16},
                                    std::pair{DType::float16, float16}};

template <class T>
constexpr bool is_stored = !std::is_same_v<T, arith::TensorFloat32>;

/// Counts the FP32 magnitudes, of both signs, that are rounded wrongly. `each(first, last, exact,
/// wrong)` sums `wrong` over those that it picks from a range with one right answer.
template <class T, class Each>
std::uint64_t count_mistakes(BinaryFormat format, const Each& each) {
  std::uint64_t mistakes = 0;
  for (const Word sign : {0U, arith::sign_bit}) {
    Word first = 0;
    for (Word code = 0; code <= format.infinity(); ++code) {
      const Word last = format.last_input(code);
      const Word exact = bits_of(static_cast<float>(format.value(code)));
      mistakes += each(first, last, exact, [=](Word magnitude) {
        const float x = from_bits(sign | magnitude);
        bool wrong = bits_of(arith::round_to<T>(x)) != (sign | exact);
        if constexpr (is_stored<T>) wrong |= arith::narrow<T>(x).bits != (sign >> 16 | code);
        return wrong;
      });
      first = last + 1;
    }
    mistakes += each(first, ~arith::sign_bit, bits_of(arith::quiet_nan()), [=](Word magnitude) {
      const float x = from_bits(sign | magnitude);
      bool wrong = !std::isnan(arith::round_to<T>(x));
      if constexpr (is_stored<T>)
        wrong |= (arith::narrow<T>(x).bits & 0x7FFFU) <= format.infinity();
      return wrong;
    });
  }
  return mistakes;
}

template <class Each>
void check_formats(const Each& each) {
  CHECK(count_mistakes<arith::BFloat16>(bfloat16, each) == 0);
  CHECK(count_mistakes<arith::Float16>(float16, each) == 0);
  CHECK(count_mistakes<arith::TensorFloat32>(tf32, each) == 0);
}

bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

TEST_CASE("rounding: every value, every midpoint, their neighbours, and NaNs") {
  check_formats([](Word first, Word last, Word exact, const auto& wrong) {
    Word mistakes = 0;
    for (const Word x : {first, first + 1, exact - 1, exact, exact + 1, last - 1, last}) {
      mistakes += x >= first && x <= last && wrong(x);
    }
    return mistakes;
  });
}

// In an optimised build: lastbit_tests --no-skip --test-case='*all 2^32*'
TEST_CASE("rounding: all 2^32 FP32 inputs" * doctest::skip()) {
  std::uint64_t tried = 0;
  check_formats([&](Word first, Word last, Word, const auto& wrong) {
    Word mistakes = 0;
    vectorised([=, &mistakes] {
      Word sum = 0;
      for (Word x = first; x != last + 1; ++x) sum += wrong(x);
      mistakes = sum;
    });
    tried += last + 1 - first;
    return mistakes;
  });
  CHECK(tried == std::uint64_t{3} << 32);
}

TEST_CASE("rounding: every 16-bit pattern is widened and decoded exactly") {
  for (const auto& [dtype, format] : stored_formats) {
    int mistakes = 0;
    for (Word code = 0; code <= 0xFFFF; ++code) {
      const double wanted = std::copysign(format.value(code & 0x7FFFU), code > 0x7FFF ? -1 : 1);
      const auto bits = static_cast<std::uint16_t>(code);
      const View view = View::contiguous(&bits, dtype, {1});
      for (const double got :
           {double{arith::load(view, 0)}, oracle::read(view, 0), oracle::decode(code, dtype)}) {
        if (!same(got, wanted)) ++mistakes;
      }
    }
    CHECK_MESSAGE(mistakes == 0, name_of(dtype));
  }
}

TEST_CASE("rounding: a pair is packed with its low value first") {
  CHECK(arith::narrow_pair<arith::BFloat16>(1, -2) == 0xC0003F80U);
  CHECK(arith::narrow_pair<arith::Float16>(1, -2) == 0xC0003C00U);
}

/// Tries `encode(x, lost)` on every `step`th code, the midpoint above it, and the numbers next to
/// that: those that a second rounding gets wrong.
template <class S, class Encode>
int mistakes_near_midpoints(DType dtype, BinaryFormat format, Word step, int digits,
                            const Encode& encode) {
  int mistakes = 0;
  const auto try_code = [&](Word code) {
    for (const int side : {1, -1}) {
      const Word below = code | (side < 0 ? 1U << (8 * size_of(dtype) - 1) : 0);
      const S middle = side * format.midpoint_above(code);
      const S nudge = side * std::ldexp(1, std::ilogb(format.midpoint_above(code)) + 1 - digits);
      mistakes += encode(S(side * format.value(code)), 0) != below;
      mistakes += encode(middle, 0) != below + code % 2;
      mistakes += encode(middle - nudge, 0) != below || encode(middle, -side) != below;
      mistakes += encode(middle + nudge, 0) != below + 1 || encode(middle, side) != below + 1;
    }
  };
  for (Word code = 0; code < format.infinity(); code += step) try_code(code);
  try_code(format.infinity() - 1);
  return mistakes;
}

template <class S>
void check_encode(int digits, Word step) {
  CAPTURE(digits);
  const auto check = [&](DType dtype, BinaryFormat format, Word stride) {
    const auto encode = [&](const S& x, int lost = 0) { return oracle::encode(x, dtype, lost); };
    CHECK(mistakes_near_midpoints<S>(dtype, format, stride, digits, encode) == 0);
    const Word sign = 1U << (8 * size_of(dtype) - 1);
    CHECK(encode(1e300) == format.infinity());
    CHECK(encode(-HUGE_VAL) == (sign | format.infinity()));
    CHECK(encode(-1e-300) == sign);
    CHECK((encode(std::nan("")) & ~sign) > format.infinity());
  };
  for (const auto& [dtype, format] : stored_formats) check(dtype, format, step);
  check(DType::float32, float32, step * 65537);
}

TEST_CASE("rounding: the oracles round once, from every precision") {
  check_encode<double>(53, 1);
  check_encode<oracle::Wide<113>>(113, 101);
  check_encode<oracle::Wide<256>>(256, 103);
  check_encode<oracle::Wide<512>>(512, 107);
}

TEST_CASE("rounding: the twins round a double, and a sum of two, once") {
  for (const auto& [dtype, format] : stored_formats) {
    const auto encode = [dtype = dtype](double x, int lost) {
      return arith::with_float_type(dtype, [&]<class T>(T) -> Word {
        const float prepared = arith::prepare_single_rounding<T>(x, lost * std::abs(x) * 0x1p-80);
        return std::bit_cast<std::array<std::uint16_t, sizeof(T) / 2>>(
            arith::narrow<T>(prepared))[0];
      });
    };
    CHECK(mistakes_near_midpoints<double>(dtype, format, 1, 53, encode) == 0);
  }
  CHECK(mistakes_near_midpoints<double>(DType::float32, float32, 65537, 53, [](double x, int lost) {
          return bits_of(arith::prepare_single_rounding<float>(x, lost * std::abs(x) * 0x1p-80));
        }) == 0);
}

TEST_CASE("rounding: the oracles decode FP32 as the hardware does") {
  int mistakes = 0;
  for (std::uint64_t bits = 0; bits <= 0xFFFFFFFFU; bits += 65521) {
    if (!same(oracle::decode(bits, DType::float32), from_bits(static_cast<Word>(bits)))) ++mistakes;
  }
  CHECK(mistakes == 0);
}

}  // namespace
}  // namespace lastbit::test
