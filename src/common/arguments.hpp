// From an op's arguments to its checked problem. Twins, kernels and oracles share these checks of
// shapes, devices and overlaps; each entry point adds its own rule for the outputs' dtypes.
#pragma once

#include "lastbit/simulate.hpp"
#include "src/common/checks.hpp"
#include "support/problems.hpp"

namespace lastbit {

RopeProblem rope_problem(const RopeInputs& inputs, const RopeOutputs& outputs,
                         const RopeRecipe& recipe, bool backward, Floats floats);

/// Checks all that `gdn_sizes` does, the dtypes and, on the CPU, the offsets and slots.
GdnSizes check_gdn_inputs(const GdnInputs& inputs, const GdnOptions& options, Floats floats);

GdnProblem gdn_problem(const GdnInputs& inputs, const GdnOutputs& outputs,
                       const GdnOptions& options, Floats floats);

bool any_stage_given(const simulate::Stages& stages);

void check_stages(const simulate::Stages& stages, const GdnProblem& problem, Index chunks,
                  Index chunk_size, Floats floats);

/// Checks that l is a batch of square matrices, and returns how many.
Index check_matrices(const Argument& l, Index max_size, Floats floats);

/// As `check_matrices`, with an output of l's shape.
Index check_inverse(const View& l, const View& out, Index max_size, Floats floats);

ConvProblem conv_problem(const ConvInputs& inputs, const ConvOutputs& outputs, Floats floats);

}  // namespace lastbit
