// The gates of one head and token, as HF's layers compute them.
#pragma once

#include "kernels/arith/activations.hpp"
#include "kernels/arith/formats.hpp"
#include "support/problems/gates.hpp"

namespace lastbit::arith {

/// g is never rounded to less than FP32.
LASTBIT_HD float decay_gate(float a, float a_log, float dt_bias, Softplus spelling) {
  const float x = add_rn(a, dt_bias);
  return mul_rn(-cuda_exp(a_log), spelling == Softplus::log1p ? softplus(x) : softplus_by_log(x));
}

LASTBIT_HD float bounded_decay_gate(float a, float a_log, float dt_bias, float lower_bound) {
  return mul_rn(lower_bound, sigmoid(mul_rn(cuda_exp(a_log), add_rn(a, dt_bias))));
}

/// `dtype` is b's.
LASTBIT_HD float beta_gate(float b, DType dtype, float scale) {
  return round_to(dtype, mul_rn(round_to(dtype, sigmoid(b)), scale));
}

/// Element number `flat` of g and, with a head's first channel, its beta.
LASTBIT_HD void fill_gate(const GatesProblem& problem, Index flat) {
  const GateInputs& in = problem.in;
  const auto& [g, beta] = problem.out;
  const GatePlace at = problem.place(flat);
  const float a = load(in.a, in.a.offset(at.row, at.token, at.head, at.channel));
  const float a_log = load(in.a_log, in.a_log.offset(at.head));
  const float dt_bias = load(in.dt_bias, problem.bias_offset(at));
  store(g, g.offset(at.row, at.token, at.head, at.channel),
        problem.bounded
            ? bounded_decay_gate(a, a_log, dt_bias, static_cast<float>(problem.lower_bound))
            : decay_gate(a, a_log, dt_bias, problem.softplus));
  if (at.channel != 0) return;
  const float b = load(in.b, in.b.offset(at.row, at.token, at.head));
  store(beta, beta.offset(at.row, at.token, at.head),
        beta_gate(b, in.b.dtype, static_cast<float>(problem.beta_factor)));
}

}  // namespace lastbit::arith
