// The entry points of the oracles for RoPE's angles, on checked problems.
#pragma once

#include "oracle/scalar/target.hpp"
#include "support/problems/tables.hpp"

namespace lastbit::oracle {

/// Returns the attention factor.
double evaluate_frequencies(const RopeConfig& config, const Target& out, int precision,
                            const Context& context);

void evaluate_tables(const RopeConfig& config, const TablesProblem& problem,
                     const Request<RopeTables>& request, const Context& context);

/// The problem's own tables are not read. `errors` is `evaluate_rope`'s.
void evaluate_rotation(const RopeConfig& config, const AngleProblem& angles,
                       const RopeProblem& problem, const std::array<View, 2>& errors, int precision,
                       const Context& context);

}  // namespace lastbit::oracle
