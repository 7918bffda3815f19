// The whole rule in one kernel, for calls with enough heads to fill the GPU. A block takes one head
// of one sequence, and its records never leave shared memory. Its two warpgroups build the records
// of two chunks side by side, and then each takes its columns of the state through both:
//
//     warpgroup 0:   build 0 | step 0 | step 1 | build 2 | step 2 | step 3 | ...
//     warpgroup 1:   build 1 | step 0 | step 1 | build 3 | step 2 | step 3 | ...
//
// Chunk c has stage c % 3, so its inputs are on their way from step c - 2 on.
#include "kernels/cuda/gdn/fla/record_builder.cuh"
#include "kernels/cuda/gdn/fla/state_columns.cuh"

namespace lastbit::cuda::fla {
namespace {

constexpr int warpgroups = 2;
static_assert(stages == warpgroups + 1);

template <int tiles>
using Records = std::array<Record<tiles>, stages>;

template <class T, int tiles>
__global__ void __launch_bounds__(warpgroups* warpgroup_size)
    fused_kernel(const __grid_constant__ ChunkedParams params) {
  const HeadWork work(params, blockIdx.x);
  if (!work.has_state(params, 0, tiles * tile_size)) return;

  auto& records = shared_as<Records<tiles>>();
  const auto chunks = static_cast<int>(ceil_div(work.sequence.length, chunk));
  const int warpgroup = uniform_warp_index() / 4;
  const bool has_columns = tiles == warpgroups || warpgroup < tiles;
  RecordBuilder<T, tiles> builder(params, work.head);
  StateColumns<T, tiles> state(params, work, warpgroup % tiles);
  state.load();
#pragma unroll 1
  for (int c = -warpgroups; c < chunks; ++c) {
    const int turn = c & 1;
    if (c >= 0 && turn == 0 && c + warpgroup < chunks) {
      builder.normalise();
      builder.solve();
    }
    __syncthreads();
    if (const int next = c + warpgroups; turn == warpgroup && next < chunks) {
      builder.start(records[next % stages], work.sequence, next);
    }
    if (c >= 0 && has_columns) state.step(records[c % stages], c, [] {});
  }
  if (has_columns) state.store();
}

}  // namespace

void launch_fused(const Launcher& launcher, const ChunkedParams& params) {
  const Index heads = params.segment.sequences * params.problem.sizes.value_heads;
  with_shape(params.problem, [&]<class T>(T, auto tiles) {
    launcher.launch(fused_kernel<T, tiles>, heads, warpgroups * warpgroup_size,
                    sizeof(Records<tiles>), params);
  });
}

}  // namespace lastbit::cuda::fla
