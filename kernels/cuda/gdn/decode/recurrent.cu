// Picks the kernel for a recurrent call.
#include "kernels/cuda/gdn/decode/recurrent.cuh"

#include "kernels/cuda/gdn/gdn.hpp"

namespace lastbit::cuda {
namespace {

/// From this mean length on, the kernel for long sequences is the faster one.
constexpr Index long_from = 8;

bool suits_long_kernel(const GdnProblem& problem) {
  const GdnInputs& in = problem.in;
  const GdnSizes& sizes = problem.sizes;
  return sizes.batch * sizes.tokens >= long_from * sizes.sequences &&
         problem.lengths == Lengths::all && !has_channel_gates(in) && !stores_each_token(in) &&
         in.q.dtype == in.k.dtype && in.k.dtype == in.v.dtype;
}

}  // namespace

RecurrentParams recurrent_params(const GdnProblem& problem, const arith::GdnPlan& plan) {
  const GdnInputs& in = problem.in;
  const GdnSizes& sizes = problem.sizes;
  return {.key_size = static_cast<int>(sizes.key_size),
          .value_size = static_cast<int>(sizes.value_size),
          .value_heads = Divisor(sizes.value_heads),
          .heads_per_key = Divisor(sizes.value_heads / sizes.key_heads),
          .blocks_per_head = Divisor(),
          .scale = plan.scale,
          .tokens = sizes.tokens,
          .l2norm = problem.l2norm,
          .channel_gates = has_channel_gates(in),
          .stores_each_token = stores_each_token(in),
          .plain = !in.cu_seqlens.given() && !in.state_indices.given(),
          .along_k = {CompactView::of(in.q), CompactView::of(in.k), CompactView::of(in.g)},
          .v = CompactView::of(in.v),
          .beta = CompactView::of(in.beta),
          .out = CompactView::of(problem.out.out),
          .initial_state = CompactView::of(in.initial_state),
          .final_state = CompactView::of(problem.out.final_state),
          .problem = problem,
          .plan = plan};
}

void recurrent_gdn(const GdnProblem& given, const arith::GdnPlan& plan, const Context& context) {
  if (given.sizes.value_heads * given.sizes.value_size == 0) return;
  Launcher launcher(given.in.q.device, context);
  RecurrentParams params = recurrent_params(given, plan);
  if (const std::size_t bytes = packing_bytes(given); bytes > 0) {
    check_packing(launcher, params.problem, plan.chunk, launcher.scratch(bytes));
  }
  (suits_long_kernel(given) ? launch_long_sequence : launch_decode)(launcher, params);
}

}  // namespace lastbit::cuda
