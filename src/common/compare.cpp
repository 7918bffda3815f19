#include "lastbit/compare.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iomanip>
#include <limits>

#include "kernels/arith/formats.hpp"
#include "lastbit/float_environment.hpp"
#include "src/common/checks.hpp"
#include "support/index.hpp"
#include "support/parallel.hpp"

namespace lastbit {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr Index piece_size = 1 << 16;  // fixed, so that no sum depends on the number of threads

double value_at(const View& view, Index offset) {
  return view.dtype == DType::float64 ? elements<const double>(view)[offset]
                                      : double{arith::load(view, offset)};
}

/// x rounded once to `dtype`, as its sign and its count of steps away from zero.
struct Place {
  bool negative;
  std::uint64_t steps;

  Place(DType dtype, double x) : negative(std::signbit(x)) {
    const double size = std::fabs(x);
    steps = dtype == DType::float64
                ? std::bit_cast<std::uint64_t>(size)
                : arith::with_float_type(dtype, [size]<class T>(T) -> std::uint64_t {
                    const T stored = arith::narrow<T>(arith::prepare_single_rounding<T>(size));
                    using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;
                    return std::bit_cast<Bits>(stored);
                  });
  }

  [[nodiscard]] std::uint64_t distance(const Place& other) const {
    if (negative != other.negative) return steps + other.steps;
    return std::max(steps, other.steps) - std::min(steps, other.steps);
  }
};

/// A sum of squares, in units of 4^exponent_, so that no double's square overflows or is lost.
class Squares {
 public:
  void add(double x) {
    if (std::fabs(x) * unit_ > 1 && std::isfinite(x)) rescale(std::ilogb(x) + 1);
    sum_ += (x * unit_) * (x * unit_);
  }

  void merge(Squares other) {
    rescale(std::max(exponent_, other.exponent_));
    other.rescale(exponent_);
    sum_ += other.sum_;
  }

  [[nodiscard]] bool zero() const { return sum_ == 0; }

  /// The square root of this sum over the other.
  [[nodiscard]] double norm_over(const Squares& other) const {
    return std::ldexp(std::sqrt(sum_ / other.sum_), exponent_ - other.exponent_);
  }

 private:
  void rescale(int exponent) {
    sum_ = std::ldexp(sum_, 2 * (exponent_ - exponent));
    exponent_ = exponent;
    unit_ = std::ldexp(1.0, -exponent);
  }

  double sum_ = 0;
  int exponent_ = -1000;
  double unit_ = 0x1p1000;  ///< 2^-exponent_
};

struct Found {
  Index flat = -1;
  double actual = 0;
  double expected = 0;
  double ulps = -1;
};

struct Tally {
  Comparison counts;
  Squares error_squares;
  Squares expected_squares;
  Found first;
  Found worst;

  void add(Index flat, double actual, double expected) {
    if (std::isfinite(expected)) expected_squares.add(expected);
    const bool both_nan = std::isnan(actual) && std::isnan(expected);
    if (both_nan ||
        std::bit_cast<std::uint64_t>(actual) == std::bit_cast<std::uint64_t>(expected)) {
      ++counts.histogram[0];
      return;
    }
    add_error(actual, expected);
    if (std::isnan(actual) || std::isnan(expected)) {
      ++counts.nan_mismatches;
      ++counts.histogram.back();
      return add_difference({flat, actual, expected, infinity});
    }
    const Place got(counts.dtype, actual);
    const Place wanted(counts.dtype, expected);
    const std::uint64_t ulps = got.distance(wanted);
    const int bucket = ulps == 0 ? 0 : 1 + static_cast<int>(std::bit_width(ulps - 1));
    ++counts.histogram[std::min(bucket, Comparison::buckets - 1)];
    if (ulps == 0 && got.negative == wanted.negative) return;
    if (ulps == 0) ++counts.zero_sign_mismatches;
    add_difference({flat, actual, expected, static_cast<double>(ulps)});
  }

  /// `later` covers elements that come after this one's.
  void merge(const Tally& later) {
    const Comparison& more = later.counts;
    counts.differing += more.differing;
    counts.nan_mismatches += more.nan_mismatches;
    counts.zero_sign_mismatches += more.zero_sign_mismatches;
    for (int i = 0; i < Comparison::buckets; ++i) counts.histogram[i] += more.histogram[i];
    counts.max_abs_error = std::max(counts.max_abs_error, more.max_abs_error);
    counts.max_rel_error = std::max(counts.max_rel_error, more.max_rel_error);
    error_squares.merge(later.error_squares);
    expected_squares.merge(later.expected_squares);
    if (first.flat < 0) first = later.first;
    if (later.worst.ulps > worst.ulps) worst = later.worst;
  }

 private:
  void add_error(double actual, double expected) {
    const bool finite = std::isfinite(actual) && std::isfinite(expected);
    const double error = finite ? std::fabs(actual - expected) : infinity;
    error_squares.add(error);
    counts.max_abs_error = std::max(counts.max_abs_error, error);
    if (!finite || expected != 0) {
      counts.max_rel_error =
          std::max(counts.max_rel_error, finite ? error / std::fabs(expected) : infinity);
    }
  }

  void add_difference(const Found& found) {
    ++counts.differing;
    if (first.flat < 0) first = found;
    if (found.ulps > worst.ulps) worst = found;
  }
};

Tally tally_piece(const View& actual, const View& expected, Index begin, Index end) {
  Tally tally;
  tally.counts.dtype = actual.dtype;
  const int last = std::max(actual.ndim - 1, 0);
  const Index width = actual.ndim == 0 ? 1 : actual.shape[last];
  for (Index flat = begin; flat < end;) {
    const Index in_actual = actual.flat_offset(flat, actual.ndim);
    const Index in_expected = expected.flat_offset(flat, expected.ndim);
    const Index run = std::min(width - flat % width, end - flat);
    for (Index i = 0; i < run; ++i) {
      tally.add(flat + i, value_at(actual, in_actual + i * actual.strides[last]),
                value_at(expected, in_expected + i * expected.strides[last]));
    }
    flat += run;
  }
  return tally;
}

std::optional<Difference> locate(const View& view, const Found& found) {
  if (found.flat < 0) return std::nullopt;
  Difference difference{std::vector<Index>(view.ndim), found.actual, found.expected, found.ulps};
  Index rest = found.flat;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    difference.index[axis] = rest % view.shape[axis];
    rest /= view.shape[axis];
  }
  return difference;
}

void describe_difference(std::ostream& text, std::string_view label, const Difference& difference,
                         DType dtype) {
  text << "\n  " << label << " at " << Shape{difference.index} << ": got "
       << std::setprecision(dtype == DType::float64 ? 17 : 9) << difference.actual << ", expected "
       << difference.expected;
  if (std::isfinite(difference.ulps)) text << " (" << difference.ulps << " ULP)";
}

}  // namespace

Comparison compare(const View& actual, const View& expected, const Context& context) {
  const DefaultFloatEnvironment environment;
  const Arguments both{{"actual", actual}, {"expected", expected}};
  require_given(both);
  require_floats(both, Floats::up_to_64);
  require_cpu(both);
  require_shape({"actual", actual}, shape_of(expected), "expected's shape");

  const Index count = actual.size();
  std::vector<Tally> pieces(ceil_div(count, piece_size));
  parallel_for(std::ssize(pieces), 5 * piece_size, context, [&](Index begin, Index end, Ticker&) {
    for (Index piece = begin; piece < end; ++piece) {
      pieces[piece] = tally_piece(actual, expected, piece * piece_size,
                                  std::min(count, (piece + 1) * piece_size));
    }
  });
  Tally total;
  for (const Tally& piece : pieces) total.merge(piece);

  Comparison result = total.counts;
  result.dtype = actual.dtype;
  result.count = count;
  result.max_ulps = std::max(total.worst.ulps, 0.0);
  if (!total.error_squares.zero()) {
    result.rel_l2_error = total.expected_squares.zero()
                              ? infinity
                              : total.error_squares.norm_over(total.expected_squares);
  }
  result.first = locate(actual, total.first);
  result.worst = locate(actual, total.worst);
  return result;
}

std::string describe(const Comparison& c) {
  const DefaultFloatEnvironment environment;
  std::ostringstream text;
  text.imbue(std::locale::classic());
  if (!c.first || !c.worst) {
    text << "all " << c.count << ' ' << c.dtype << " elements are equal, bit for bit";
    if (c.max_abs_error > 0) text << ", to the expected values rounded once";
    return text.str();
  }
  text << c.differing << " of " << c.count << ' ' << c.dtype << " elements differ ("
       << std::setprecision(3)
       << 100 * static_cast<double>(c.differing) / static_cast<double>(c.count) << "%)";
  describe_difference(text, "first", *c.first, c.dtype);
  describe_difference(text, "worst", *c.worst, c.dtype);
  text << std::setprecision(3) << "\n  " << c.histogram[1]
       << " are off by 1 ULP; relative L2 error " << c.rel_l2_error << ", largest absolute error "
       << c.max_abs_error;
  if (c.nan_mismatches > 0) text << "\n  " << c.nan_mismatches << " are NaN on one side only";
  if (c.zero_sign_mismatches > 0) {
    text << "\n  " << c.zero_sign_mismatches << " differ only in the sign of zero";
  }
  return text.str();
}

void assert_bit_equal(const View& actual, const View& expected, const Context& context) {
  const Comparison comparison = compare(actual, expected, context);
  if (actual.dtype != expected.dtype) {
    fail<Mismatch>("dtypes differ: got ", actual.dtype, ", expected ", expected.dtype);
  }
  if (!comparison.equal()) throw Mismatch(describe(comparison));
}

}  // namespace lastbit
