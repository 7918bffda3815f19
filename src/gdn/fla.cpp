// The profile fla-0.6-hopper: its envelope, and its way to the twins and kernels.
#include "kernels/cpu/gdn/fla/fla.hpp"

#include "kernels/cuda/gdn/fla/fla.hpp"
#include "src/common/checks.hpp"
#include "src/common/on_gpu.hpp"
#include "src/gdn/profiles.hpp"

namespace lastbit {

std::string_view fla_gap(Rule rule, const GdnInputs& in, const GdnOptions& options,
                         const GdnSizes& sizes) {
  const DType dtype = in.q.dtype;
  if (dtype == DType::float32 || in.k.dtype != dtype || in.v.dtype != dtype) {
    return "FLA's bits are covered only for q, k and v that are all BF16 or all FP16";
  }
  if (sizes.key_size != sizes.value_size || (sizes.key_size != 64 && sizes.key_size != 128)) {
    return "FLA's bits are covered only at K = V = 64 and K = V = 128";
  }
  if (has_channel_gates(in)) return "FLA's bits are not covered for a gate on each channel";
  if (rule == Rule::recurrent) {
    if (in.initial_state.given() && in.initial_state.dtype != DType::float32) {
      return "FLA's recurrent rule sums a 16-bit initial state in another order";
    }
    return {};
  }
  if (in.beta.dtype != dtype && in.beta.dtype != DType::float32) {
    return "FLA's bits are covered only for a beta in FP32 or in q's dtype";
  }
  return options.chunk_size == arith::fla::chunk ? "" : "chunk sizes other than 64 are not covered";
}

void run_fla_pipeline(Rule rule, const GdnProblem& problem, const GdnOptions& options,
                      const Context& context) {
  if (!fla_gap(rule, problem.in, options, problem.sizes).empty()) {
    return run_eager_pipeline(rule, problem, options, context);
  }
  const auto plan =
      arith::fla::Plan::of(problem, plan_for(options, problem, arith::fla::chunk).scale);
  const bool chunked = rule == Rule::chunked;
  const int device = problem.in.q.device;
  if (device == cpu_device) {
    return (chunked ? cpu::fla::chunked_gdn : cpu::fla::recurrent_gdn)(problem, plan, context);
  }
  on_gpu([&](auto) {
    if (!cuda::is_hopper(device)) {
      fail("profile: got ", name_of(options.profile),
           ", whose kernels need a Hopper GPU (H100, H200), wanted arrays on one or on the CPU");
    }
    (chunked ? cuda::fla::chunked_gdn : cuda::fla::recurrent_gdn)(problem, plan, context);
  });
}

}  // namespace lastbit
