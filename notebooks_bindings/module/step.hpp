// What the decode step reads as the ops that it is made of do. Each is in that op's file.
#pragma once

#include "gdn.hpp"
#include "lastbit/step.hpp"

namespace lastbit::python {

GateOptions gate_options_of(Record options);
GatedNormOptions gated_options_of(Record options);

}  // namespace lastbit::python
