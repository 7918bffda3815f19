#include "lastbit/conv.hpp"

#include "kernels/cpu/conv/conv.hpp"
#include "kernels/cuda/conv/conv.hpp"
#include "src/common/call.hpp"
#include "src/common/on_gpu.hpp"
#include "src/common/sequences.hpp"
#include "src/conv/arguments.hpp"

namespace lastbit {
namespace {

void protect_outputs(Call& call, const ConvProblem& problem) {
  call.protect(problem.out.out);
  if (!problem.in.state_indices.given()) {
    call.protect_update(problem.in.state, problem.out.state);
    return;
  }
  for (Index n = 0; n < problem.sequences; ++n) {
    protect_slot(call, problem.out.state, problem.sequence(n).slot);
  }
}

}  // namespace

Parity conv_parity(const ConvInputs& inputs) {
  const View& x = inputs.x;
  // The strides of a single token can make torch take it for an image with its channels last.
  const bool like_an_image = x.shape[2] == 1 && x.strides[2] > 1 && !inputs.state.given();
  const bool huge = x.size() >= Index{1} << 30;
  if (x.shape[1] == 1 || like_an_image || huge) {
    if (inputs.bias.given() && !adds_bias_last(inputs)) {
      return {"eager may give this shape to cuDNN, which adds a bias last"};
    }
    if (inputs.weight.dtype == DType::float32) {  // eager casts x to it
      return {"eager may give this shape to cuDNN, which does not always keep FP32's precision"};
    }
  }
  return {device_gap(x.device)};
}

Parity causal_conv1d(const ConvInputs& inputs, const ConvOutputs& outputs, const Context& context) {
  Call call(context);
  ConvProblem problem = conv_problem(inputs, outputs, Floats::up_to_32);
  require_dtype({"out", outputs.out}, inputs.x.dtype, "x's dtype");
  problem.bias_last = adds_bias_last(inputs);
  const Parity parity = conv_parity(inputs);
  if (inputs.x.device == cpu_device) {
    protect_outputs(call, problem);
    cpu::causal_conv1d(problem, context);
  } else {
    on_gpu([&](auto) { cuda::causal_conv1d(problem, context); });
  }
  return parity;
}

}  // namespace lastbit
