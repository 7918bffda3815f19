#include "kernels/arith/solve_tril.hpp"

#include <memory>

#include "kernels/cpu/inverse/triangular.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {

void solve_tril(const View& l, const View& out, Index count, const Context& context) {
  using Solver = arith::fla::SolveTril;
  const auto n = static_cast<int>(l.shape[l.ndim - 1]);
  const auto each = [](int steps, const auto& step) {
    for (int i = 0; i < steps; ++i) step(i);
  };
  parallel_for(count, n * n * n / 4.0, context, [&](Index begin, Index end, Ticker&) {
    const auto solver = std::make_unique<Solver>();
    for (Index m = begin; m < end; ++m) {
      const Index from = l.flat_offset(m, l.ndim - 2);
      for (int i = 1; i < n; ++i) {
        load_row(l, from + i * l.strides[l.ndim - 2], l.strides[l.ndim - 1], i,
                 solver->l[i].data());
      }
      vectorised([&] { solver->run(static_cast<int>(ceil_div(n, Solver::block)), each); });
      const Index to = out.flat_offset(m, out.ndim - 2);
      for (int i = 0; i < n; ++i) {
        float* row = solver->x[i].data();
        const int past_block = (i / Solver::block + 1) * Solver::block;
        std::fill(row + past_block, row + Solver::size, 0.0F);
        store_row(out, to + i * out.strides[out.ndim - 2], out.strides[out.ndim - 1], n, row);
      }
    }
  });
}

}  // namespace lastbit::cpu
