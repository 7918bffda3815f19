// The launcher of a GDN layer's decode step as one kernel.
#pragma once

#include "kernels/arith/norm_step.hpp"
#include "kernels/arith/plan.hpp"
#include "lastbit/step.hpp"

namespace lastbit::cuda {

struct StepProblem {
  StepInputs in;
  GateOptions gates;
  /// Its q, k and v are x's, before the convolution, and its g and beta are a and b.
  GdnProblem rule;
  arith::GdnPlan plan;
  arith::NormPlan norm;
  Activation activation;
  bool bias_last;  ///< as in `ConvProblem`
};

/// Queues the step on the context's stream, or returns false if the kernel does not take it.
bool try_decode_step(const StepProblem& problem, const Context& context);

/// Calls `use` with scratch memory that lasts for the work which it queues on the context's stream.
void with_scratch(int device, const Context& context, std::size_t bytes,
                  const std::function<void(void*)>& use);

}  // namespace lastbit::cuda
