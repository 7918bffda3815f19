// From a profile to its plan, and to its envelope.
#pragma once

#include "kernels/arith/plan.hpp"
#include "lastbit/gdn.hpp"

namespace lastbit {

/// The chunk size that twins and kernels use when asked for `asked`.
constexpr Index followed_chunk_size(Index asked) { return asked == 16 || asked == 32 ? asked : 64; }

arith::GdnPlan plan_for(const GdnOptions& options, const GdnSizes& sizes, Index chunk_size);

Parity envelope(Rule rule, const GdnInputs& inputs, const GdnOptions& options,
                const GdnSizes& sizes);

}  // namespace lastbit
