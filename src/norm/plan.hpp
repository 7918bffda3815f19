// From a norm's options to its arithmetic.
#pragma once

#include "kernels/arith/norm_step.hpp"
#include "src/gdn/profiles.hpp"
#include "src/norm/arguments.hpp"

namespace lastbit {

/// `x` has 4 axes.
template <class Options>
arith::NormPlan norm_plan(const View& x, const View& weight, const Options& options) {
  const ProfileRow& profile = row_of(options.profile);
  if (profile.pipeline != run_eager_pipeline) {
    fail("profile: got ", profile.info.name, ", which has no RMS norm, wanted one that follows HF");
  }
  const Index rows = profile.plan.invariant ? arith::mid_sized_batch : row_count(x);
  const bool step = options.rounding == NormRounding::step;
  return {.order = arith::row_sum_order(x.shape[3], rows, DType::float32),
          .mean_factor = static_cast<float>(rows) / static_cast<float>(rows * x.shape[3]),
          .eps = static_cast<float>(options.eps),
          .weight_offset = -0.0F,
          .round_normalised = step,
          .round_weighted = step && weight.dtype == x.dtype};
}

}  // namespace lastbit
