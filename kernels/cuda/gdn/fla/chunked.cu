// Picks between the fused kernel and the two that take a call segment by segment.
#include "kernels/cuda/gdn/fla/chunked.cuh"

namespace lastbit::cuda::fla {
namespace {

/// What a segment's records may take, unless a single chunk of all heads needs more.
constexpr Index record_budget = Index{110} << 20;

/// The fused kernel takes as long as the longest sequence, at 5.6 us for a chunk on an H100, until
/// the GPU is full. The two kernels take about as long with this many heads over all sequences.
constexpr Index fused_heads = 68;

/// Packed lengths are on the GPU, and one sequence may have nearly all the tokens.
bool is_fused(const GdnProblem& problem) {
  return problem.sizes.batch * problem.sizes.value_heads >= fused_heads;
}

}  // namespace

void chunked_gdn(const GdnProblem& problem, const arith::fla::Plan& plan, const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  if (sizes.value_heads == 0) return;
  const GdnInputs& in = problem.in;
  const Index chunk_bytes =
      sizes.value_heads *
      static_cast<Index>(sizes.key_size == tile_size ? sizeof(Record<1>) : sizeof(Record<2>));
  const bool fused = is_fused(problem);
  const Cut cut = fused ? Cut{} : cut_work(problem, chunk, record_budget / chunk_bytes, tile_size);
  View carry = View::contiguous(
      nullptr, DType::float32,
      {cut.carry_slots, sizes.value_heads, sizes.key_size, sizes.value_size}, in.q.device);

  Launcher launcher(in.q.device, context);
  const std::size_t offset_bytes = packing_bytes(problem);
  const Index segment_bytes = cut.records * chunk_bytes;
  const bool has_segments = cut.chunks_each < cut.chunks || cut.sequences_each < sizes.sequences;
  const Index record_bytes = (has_segments ? 2 : 1) * segment_bytes;  // two segments take turns
  const std::size_t bytes = offset_bytes + record_bytes + carry.size() * sizeof(float);
  auto* scratch = static_cast<char*>(bytes > 0 ? launcher.scratch(bytes) : nullptr);
  carry.data = scratch + offset_bytes + record_bytes;
  ChunkedParams params{.problem = problem,
                       .plan = plan,
                       .heads = Divisor(sizes.value_heads),
                       .heads_per_key = Divisor(sizes.value_heads / sizes.key_heads),
                       .carry = carry,
                       .q_grouped = moves_in_groups(in.q, 8),
                       .k_grouped = moves_in_groups(in.k, 8),
                       .v_grouped = moves_in_groups(in.v, 8),
                       .out_grouped = moves_in_groups(problem.out.out, 8)};
  const Index* chunk_starts =
      offset_bytes > 0 ? check_packing(launcher, params.problem, chunk, scratch) : nullptr;
  if (fused) {
    // One segment, which reaches to the end of any sequence.
    params.segment = {.sequences = sizes.sequences, .chunks = ceil_div(sizes.tokens, chunk)};
    return launch_fused(launcher, params);
  }
  Index number = 0;
  cut.for_each_segment(sizes.sequences, chunk_starts, [&](const Segment& segment) {
    params.segment = segment;
    params.records = scratch + offset_bytes + number % 2 * segment_bytes;
    launch_prepare(launcher, params, number++ > 0);
    launch_scan(launcher, params);
  });
}

}  // namespace lastbit::cuda::fla
