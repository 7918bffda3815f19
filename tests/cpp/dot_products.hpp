// Seeded dot products for one tensor-core instruction, of kinds that are hard in different ways.
#pragma once

#include <random>
#include <vector>

#include "kernels/arith/formats.hpp"
#include "kernels/cpu/common/tensor_product.hpp"
#include "tests/cpp/checksums.hpp"

namespace lastbit::test {

using simulate::Format;

inline constexpr std::array tensor_formats{Format::bfloat16, Format::float16, Format::tf32};

/// Exponents of a, b and c, each with `spread` on either side. FP16 operands are moved into range.
struct DotKind {
  const char* name;
  int a;
  int b;
  int c;
  int spread;
  int zeros = 8;            ///< one value in this many is a zero, of either sign
  bool cancelling = false;  ///< the products come in nearly opposite pairs
};

inline constexpr std::array dot_kinds{
    DotKind{"alike", 0, 0, 0, 1, 1000},
    DotKind{"spread", 0, 0, 0, 14},
    DotKind{"cancelling", 0, 0, -12, 4, 8, true},
    DotKind{"nearly all zeros", 0, 0, 0, 14, 1},
    DotKind{"subnormal operands", -129, 100, -30, 6},
    DotKind{"subnormal sums", -70, -65, -135, 6},
    DotKind{"sums that vanish", -76, -76, -148, 4, 2},
    DotKind{"sums that overflow", 63, 62, 125, 2},
    DotKind{"any bits", 0, 0, 0, 140},
};

/// c + a b, with a and c of `size` rows, and b and c of `size` columns.
struct DotProducts {
  int size;
  Format format;
  int depth;
  std::vector<float> a;
  std::vector<float> b;
  std::vector<float> c;

  DotProducts(Format operands, int kind_number, Index seed, int rows = 128)
      : size(rows), format(operands), depth(operands == Format::tf32 ? 8 : 16) {
    const DotKind& kind = dot_kinds[kind_number];
    std::mt19937_64 random(seed * dot_kinds.size() + kind_number);
    const auto draw = [&](int count, int exponent, int spread) {
      std::vector<float> values(count);
      for (float& x : values) {
        const std::uint64_t bits = random();
        const auto offset = static_cast<int>((bits >> 32 & 0xFFFF) % (2 * spread + 1)) - spread;
        const float significand = arith::from_bits((bits & 0x807FFFFF) | arith::bits_of(1.0F));
        const bool zero = kind.zeros == 1 ? (bits >> 48) % 8 != 0 : (bits >> 48) % kind.zeros == 0;
        x = zero ? std::copysign(0.0F, significand) : std::ldexp(significand, exponent + offset);
        if (spread > 128 && (bits >> 48) % 1024 == 1) x = arith::quiet_nan();
      }
      return values;
    };
    const bool half = format == Format::float16;
    const auto in_range = [&](int exponent) {
      return half ? std::clamp(exponent, -19, 9) : exponent;
    };
    const int spread = half ? std::min(kind.spread, 16) : kind.spread;
    a = draw(size * depth, in_range(kind.a), spread);
    b = draw(size * depth, in_range(kind.b), spread);
    // Drawing takes longer than multiplying, so a prime number of accumulators repeats.
    c = draw(4099, kind.c + in_range(kind.a) - kind.a + in_range(kind.b) - kind.b, kind.spread);
    c.resize(static_cast<std::size_t>(size) * size);
    for (std::size_t i = 4099; i < c.size(); ++i) c[i] = c[i - 4099];
    for (int i = 0; kind.cancelling && i < size * depth; i += 2) {
      a[i + 1] = -a[i];
      const int k = i % depth;
      const int j = i / depth;
      b[(k + 1) * size + j] = b[k * size + j] * (random() % 4 == 0 ? 1.0078125F : 1);
    }
    if (format == Format::tf32) return;  // its low bits stay, for the hardware to ignore
    cpu::round_in_place(format, {a.data(), size, depth, depth});
    cpu::round_in_place(format, {b.data(), depth, size, size});
  }

  std::vector<float> modelled() {
    std::vector<float> sums = c;
    cpu::add_tensor_product(format, {a.data(), size, depth, depth}, {b.data(), depth, size, size},
                            {sums.data(), size, size, size});
    return sums;
  }
};

inline std::uint64_t checksum(const std::vector<float>& values) {
  std::uint64_t sum = 0;
  for (std::uint32_t i = 0; i < values.size(); ++i) sum += checksum_term(i, values[i]);
  return sum;
}

}  // namespace lastbit::test
