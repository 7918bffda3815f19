// The convolution and its oracle.
#include "lastbit/conv.hpp"
#include "oracle_call.hpp"

namespace lastbit::python {
namespace {

ConvInputs conv_inputs_of(Record in) {
  const bool silu = in.has("activation");
  if (silu) choice_of(in["activation"], "activation", name_table("silu", "swish"));
  return {in.view("x"),
          in.view("weight"),
          in.optional_view("bias"),
          in.optional_view("state"),
          silu,
          in.optional_view("cu_seqlens"),
          in.optional_view("state_indices"),
          in.integer("padding_slot")};
}

/// The state, if there is one, is updated in place.
py::tuple convolve(Record inputs) {
  const ConvInputs in = conv_inputs_of(inputs);
  const Array state = in.state.given() ? writable(inputs["state"], "state") : Array{};
  const Array out = empty_like(inputs["x"], in.x, in.x.dtype);
  Parity parity;
  run_on(in.x.device, inputs["x"], {}, [&](const Context& context) {
    parity = causal_conv1d(in, {out.view, state.view}, context);
  });
  return py::make_tuple(out.object, parity.gap);
}

}  // namespace

void bind_conv(py::module_& module) {
  module.def("causal_conv1d", &convolve);
  module.def("conv_parity_gap",
             [](Record inputs) { return conv_parity(conv_inputs_of(inputs)).gap; });
  module.def("oracle_causal_conv1d", [](Record inputs, Record settings) {
    const ConvInputs in = conv_inputs_of(inputs);
    return single_result(inputs["x"], shape_of(in.x), settings,
                         [&](const auto&... rest) { oracle::causal_conv1d(in, rest...); });
  });
}

}  // namespace lastbit::python
