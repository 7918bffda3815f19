// The random stream behind every generated case. It uses integers and exactly rounded operations
// only, so that a seed gives the same bits on every machine.
#pragma once

#include <cstdint>

#include "lastbit/context.hpp"
#include "lastbit/names.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

enum class Distribution : std::int32_t {
  uniform,  ///< on [0, 1)
  bell,     ///< mean 0 and variance 1: the sum of four uniform values, so within +-3.47
};
constexpr auto names_of(Distribution /*any*/) { return name_table("uniform", "bell"); }

struct RandomFill {
  std::uint64_t seed = 0;
  Distribution distribution = Distribution::bell;
  double scale = 1;
  double shift = 0;
};

/// Element i of a CPU array, in row-major order, becomes shift + scale * draw(seed, i).
void fill_random(const View& out, const RandomFill& fill, const Context& context = {});

}  // namespace lastbit
