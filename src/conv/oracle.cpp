#include "oracle/conv/conv.hpp"
#include "src/common/oracle_checks.hpp"
#include "src/conv/arguments.hpp"

namespace lastbit::oracle {

void causal_conv1d(const ConvInputs& in, const View& out, const Request<View>& request,
                   const Context& context) {
  Call call(context);
  if (in.state_indices.given()) fail("state_indices: got an array, wanted none for the oracle");
  const ConvProblem problem = conv_problem(in, {out}, Floats::up_to_64);
  check_output(out, shape_of(in.x), request,
               {{"x", in.x}, {"weight", in.weight}, {"bias", in.bias}, {"state", in.state}});
  call.protect({out, request.errors});
  evaluate_conv(problem, {out, request.errors}, request.precision, context);
}

}  // namespace lastbit::oracle
