// A seeded case for the gradients of the gated delta rule.
#pragma once

#include <functional>

#include "lastbit/gdn_backward.hpp"
#include "tests/cpp/arrays.hpp"

namespace lastbit::test {

/// Room for a case's six gradients.
struct GradientArrays {
  explicit GradientArrays(const GdnCase& c) : arrays{c.q, c.k, c.v, c.g, c.beta, c.state} {}

  /// Each array's view, after `place` has had it.
  template <class Place = std::identity>
  [[nodiscard]] GdnGradients views(const Place& place = {}) const {
    const auto at = [&](int i) { return View(place(View(arrays[i]))); };
    return {at(0), at(1), at(2), at(3), at(4), at(5)};
  }

  std::array<Array, 6> arrays;
};

}  // namespace lastbit::test
