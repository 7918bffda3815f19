// How two arrays differ: in bits, in ULPs and in norm.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lastbit/context.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

struct Difference {
  std::vector<std::int64_t> index;
  double actual = 0;
  double expected = 0;
  double ulps = 0;  ///< infinite when just one of the two is NaN
};

/// Bits and ULPs are those of `actual`'s dtype, to which `expected` is first rounded once; the
/// error norms use `expected` as it is. Any NaN equals any NaN. -0 differs from +0, by 0 ULPs.
struct Comparison {
  static constexpr int buckets = 12;

  DType dtype = DType::float32;
  std::int64_t count = 0;
  std::int64_t differing = 0;
  std::int64_t nan_mismatches = 0;        ///< one is NaN and the other is not
  std::int64_t zero_sign_mismatches = 0;  ///< -0 against +0
  double max_ulps = 0;
  /// Elements by ULP distance: 0, 1, 2, 3-4, 5-8, ..., 257-512, and the rest.
  std::array<std::int64_t, buckets> histogram{};
  /// The three norms are infinite if a NaN or an infinity is not matched by its like.
  double max_abs_error = 0;
  double max_rel_error = 0;         ///< over the elements whose expected value is not zero
  double rel_l2_error = 0;          ///< |actual - expected| / |expected|
  std::optional<Difference> first;  ///< in row-major order
  std::optional<Difference> worst;  ///< the first of those with `max_ulps`

  [[nodiscard]] bool equal() const { return differing == 0; }
};

/// Both are float arrays of one shape, on the CPU.
[[nodiscard]] Comparison compare(const View& actual, const View& expected,
                                 const Context& context = {});

/// A few lines for a person to read.
[[nodiscard]] std::string describe(const Comparison& comparison);

struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Throws a Mismatch with the description unless the dtypes and all bits are equal.
void assert_bit_equal(const View& actual, const View& expected, const Context& context = {});

}  // namespace lastbit
