// One pair's entries of RoPE's tables, as HF's rotary embedding computes them on a GPU.
#pragma once

#include <array>

#include "kernels/arith/formats.hpp"
#include "kernels/arith/sincos.hpp"
#include "support/problems/tables.hpp"

namespace lastbit::arith {

/// Small enough to travel in a kernel's parameters, so that a launch needs no copy to the GPU.
struct TablesJob {
  TablesProblem problem;
  float attention_factor = 1;
  std::array<float, max_rotary_width / 2> frequencies{};  ///< unless the problem has an inv_freq
};

/// torch's `.float()` of an element of any dtype.
LASTBIT_HD float load_as_float(const View& view, Index offset) {
  if (holds_integers(view)) return static_cast<float>(load_index(view, offset));
  if (view.dtype == DType::float64) return static_cast<float>(elements<const double>(view)[offset]);
  return load(view, offset);
}

struct CosSin {
  float cos;
  float sin;
};

/// A pair's entries for token t of row b, in FP32.
LASTBIT_HD CosSin table_pair(const TablesJob& job, Index b, Index t, Index pair) {
  const AngleProblem& angles = job.problem.angles;
  const float frequency = angles.inv_freq.given()
                              ? load_as_float(angles.inv_freq, angles.inv_freq.offset(pair))
                              : job.frequencies[pair];
  const float position = load_as_float(angles.positions, angles.position_offset(b, t, pair));
  // HF's product is a matmul of one term, whose sum starts at +0.
  const float angle = fma_rn(frequency, position, 0.0F);
  return {mul_rn(cuda_cos(angle), job.attention_factor),
          mul_rn(cuda_sin(angle), job.attention_factor)};
}

LASTBIT_HD void fill_table_pair(const TablesJob& job, Index row, Index pair) {
  const TablesProblem& problem = job.problem;
  const Index b = row / problem.tokens();
  const Index t = row % problem.tokens();
  const auto [cos, sin] = table_pair(job, b, t, pair);
  const auto [first, second] = problem.entries(pair);
  store(problem.cos, problem.cos.offset(b, t, first), cos);
  store(problem.sin, problem.sin.offset(b, t, first), sin);
  if (second == first) return;
  store(problem.cos, problem.cos.offset(b, t, second), cos);
  store(problem.sin, problem.sin.offset(b, t, second), sin);
}

}  // namespace lastbit::arith
