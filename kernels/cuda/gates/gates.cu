// The gates, a thread to each element of g.
#include "kernels/cuda/gates/gates.hpp"

#include "kernels/arith/gates_step.hpp"
#include "kernels/cuda/common/runtime.cuh"

namespace lastbit::cuda {
namespace {

constexpr int block_threads = 256;

__global__ void __launch_bounds__(block_threads)
    gates_kernel(const __grid_constant__ GatesProblem problem) {
  const Index flat = Index{blockIdx.x} * block_threads + threadIdx.x;
  if (flat < problem.in.a.size()) arith::fill_gate(problem, flat);
}

}  // namespace

void gdn_gates(const GatesProblem& problem, const Context& context) {
  const View& a = problem.in.a;
  Launcher(a.device, context)
      .launch(gates_kernel, ceil_div(a.size(), block_threads), block_threads, 0, problem);
}

}  // namespace lastbit::cuda
