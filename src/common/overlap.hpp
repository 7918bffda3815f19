// Whether strided views share memory. Interleaved views that do not, such as the q and k of one
// fused projection, are told apart from those that do.
#pragma once

#include "lastbit/view.hpp"

namespace lastbit {

/// Exact, except that strides too tangled for a short search count as an overlap.
bool may_overlap(const View& a, const View& b);

/// False when each axis steps over all the axes with smaller strides.
bool may_overlap_itself(const View& view);

}  // namespace lastbit
