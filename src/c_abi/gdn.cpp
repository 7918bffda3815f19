#include "lastbit/gdn_backward.hpp"
#include "src/c_abi/common.hpp"
#include "src/c_abi/pool.hpp"

namespace lastbit::c_abi {
namespace {

static_assert(numbered(Profile::fla_0_6_hopper, LASTBIT_PROFILE_FLA_0_6_HOPPER));

GdnInputs inputs_of(const lastbit_gdn_args& args) {
  return {view_of("q", args.q),
          view_of("k", args.k),
          view_of("v", args.v),
          view_of("g", args.g),
          view_of("beta", args.beta),
          view_of("initial_state", args.initial_state),
          view_of("cu_seqlens", args.cu_seqlens),
          view_of("state_indices", args.state_indices),
          view_of("accepted_tokens", args.accepted_tokens),
          pool_of(args)};
}

GdnOptions options_of(const lastbit_gdn_args& args) {
  GdnOptions options{.l2norm = args.l2norm != 0, .profile = static_cast<Profile>(args.profile)};
  set_unless_zero(args.scale, options.scale);
  set_unless_zero(args.chunk_size, options.chunk_size);
  return options;
}

lastbit_gdn_args read_args(std::string_view name, const lastbit_gdn_args* given) {
  return read_struct(name, given, LASTBIT_SIZE_THROUGH(lastbit_gdn_args, chunk_size));
}

void run_gdn(const lastbit_gdn_args* given, const Settings& settings) {
  const auto args = read_args("args", given);
  if (args.rule < 0 || args.rule > LASTBIT_RULE_RECURRENT) {
    fail("rule: got ", args.rule, ", wanted 0 to ", LASTBIT_RULE_RECURRENT);
  }
  const GdnInputs in = inputs_of(args);
  const GdnOutputs out{view_of("out", args.out), view_of("final_state", args.final_state)};
  if (settings.oracle()) {
    oracle::gated_delta_rule(in, out, options_of(args), {settings.precision}, settings.context);
    return report_oracle(args.parity);
  }
  constexpr std::array rules{gated_delta_rule, chunk_gated_delta_rule, recurrent_gated_delta_rule};
  report(rules[args.rule](in, out, options_of(args), settings.context), args.parity);
}

void run_backward(const lastbit_gdn_backward_args* given, const Settings& settings) {
  const auto args =
      read_struct("args", given, LASTBIT_SIZE_THROUGH(lastbit_gdn_backward_args, parity));
  const auto forward = read_args("forward", args.forward);
  const GdnInputs in = inputs_of(forward);
  const GdnOptions options = options_of(forward);
  const GdnOutputs upstream{view_of("grad_out", args.grad_out),
                            view_of("grad_final_state", args.grad_final_state)};
  const GdnGradients out{
      view_of("grad_q", args.grad_q),       view_of("grad_k", args.grad_k),
      view_of("grad_v", args.grad_v),       view_of("grad_g", args.grad_g),
      view_of("grad_beta", args.grad_beta), view_of("grad_initial_state", args.grad_initial_state)};
  if (settings.oracle()) {
    oracle::gated_delta_rule_backward(in, upstream, out, options, {settings.precision},
                                      settings.context);
    return report_oracle(args.parity);
  }
  report(chunk_gated_delta_rule_backward(in, upstream, out, options, settings.context),
         args.parity);
}

}  // namespace
}  // namespace lastbit::c_abi

lastbit_status lastbit_gated_delta_rule(const lastbit_gdn_args* args,
                                        const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_gdn, options, args);
}

lastbit_status lastbit_gated_delta_rule_backward(const lastbit_gdn_backward_args* args,
                                                 const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_backward, options, args);
}
