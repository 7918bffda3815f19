// The one table of profiles: each one's name, devices, arithmetic and envelope.
#pragma once

#include "kernels/arith/plan.hpp"
#include "lastbit/gdn.hpp"

namespace lastbit {

/// The chunk size that twins and kernels use when asked for `asked`.
constexpr Index followed_chunk_size(Index asked) { return asked == 16 || asked == 32 ? asked : 64; }

/// Runs a checked problem, on the device that its arrays are on.
using Pipeline = void(Rule rule, const GdnProblem& problem, const GdnOptions& options,
                      const Context& context);

/// Why a profile's bits are not promised for a call; empty inside its envelope.
using Envelope = std::string_view(Rule rule, const GdnInputs& inputs, const GdnOptions& options,
                                  const GdnSizes& sizes);

/// The pipeline of HF's eager code, under the plan of the options' profile.
Pipeline run_eager_pipeline;

/// FLA's pipeline. Outside its envelope it is the eager one, under the profile's plan.
Pipeline run_fla_pipeline;
Envelope fla_gap;

struct ProfileRow {
  ProfileInfo info;
  Envelope* envelope = nullptr;
  /// How it differs within the eager pipeline. `chunk` and `scale` are set for each call.
  arith::GdnPlan plan{};
  /// `lastbit::simulate` has no plans or stages for a profile with a pipeline of its own.
  Pipeline* pipeline = run_eager_pipeline;
};

/// `profile` has been checked.
const ProfileRow& row_of(Profile profile);

arith::GdnPlan plan_for(const GdnOptions& options, const GdnProblem& problem, Index chunk_size);

Parity envelope(Rule rule, const GdnInputs& inputs, const GdnOptions& options,
                const GdnSizes& sizes);

}  // namespace lastbit
