// The gated delta rule's records, for the bindings that share them.
#pragma once

#include "arguments.hpp"
#include "lastbit/gdn.hpp"

namespace lastbit::python {

GdnInputs gdn_inputs_of(Record in);
PoolFormat pool_format_of(Record options);
GdnOptions gdn_options_of(Record options);
std::array<std::int64_t, 4> state_shape(const GdnSizes& sizes);

}  // namespace lastbit::python
