#include "lastbit/conv.hpp"

#include "kernels/cpu/conv/conv.hpp"
#include "kernels/cuda/conv/conv.hpp"
#include "src/common/call.hpp"
#include "src/common/on_gpu.hpp"
#include "src/conv/arguments.hpp"

namespace lastbit {

Parity conv_parity(const ConvInputs& inputs) {
  if (inputs.bias.given()) {
    return {"for shapes that it gives to cuDNN, eager adds a bias last, not first"};
  }
  if (inputs.x.shape[1] == 1) return {"eager gives a convolution of one channel to cuDNN"};
  return {device_gap(inputs.x.device)};
}

Parity causal_conv1d(const ConvInputs& inputs, const ConvOutputs& outputs, const Context& context) {
  Call call(context);
  const ConvProblem problem = conv_problem(inputs, outputs, Floats::up_to_32);
  require_dtype({"out", outputs.out}, inputs.x.dtype, "x's dtype");
  const Parity parity = conv_parity(inputs);
  call.protect(outputs.out);
  call.protect_update(inputs.state, outputs.state);
  if (inputs.x.device == cpu_device) {
    cpu::causal_conv1d(problem, context);
  } else {
    on_gpu([&](auto) { cuda::causal_conv1d(problem, context); });
  }
  return parity;
}

}  // namespace lastbit
