#include "lastbit/norm.hpp"
#include "src/c_abi/common.hpp"

namespace lastbit::c_abi {
namespace {

static_assert(numbered(Activation::sigmoid, LASTBIT_ACTIVATION_SIGMOID));

void run_gated_norm(const lastbit_gated_norm_args* given, const Settings& settings) {
  const auto args =
      read_struct("args", given, LASTBIT_SIZE_THROUGH(lastbit_gated_norm_args, profile));
  const GatedNormInputs in{view_of("x", args.x), view_of("gate", args.gate),
                           view_of("weight", args.weight)};
  const View out = view_of("out", args.out);
  GatedNormOptions options{.activation = static_cast<Activation>(args.activation),
                           .rounding = args.wide != 0 ? NormRounding::wide : NormRounding::step,
                           .profile = require_enum<Profile>("profile", args.profile)};
  if (args.eps != nullptr) options.eps = *args.eps;
  if (!settings.oracle())
    return report(gated_rms_norm(in, out, options, settings.context), args.parity);
  oracle::gated_rms_norm(in, out, options, {settings.precision}, settings.context);
  report_oracle(args.parity);
}

void run_norm_rope(const lastbit_norm_rope_args* given, const Settings& settings) {
  const auto args =
      read_struct("args", given, LASTBIT_SIZE_THROUGH(lastbit_norm_rope_args, profile));
  const NormRopeInputs in{{.q = view_of("q", args.q),
                           .k = view_of("k", args.k),
                           .cos = view_of("cos", args.cos),
                           .sin = view_of("sin", args.sin),
                           .unsqueeze_dim = args.unsqueeze_dim},
                          view_of("q_weight", args.q_weight),
                          view_of("k_weight", args.k_weight)};
  const RopeOutputs out{view_of("q_out", args.q_out), view_of("k_out", args.k_out)};
  NormRopeOptions options{.one_plus_weight = args.plain_weight == 0,
                          .rounding = args.step != 0 ? NormRounding::step : NormRounding::wide,
                          .profile = static_cast<Profile>(args.profile)};
  if (args.eps != nullptr) options.eps = *args.eps;
  if (!settings.oracle()) return report(norm_rope(in, out, options, settings.context), args.parity);
  oracle::norm_rope(in, out, options, {settings.precision}, settings.context);
  report_oracle(args.parity);
}

}  // namespace
}  // namespace lastbit::c_abi

lastbit_status lastbit_gated_rms_norm(const lastbit_gated_norm_args* args,
                                      const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_gated_norm, options, args);
}

lastbit_status lastbit_norm_rope(const lastbit_norm_rope_args* args,
                                 const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_norm_rope, options, args);
}
