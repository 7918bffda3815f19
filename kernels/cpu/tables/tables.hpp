// The twin of HF's rotary embedding.
#pragma once

#include <span>

#include "kernels/arith/tables_step.hpp"

namespace lastbit::cpu {

/// HF's `inv_freq`, one for each pair.
void rope_frequencies(const RopeConfig& config, std::span<float> frequencies);

/// HF's `attention_scaling`, which Python computes in double.
double attention_factor(const RopeConfig& config);

void rope_tables(const arith::TablesJob& job, const Context& context);

}  // namespace lastbit::cpu
