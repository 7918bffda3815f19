// From a config and positions to a checked problem, for the twin, the kernel and the oracles.
#pragma once

#include "src/common/checks.hpp"
#include "support/problems/tables.hpp"

namespace lastbit {

void check_rope_config(const RopeConfig& config);

/// The config, and an array on the CPU to take its frequencies.
void check_frequencies_output(const RopeConfig& config, const View& inv_freq);

AngleProblem angle_problem(const RopeConfig& config, const RopeAngles& angles);

/// The positions' shape, less M-RoPE's leading axis.
Shape token_shape(const RopeConfig& config, const View& positions);

TablesProblem tables_problem(const RopeConfig& config, const RopeAngles& angles,
                             const RopeTables& tables, TableForm form, Floats floats);

/// The problem of turning q and k by the config's angles. Its tables only give the number of pairs,
/// and must not be read.
RopeProblem rotation_problem(const RopeConfig& config, const RopeAngleInputs& inputs,
                             const RopeOutputs& outputs, RopeRecipe recipe, bool backward,
                             Floats floats);

}  // namespace lastbit
