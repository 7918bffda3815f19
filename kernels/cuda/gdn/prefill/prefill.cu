// Cuts a chunked call into segments, and queues the two kernels for each.
#include "kernels/cuda/gdn/prefill/prefill.cuh"

#include "kernels/cuda/gdn/gdn.hpp"

namespace lastbit::cuda {
namespace {

/// What the records may take, unless a single chunk of all heads needs more. Less costs speed, in
/// launches that leave the GPU half empty.
constexpr Index record_budget = Index{384} << 20;

}  // namespace

void chunked_gdn(const GdnProblem& problem, const arith::GdnPlan& plan, const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  if (sizes.value_heads * sizes.value_size == 0) return;
  const GdnInputs& in = problem.in;
  const Record record = Record::of(sizes);
  ChunkedParams params{.problem = problem,
                       .plan = plan,
                       .record = record,
                       .chunk_floats = sizes.value_heads * record.floats(),
                       .heads_per_key = static_cast<unsigned>(sizes.value_heads / sizes.key_heads),
                       .keys_grouped = moves_in_groups(in.q, 8) && moves_in_groups(in.k, 8),
                       .values_grouped = moves_in_groups(in.v, 8),
                       .out_grouped = moves_in_groups(problem.out.out, 4),
                       .states_grouped = moves_in_groups(in.initial_state, 4) &&
                                         moves_in_groups(problem.out.final_state, 4)};
  const Cut cut = cut_work(problem, plan.chunk,
                           record_budget / Index{sizeof(float)} / params.chunk_floats, widest_scan);

  Launcher launcher(in.q.device, context);
  const std::size_t offset_bytes = packing_bytes(problem);
  const Index record_floats = cut.records * params.chunk_floats;
  const Index carry_floats = cut.carry_slots * sizes.value_heads * params.record.state_floats();
  auto* scratch = static_cast<char*>(
      launcher.scratch(offset_bytes + (record_floats + carry_floats) * sizeof(float)));
  params.records = reinterpret_cast<float*>(scratch + offset_bytes);
  params.carry = params.records + record_floats;
  const Index* chunk_starts =
      offset_bytes > 0 ? check_packing(launcher, params.problem, plan.chunk, scratch) : nullptr;

  cut.for_each_segment(sizes.sequences, chunk_starts, [&](const Segment& segment) {
    params.segment = segment;
    launch_prepare(launcher, params);
    launch_scan(launcher, params);
  });
}

}  // namespace lastbit::cuda
