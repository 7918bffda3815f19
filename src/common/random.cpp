#include "lastbit/random.hpp"

#include <algorithm>

#include "kernels/arith/formats.hpp"
#include "src/common/call.hpp"
#include "src/common/checks.hpp"
#include "support/index.hpp"
#include "support/parallel.hpp"

namespace lastbit {
namespace {

/// SplitMix64's output function.
constexpr std::uint64_t mix(std::uint64_t z) {
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
  return z ^ (z >> 31);
}

double draw(Distribution distribution, std::uint64_t key, Index index) {
  constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
  const std::uint64_t word = mix(key + golden_ratio * static_cast<std::uint64_t>(index + 1));
  if (distribution == Distribution::uniform) return static_cast<double>(word >> 11) * 0x1p-53;
  // Four 16-bit fields, and the whole word again so that no significand ends in zeros.
  const std::uint64_t fields =
      (word & 0xFFFFU) + ((word >> 16) & 0xFFFFU) + ((word >> 32) & 0xFFFFU) + (word >> 48);
  const double dither = static_cast<double>((word * golden_ratio) >> 32) * 0x1p-32 - 0.5;
  constexpr double sqrt3_over_2_to_16 = 0x1.bb67ae8584caap-16;
  return (static_cast<double>(fields) - 2 * 65535.0 + dither) * sqrt3_over_2_to_16;
}

}  // namespace

void fill_random(const View& out, const RandomFill& fill, const Context& context) {
  Call call(context);
  require_given({{"out", out}});
  require_floats({{"out", out}}, Floats::up_to_64);
  require_cpu({{"out", out}});
  require_disjoint({{"out", out}}, {});
  require_enum("distribution", fill.distribution);
  if (out.size() == 0) return;
  call.protect(out);
  const int outer = std::max(out.ndim - 1, 0);
  const Index width = out.ndim == 0 ? 1 : out.shape[outer];
  const std::uint64_t key = mix(fill.seed);
  parallel_for(out.size(), 4, context, [&](Index begin, Index end, Ticker&) {
    for (Index row = begin / width; row * width < end; ++row) {
      const Index start = out.flat_offset(row, outer);
      const Index stop = std::min(width, end - row * width);
      for (Index i = std::max<Index>(begin - row * width, 0); i < stop; ++i) {
        const double x = fill.shift + fill.scale * draw(fill.distribution, key, row * width + i);
        const Index offset = start + i * out.strides[outer];
        if (out.dtype == DType::float64) {
          elements<double>(out)[offset] = x;
        } else {
          arith::store(out, offset, static_cast<float>(x));
        }
      }
    }
  });
}

}  // namespace lastbit
