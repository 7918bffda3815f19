// The second of two kernels. A block is one warpgroup, which takes its columns of a state through
// the records. What binds it is how fast one multiprocessor can read them.
#include "kernels/cuda/common/bulk_copy.cuh"
#include "kernels/cuda/gdn/fla/state_columns.cuh"

namespace lastbit::cuda::fla {
namespace {

template <int tiles>
struct ScanShared {
  std::array<Record<tiles>, stages> records;
  /// Of a record up to U, and of the block's own tile of U.
  std::array<std::array<BulkCopy<1>, 2>, stages> copies;
};

template <class T, int tiles>
__global__ void __launch_bounds__(warpgroup_size)
    scan_kernel(const __grid_constant__ ChunkedParams params) {
  cudaTriggerProgrammaticLaunchCompletion();  // the next segment's `prepare` may start
  const HeadWork work(params, blockIdx.x / tiles);
  const auto tile = static_cast<int>(blockIdx.x % tiles);
  if (!work.has_state(params, tile * tile_size, tile_size)) return;

  auto& shared = shared_as<ScanShared<tiles>>();
  const auto chunks = static_cast<int>(work.span.chunks);
  const auto send_for = [&](int c) {
    if (threadIdx.x != 0 || c >= chunks) return;
    const Index number = (work.span.first_record + c) * params.heads.value + work.head;
    const auto& from = static_cast<const Record<tiles>*>(params.records)[number];
    auto& to = shared.records[c % stages];
    auto& [common, own] = shared.copies[c % stages];
    common.start(0, to.gamma.data(), from.gamma.data(), offsetof(Record<tiles>, u) / sizeof(float));
    own.start(0, &to.u[tile], &from.u[tile], 1);
  };
  if (threadIdx.x < 2 * stages) shared.copies[threadIdx.x / 2][threadIdx.x % 2].init();
  __syncthreads();
  for (int c = 0; c < stages; ++c) send_for(c);

  StateColumns<T, tiles> state(params, work, tile);
  state.load();
#pragma unroll 1
  for (int c = 0; c < chunks; ++c) {
    for (auto& copy : shared.copies[c % stages]) copy.wait(c / stages);
    state.step(shared.records[c % stages], work.span.first_chunk + c, [&] {
      __syncthreads();
      send_for(c + stages);
    });
  }
  state.store();
}

}  // namespace

void launch_scan(const Launcher& launcher, const ChunkedParams& params) {
  const Index heads = params.segment.sequences * params.problem.sizes.value_heads;
  with_shape(params.problem, [&]<class T>(T, auto tiles) {
    launcher.launch(scan_kernel<T, tiles>, heads * tiles, warpgroup_size, sizeof(ScanShared<tiles>),
                    params);
  });
}

}  // namespace lastbit::cuda::fla
