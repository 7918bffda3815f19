#include "lastbit/step.hpp"
#include "src/c_abi/common.hpp"
#include "src/c_abi/pool.hpp"

namespace lastbit::c_abi {
namespace {

void run_step(const lastbit_step_args* given, const Settings& settings) {
  const auto args = read_struct("args", given, LASTBIT_SIZE_THROUGH(lastbit_step_args, profile));
  if (settings.oracle()) {
    fail("oracle_bits: got ", settings.precision, ", wanted 0: only the step's parts have oracles");
  }
  const StepInputs in{.x = view_of("x", args.x),
                      .a = view_of("a", args.a),
                      .b = view_of("b", args.b),
                      .z = view_of("z", args.z),
                      .conv_state = view_of("conv_state", args.conv_state),
                      .state = view_of("state", args.state),
                      .conv_weight = view_of("conv_weight", args.conv_weight),
                      .a_log = view_of("a_log", args.a_log),
                      .dt_bias = view_of("dt_bias", args.dt_bias),
                      .norm_weight = view_of("norm_weight", args.norm_weight),
                      .conv_bias = view_of("conv_bias", args.conv_bias),
                      .state_indices = view_of("state_indices", args.state_indices),
                      .pool = pool_of(args)};
  StepOptions options{.gates = {.softplus = static_cast<Softplus>(args.softplus)},
                      .norm = {.activation = static_cast<Activation>(args.activation),
                               .rounding = args.wide != 0 ? NormRounding::wide : NormRounding::step,
                               .profile = static_cast<Profile>(args.profile)}};
  set_unless_zero(args.lower_bound, options.gates.lower_bound);
  set_unless_zero(args.beta_factor, options.gates.beta_factor);
  set_unless_zero(args.scale, options.scale);
  if (args.eps != nullptr) options.norm.eps = *args.eps;
  report(gdn_decode_step(in, view_of("out", args.out), options, settings.context), args.parity);
}

}  // namespace
}  // namespace lastbit::c_abi

lastbit_status lastbit_gdn_decode_step(const lastbit_step_args* args,
                                       const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_step, options, args);
}
