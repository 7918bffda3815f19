// Cuts a chunked call into segments, and queues the two kernels for each.
#include "kernels/cuda/gdn/prefill/prefill.cuh"

#include "kernels/cuda/gdn/gdn.hpp"

namespace lastbit::cuda {
namespace {

/// What the records may take, unless a single chunk of all heads needs more. Less costs speed, in
/// launches that leave the GPU half empty.
constexpr Index record_budget = Index{384} << 20;

/// The size of the even pieces, `most` at most, that `count` splits into.
Index even_piece(Index count, Index most) {
  return count == 0 ? 1 : ceil_div(count, ceil_div(count, std::max<Index>(most, 1)));
}

/// How a call is cut into segments.
struct Cut {
  Index chunks;          ///< of a sequence, or of all packed sequences together
  Index sequences_each;  ///< in a segment, at most
  Index chunks_each;
  Index records;  ///< of each head, in a segment
  Index carry_slots;
};

Cut cut_work(const GdnProblem& problem, int chunk, Index most_records) {
  const GdnSizes& sizes = problem.sizes;
  if (problem.in.cu_seqlens.given()) {
    // The lengths are on the GPU; each sequence can add at most one partial chunk.
    const Index chunks = std::min(sizes.tokens, sizes.tokens / chunk + sizes.sequences);
    const Index each = even_piece(chunks, most_records);
    return {chunks, sizes.sequences, each, each, each < chunks ? 2 : 0};
  }
  // Moving a state between segments costs time, so a segment cuts its sequences short only to hold
  // enough of them for `scan`'s widest blocks to fill the GPU.
  const Index chunks = ceil_div(sizes.tokens, chunk);
  const Index filling = multiprocessor_count(problem.in.q.device) /
                        (sizes.value_heads * ceil_div(sizes.value_size, widest_scan));
  const Index wanted = std::max(filling, most_records / std::max<Index>(chunks, 1));
  const Index sequences = std::max<Index>(std::min({wanted, sizes.sequences, most_records}), 1);
  const Index each = even_piece(chunks, most_records / sequences);
  return {chunks, sequences, each, sequences * each, each < chunks ? sequences : 0};
}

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
  const Cut cut =
      cut_work(problem, plan.chunk, record_budget / Index{sizeof(float)} / params.chunk_floats);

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

  for (Index n = 0; n < sizes.sequences; n += cut.sequences_each) {
    // With no tokens, one empty segment still turns initial states into final ones.
    for (Index c = 0; c < std::max<Index>(cut.chunks, 1); c += cut.chunks_each) {
      params.segment = {n,
                        std::min(cut.sequences_each, sizes.sequences - n),
                        c,
                        std::min(cut.chunks_each, cut.chunks - c),
                        chunk_starts,
                        c / cut.chunks_each % 2};
      launch_prepare(launcher, params);
      launch_scan(launcher, params);
    }
  }
}

}  // namespace lastbit::cuda
