#include "lastbit/conv.hpp"
#include "src/c_abi/common.hpp"

namespace lastbit::c_abi {
namespace {

void run_conv(const lastbit_conv_args* given, const Settings& settings) {
  const auto args = read_struct("args", given, LASTBIT_SIZE_THROUGH(lastbit_conv_args, no_silu));
  const ConvInputs in{view_of("x", args.x),
                      view_of("weight", args.weight),
                      view_of("bias", args.bias),
                      view_of("state", args.state),
                      args.no_silu == 0,
                      view_of("cu_seqlens", args.cu_seqlens),
                      view_of("state_indices", args.state_indices),
                      args.padding_slot == nullptr ? -1 : *args.padding_slot};
  const ConvOutputs out{view_of("out", args.out), view_of("state_out", args.state_out)};
  if (!settings.oracle()) return report(causal_conv1d(in, out, settings.context), args.parity);
  if (out.state.given()) {
    fail("state_out: got an array, wanted none for the oracle: the state is a copy of inputs");
  }
  oracle::causal_conv1d(in, out.out, {settings.precision}, settings.context);
  report_oracle(args.parity);
}

}  // namespace
}  // namespace lastbit::c_abi

lastbit_status lastbit_causal_conv1d(const lastbit_conv_args* args,
                                     const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_conv, options, args);
}
