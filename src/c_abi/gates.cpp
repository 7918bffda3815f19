#include "lastbit/gates.hpp"
#include "src/c_abi/common.hpp"

namespace lastbit::c_abi {
namespace {

static_assert(numbered(Softplus::log, LASTBIT_SOFTPLUS_LOG));

void run_gates(const lastbit_gates_args* given, const Settings& settings) {
  const auto args = read_struct("args", given, LASTBIT_SIZE_THROUGH(lastbit_gates_args, softplus));
  const GateInputs in{view_of("a", args.a), view_of("b", args.b), view_of("a_log", args.a_log),
                      view_of("dt_bias", args.dt_bias)};
  const GateOutputs out{view_of("g_out", args.g_out), view_of("beta_out", args.beta_out)};
  GateOptions options{.softplus = require_enum<Softplus>("softplus", args.softplus)};
  set_unless_zero(args.lower_bound, options.lower_bound);
  set_unless_zero(args.beta_factor, options.beta_factor);
  if (!settings.oracle()) return report(gdn_gates(in, out, options, settings.context), args.parity);
  oracle::gdn_gates(in, out, options, {settings.precision}, settings.context);
  report_oracle(args.parity);
}

}  // namespace
}  // namespace lastbit::c_abi

lastbit_status lastbit_gdn_gates(const lastbit_gates_args* args, const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_gates, options, args);
}
