#include "kernels/cpu/gates/gates.hpp"

#include "kernels/arith/gates_step.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {

void gdn_gates(const GatesProblem& problem, const Context& context) {
  parallel_for(problem.in.a.size(), 60, context, [&](Index begin, Index end, Ticker&) {
    vectorised([&] {
      for (Index flat = begin; flat < end; ++flat) arith::fill_gate(problem, flat);
    });
  });
}

}  // namespace lastbit::cpu
