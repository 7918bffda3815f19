#include "src/conv/arguments.hpp"

#include "src/common/sequences.hpp"

namespace lastbit {

ConvProblem conv_problem(const ConvInputs& in, const ConvOutputs& out, Floats floats) {
  require_given({{"x", in.x}, {"weight", in.weight}, {"out", out.out}});
  const Arguments all{{"x", in.x},         {"weight", in.weight}, {"bias", in.bias},
                      {"state", in.state}, {"out", out.out},      {"the new state", out.state}};
  require_well_formed(all);
  require_floats(all, floats);
  require_one_device(all);
  const Arguments indices{{"cu_seqlens", in.cu_seqlens}, {"state_indices", in.state_indices}};
  require_well_formed(indices);
  require_integers(indices);
  require_one_device(
      {{"x", in.x}, {"cu_seqlens", in.cu_seqlens}, {"state_indices", in.state_indices}});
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
  const Index sequences = count_sequences({"x", in.x}, in.cu_seqlens);
  const bool pooled = in.state_indices.given();
  require_shape({"state_indices", in.state_indices}, {sequences}, "one for each sequence");
  if (pooled && !(in.state.given() && same_view(in.state, out.state))) {
    fail("state: got no pool to update in place, wanted the one that state_indices points into");
  }
  for (const Argument& state : Arguments{{"state", in.state}, {"the new state", out.state}}) {
    if (!state.view.given()) continue;
    require_ndim(state, 3, "[N, C, L]");
    const Index kept = (in.state.given() ? in.state : out.state).shape[2];
    require_shape(state, {pooled ? in.state.shape[0] : sequences, channels, kept}, "N, C, L");
    if (kept < width - 1 || kept > max_conv_width) {
      fail(state.name, ": got ", kept, " past inputs, wanted ", width - 1, " to ", max_conv_width);
    }
  }
  require_disjoint({{"out", out.out}, {"the new state", out.state}},
                   {{"x", in.x},
                    {"weight", in.weight},
                    {"bias", in.bias},
                    {"state", unless_in_place(in.state, out.state)},
                    {"cu_seqlens", in.cu_seqlens},
                    {"state_indices", in.state_indices}});
  if (in.x.device == cpu_device) {
    if (in.cu_seqlens.given()) check_offsets(in.cu_seqlens, "x", in.x.shape[2]);
    if (pooled) check_slots(in.state_indices, in.state.shape[0], in.padding_slot);
  }
  return {in, out, sequences};
}

}  // namespace lastbit
