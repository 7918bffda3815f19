#include "kernels/cuda/gdn/sequences.cuh"

#include <cub/block/block_scan.cuh>

namespace lastbit::cuda {
namespace {

constexpr int block_threads = 256;

struct PackingParams {
  GdnProblem problem;
  int chunk;
  Index* offsets;
  Index* chunk_starts;
};

__global__ void __launch_bounds__(block_threads)
    packing_kernel(const __grid_constant__ PackingParams params) {
  const GdnProblem& problem = params.problem;
  const Index sequences = problem.sizes.sequences;
  const View& given = problem.in.cu_seqlens;
  const auto offset = [&](Index i) { return load_index(given, given.offset(i)); };

  bool good = offset(0) == 0 && offset(sequences) == problem.sizes.tokens;
  for (Index i = threadIdx.x; i < sequences; i += block_threads)
    good = good && offset(i) <= offset(i + 1);
  good = __syncthreads_and(good ? 1 : 0) != 0;

  using Scan = cub::BlockScan<Index, block_threads>;
  __shared__ Scan::TempStorage storage;
  Index chunks_before = 0;
  for (Index base = 0; base <= sequences; base += block_threads) {
    const Index i = base + threadIdx.x;
    const Index length = good && i < sequences ? offset(i + 1) - offset(i) : 0;
    Index start = 0;
    Index total = 0;
    Scan(storage).ExclusiveSum(problem.takes(length) ? ceil_div(length, params.chunk) : 0, start,
                               total);
    if (i <= sequences) {
      params.offsets[i] = good ? offset(i) : 0;
      params.chunk_starts[i] = chunks_before + start;
    }
    chunks_before += total;
    __syncthreads();
  }

  const View& out = problem.out.out;
  for (Index i = threadIdx.x; !good && i < out.size(); i += block_threads) {
    arith::store(out, out.flat_offset(i, 4), arith::quiet_nan());
  }
}

}  // namespace

std::size_t packing_bytes(const GdnProblem& problem) {
  if (!problem.in.cu_seqlens.given()) return 0;
  return 256 * ceil_div(2 * (problem.sizes.sequences + 1) * Index{sizeof(Index)}, 256);
}

const Index* check_packing(const Launcher& launcher, GdnProblem& problem, int chunk,
                           void* scratch) {
  const Index count = problem.sizes.sequences + 1;
  auto* offsets = static_cast<Index*>(scratch);
  launcher.launch(packing_kernel, 1, block_threads, 0, {problem, chunk, offsets, offsets + count});
  problem.in.cu_seqlens = View::contiguous(offsets, DType::int64, {count}, problem.in.q.device);
  return offsets + count;
}

}  // namespace lastbit::cuda
