// FLA's `solve_tril`: a block takes one matrix through the shared steps, in shared memory.
#include "kernels/arith/solve_tril.hpp"
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/cuda/inverse/inverse.hpp"

namespace lastbit::cuda {
namespace {

using Solver = arith::fla::SolveTril;
constexpr int block_threads = 256;

struct SolveTrilParams {
  View l;
  View out;
};

__global__ void __launch_bounds__(block_threads)
    solve_tril_kernel(const __grid_constant__ SolveTrilParams params) {
  __shared__ Solver solver;
  const auto each = [](int steps, const auto& step) {
    for (auto i = static_cast<int>(threadIdx.x); i < steps; i += block_threads) step(i);
    __syncthreads();
  };
  const int axis = params.l.ndim - 2;
  const auto n = static_cast<int>(params.l.shape[axis]);
  const auto each_element = [&](const View& view, const auto& step) {
    const Index first = view.flat_offset(blockIdx.x, axis);
    each(Solver::size * Solver::size, [&](int element) {
      const int i = element / Solver::size;
      const int j = element % Solver::size;
      step(i, j, first + i * view.strides[axis] + j * view.strides[axis + 1]);
    });
  };
  each_element(params.l, [&](int i, int j, Index offset) {
    solver.l[i][j] = j < i && i < n ? arith::load(params.l, offset) : 0;
  });
  solver.run(static_cast<int>(ceil_div(n, Solver::block)), each);
  each_element(params.out, [&](int i, int j, Index offset) {
    if (i >= n || j >= n) return;
    arith::store(params.out, offset, j / Solver::block > i / Solver::block ? 0 : solver.x[i][j]);
  });
}

}  // namespace

void solve_tril(const View& l, const View& out, Index count, const Context& context) {
  Launcher(l.device, context).launch(solve_tril_kernel, count, block_threads, 0, {l, out});
}

}  // namespace lastbit::cuda
