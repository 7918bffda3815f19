// Cuts a chunked call into segments, and queues the two kernels for each.
#include "kernels/cuda/gdn/fla/chunked.cuh"

namespace lastbit::cuda::fla {
namespace {

/// What the records may take, unless a single chunk of all heads needs more.
constexpr Index record_budget = Index{160} << 20;

}  // namespace

void chunked_gdn(const GdnProblem& problem, const arith::fla::Plan& plan, const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  if (sizes.value_heads == 0) return;
  const GdnInputs& in = problem.in;
  const Index chunk_bytes =
      sizes.value_heads *
      Index(sizes.key_size == tile_size ? sizeof(Record<1>) : sizeof(Record<2>));
  const Cut cut = cut_work(problem, chunk, record_budget / chunk_bytes, 2 * tile_size);
  View carry = View::contiguous(
      nullptr, DType::float32,
      {cut.carry_slots, sizes.value_heads, sizes.key_size, sizes.value_size}, in.q.device);

  Launcher launcher(in.q.device, context);
  const std::size_t offset_bytes = packing_bytes(problem);
  const Index record_bytes = cut.records * chunk_bytes;
  auto* scratch = static_cast<char*>(
      launcher.scratch(offset_bytes + record_bytes + carry.size() * sizeof(float)));
  carry.data = scratch + offset_bytes + record_bytes;
  ChunkedParams params{.problem = problem,
                       .plan = plan,
                       .records = scratch + offset_bytes,
                       .carry = carry,
                       .q_grouped = moves_in_groups(in.q, 8),
                       .k_grouped = moves_in_groups(in.k, 8),
                       .v_grouped = moves_in_groups(in.v, 8),
                       .out_grouped = moves_in_groups(problem.out.out, 8)};
  const Index* chunk_starts =
      offset_bytes > 0 ? check_packing(launcher, params.problem, chunk, scratch) : nullptr;
  cut.for_each_segment(sizes.sequences, chunk_starts, [&](const Segment& segment) {
    params.segment = segment;
    launch_prepare(launcher, params);
    launch_scan(launcher, params);
  });
}

}  // namespace lastbit::cuda::fla
