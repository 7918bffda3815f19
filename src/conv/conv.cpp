#include "lastbit/conv.hpp"

#include "kernels/cpu/conv/conv.hpp"
#include "kernels/cuda/conv/conv.hpp"
#include "src/common/on_gpu.hpp"
#include "src/conv/arguments.hpp"

namespace lastbit {

Parity causal_conv1d(const ConvInputs& inputs, const ConvOutputs& outputs, const Context& context) {
  const ConvProblem problem = conv_problem(inputs, outputs, Floats::up_to_32);
  require_dtype({"out", outputs.out}, inputs.x.dtype, "x's dtype");
  if (inputs.x.device == cpu_device) {
    cpu::causal_conv1d(problem, context);
  } else {
    on_gpu([&](auto) { cuda::causal_conv1d(problem, context); });
  }
  if (inputs.bias.given())
    return {"for shapes that it gives to cuDNN, eager adds a bias last, not first"};
  if (inputs.x.shape[1] == 1) return {"eager gives a convolution of one channel to cuDNN"};
  return {device_gap(inputs.x.device)};
}

}  // namespace lastbit
