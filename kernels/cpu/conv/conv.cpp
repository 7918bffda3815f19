#include "kernels/cpu/conv/conv.hpp"
#include "kernels/arith/conv_step.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {

void causal_conv1d(const ConvProblem& problem, const Context& context) {
  const Index channels = problem.in.x.shape[1];
  const Index tokens = problem.in.x.shape[2];
  parallel_for(problem.in.x.shape[0] * channels, 30 * static_cast<double>(tokens + 1), context,
               [&](Index begin, Index end, Ticker&) {
                 vectorised([&] {
                   for (Index row = begin; row < end; ++row) {
                     arith::convolve(problem, row / channels, row % channels, 0, tokens);
                     arith::shift_conv_state(problem, row / channels, row % channels);
                   }
                 });
               });
}

}  // namespace lastbit::cpu
