#include "kernels/cpu/conv/conv.hpp"
#include "kernels/arith/conv_step.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {

void causal_conv1d(const ConvProblem& problem, const Context& context) {
  const Index channels = problem.in.x.shape[1];
  const Index tokens = problem.in.x.shape[2];
  const Index each = problem.in.cu_seqlens.given() ? tokens / (problem.sequences + 1) : tokens;
  parallel_for(problem.sequences * channels, 30 * static_cast<double>(each + 1), context,
               [&](Index begin, Index end, Ticker&) {
                 vectorised([&] {
                   for (Index row = begin; row < end; ++row) {
                     arith::start_sequence(problem, problem.sequence(row / channels),
                                           row % channels, tokens);
                   }
                 });
               });
}

}  // namespace lastbit::cpu
