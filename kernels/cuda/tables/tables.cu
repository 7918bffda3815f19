// A thread for each pair of each token; neighbours write neighbouring entries.
#include "kernels/cuda/common/runtime.cuh"
#include "kernels/cuda/tables/tables.hpp"

namespace lastbit::cuda {
namespace {

constexpr int threads = 256;

static_assert(sizeof(arith::TablesJob) <= 4096, "a kernel's parameters hold 4 KiB");

// __grid_constant__ lets a thread index the frequencies where they lie, without a copy of its own.
__global__ void __launch_bounds__(threads)
    fill_tables(const __grid_constant__ arith::TablesJob job) {
  const Index item = Index{blockIdx.x} * threads + threadIdx.x;
  const Index pairs = job.problem.angles.pairs;
  if (item < job.problem.rows() * pairs) arith::fill_table_pair(job, item / pairs, item % pairs);
}

}  // namespace

void rope_tables(const arith::TablesJob& job, const Context& context) {
  const Launcher launcher(job.problem.cos.device, context);
  const Index items = job.problem.rows() * job.problem.angles.pairs;
  launcher.launch(fill_tables, ceil_div(items, threads), threads, 0, job);
}

}  // namespace lastbit::cuda
