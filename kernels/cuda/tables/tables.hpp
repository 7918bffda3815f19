// The launcher of RoPE's tables. It queues one kernel on the context's stream and returns.
#pragma once

#include "kernels/arith/tables_step.hpp"

namespace lastbit::cuda {

void rope_tables(const arith::TablesJob& job, const Context& context);

}  // namespace lastbit::cuda
