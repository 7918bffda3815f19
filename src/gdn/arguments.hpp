// From the rule's arguments to a checked problem, for the twins, the kernels and the oracles.
// Each entry point adds its own rule for the outputs' dtypes.
#pragma once

#include "lastbit/simulate.hpp"
#include "src/common/call.hpp"
#include "src/common/checks.hpp"
#include "support/problems/gdn.hpp"

namespace lastbit {

/// Whether an entry point takes a gate for each channel too.
enum class Gates : std::uint8_t { of_heads, of_heads_or_channels };

/// Checks all that `gdn_sizes` does, the dtypes and, on the CPU, the offsets and slots.
GdnSizes check_gdn_inputs(const GdnInputs& inputs, const GdnOptions& options, Floats floats,
                          Gates gates = Gates::of_heads);

GdnProblem gdn_problem(const GdnInputs& inputs, const GdnOutputs& outputs,
                       const GdnOptions& options, Floats floats, Gates gates = Gates::of_heads);

bool any_stage_given(const simulate::Stages& stages);

void check_stages(const simulate::Stages& stages, const GdnProblem& problem, Index chunks,
                  Index chunk_size, Floats floats);

/// Protects the output and the final state, which in a pool is only the slots of this call.
void protect_outputs(Call& call, const GdnProblem& problem);

void protect_stages(Call& call, const simulate::Stages& stages);

}  // namespace lastbit
