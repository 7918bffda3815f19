#include "lastbit/tri_inverse.hpp"
#include "src/c_abi/common.hpp"

namespace lastbit::c_abi {
namespace {

static_assert(numbered(InverseMethod::fla, LASTBIT_INVERSE_FLA));

void run_inverse(const lastbit_tri_inverse_args* given, const Settings& settings) {
  const auto args =
      read_struct("args", given, LASTBIT_SIZE_THROUGH(lastbit_tri_inverse_args, method));
  const auto method = require_enum<InverseMethod>("method", args.method);
  const View l = view_of("l", args.l);
  const View out = view_of("out", args.out);
  if (settings.oracle()) {
    oracle::tri_inverse(l, out, {settings.precision}, settings.context);
    return report_oracle(args.parity);
  }
  report(tri_inverse(l, out, method, settings.context), args.parity);
}

}  // namespace
}  // namespace lastbit::c_abi

lastbit_status lastbit_tri_inverse(const lastbit_tri_inverse_args* args,
                                   const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_inverse, options, args);
}
