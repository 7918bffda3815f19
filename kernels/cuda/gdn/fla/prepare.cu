// The first of two kernels. A block builds one record and copies it out. A multiprocessor holds
// three blocks, so that one's arithmetic hides the others' copies.
#include "kernels/cuda/gdn/fla/record_builder.cuh"

namespace lastbit::cuda::fla {
namespace {

template <class T, int tiles>
__global__ void __launch_bounds__(warpgroup_size, stages)
    prepare_kernel(const __grid_constant__ ChunkedParams params) {
  // One block more keeps this kernel from ending before the scan beside it.
  if (blockIdx.x == gridDim.x - 1) return cudaGridDependencySynchronize();
  const Index record = params.heads.quotient(blockIdx.x);
  const Index n = params.segment.sequence_of(record);
  if (n < 0) return;
  const Span span = params.segment.span(n);
  auto& shared = shared_as<Record<tiles>>();
  auto& result = static_cast<Record<tiles>*>(params.records)[blockIdx.x];
  RecordBuilder<T, tiles> builder(params, params.heads.remainder(blockIdx.x));
  builder.start(shared, params.problem.sequence(n), span.first_chunk + record - span.first_record);
  builder.normalise();
  constexpr unsigned ready = offsetof(Record<tiles>, w);
  if (threadIdx.x == 0) start_store(&result, &shared, ready);
  builder.solve();
  __syncthreads();
  if (threadIdx.x != 0) return;
  start_store(&result.w, &shared.w, sizeof(Record<tiles>) - ready);
  wait_for_stores();
}

}  // namespace

void launch_prepare(const Launcher& launcher, const ChunkedParams& params, bool beside_scan) {
  const Index records = params.segment.records() * params.problem.sizes.value_heads;
  with_shape(params.problem, [&]<class T>(T, auto tiles) {
    launcher.launch(prepare_kernel<T, tiles>, records + 1, warpgroup_size, sizeof(Record<tiles>),
                    params, {.overlaps = beside_scan});
  });
}

}  // namespace lastbit::cuda::fla
