#include "src/conv/arguments.hpp"

namespace lastbit {

ConvProblem conv_problem(const ConvInputs& in, const ConvOutputs& out, Floats floats) {
  require_given({{"x", in.x}, {"weight", in.weight}, {"out", out.out}});
  const Arguments all{{"x", in.x},         {"weight", in.weight}, {"bias", in.bias},
                      {"state", in.state}, {"out", out.out},      {"the new state", out.state}};
  require_well_formed(all);
  require_floats(all, floats);
  require_one_device(all);
  require_dtype({"bias", in.bias}, in.weight.dtype, "weight's dtype");
  require_ndim({"x", in.x}, 3, "[B, C, T]");
  require_ndim({"weight", in.weight}, 2, "[C, W]");

  const Index channels = in.x.shape[1];
  const Index width = in.weight.shape[1];
  require_shape({"weight", in.weight}, {channels, width}, "C, W");
  if (width < 1 || width > max_conv_width) {
    fail("weight: got a width of ", width, ", wanted 1 to ", max_conv_width);
  }
  require_shape({"bias", in.bias}, {channels}, "C");
  require_shape({"out", out.out}, shape_of(in.x), "x's shape");
  for (const Argument& state : Arguments{{"state", in.state}, {"the new state", out.state}}) {
    if (!state.view.given()) continue;
    require_ndim(state, 3, "[B, C, L]");
    const Index kept = (in.state.given() ? in.state : out.state).shape[2];
    require_shape(state, {in.x.shape[0], channels, kept}, "B, C, L");
    if (kept < width - 1 || kept > max_conv_width) {
      fail(state.name, ": got ", kept, " past inputs, wanted ", width - 1, " to ", max_conv_width);
    }
  }
  require_disjoint({{"out", out.out}, {"the new state", out.state}},
                   {{"x", in.x},
                    {"weight", in.weight},
                    {"bias", in.bias},
                    {"state", unless_in_place(in.state, out.state)}});
  return {in, out};
}

}  // namespace lastbit
