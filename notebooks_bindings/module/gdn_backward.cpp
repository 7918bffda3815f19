// The gradients of the chunked rule.
#include "lastbit/gdn_backward.hpp"

#include "gdn.hpp"

namespace lastbit::python {
namespace {

/// Returns the six gradients, of which the last is None without an initial state, and the gap. With
/// a format for `operands`, they are simulated.
py::tuple run_backward(Record inputs, Record option_fields, py::handle operands) {
  const GdnInputs in = gdn_inputs_of(inputs);
  const GdnOptions options = gdn_options_of(option_fields);
  const GdnSizes sizes = gdn_sizes(in);
  const GdnOutputs upstream{inputs.optional_view("grad_out"),
                            inputs.optional_view("grad_final_state")};
  const py::object like = inputs["q"];
  const auto by_rows = [&](const View& input) {
    return input.given() ? empty(like, shape_of(input), input.dtype, &in.q) : Array{};
  };
  // These lie in memory as eager's do, [B, Hv, T]: torch picks the orders of the sums and products
  // that take them further back by their strides.
  const auto by_heads = [&](const View& input) {
    const std::array shape{sizes.batch, sizes.value_heads, sizes.tokens};
    const Array stored = empty(like, shape, input.dtype, &in.q);
    return writable(stored.object.attr("swapaxes")(1, 2), "a gradient");
  };
  const Array q = by_rows(in.q);
  const Array k = by_rows(in.k);
  const Array v = by_rows(in.v);
  const Array g = by_heads(in.g);
  const Array beta = by_heads(in.beta);
  const Array state = by_rows(in.initial_state);
  const GdnGradients gradients{q.view, k.view, v.view, g.view, beta.view, state.view};
  const auto format = operands.is_none()
                          ? std::nullopt
                          : std::optional(enum_of<simulate::Format>(operands, "operands"));
  Parity parity;
  run_on(in.q.device, like, {}, [&](const Context& context) {
    if (format) {
      simulate::gated_delta_rule_backward(in, upstream, gradients, options, *format, context);
    } else {
      parity = chunk_gated_delta_rule_backward(in, upstream, gradients, options, context);
    }
  });
  return py::make_tuple(
      py::make_tuple(q.object, k.object, v.object, g.object, beta.object, state.object),
      parity.gap);
}

}  // namespace

void bind_gdn_backward(py::module_& module) {
  module.def("chunk_gated_delta_rule_backward", [](Record inputs, Record options) {
    return run_backward(inputs, options, py::none());
  });
  module.def("simulate_gated_delta_rule_backward", &run_backward);
  module.def("gdn_gradient_gap", [](Record inputs, Record options) {
    return gdn_gradient_parity(gdn_inputs_of(inputs), {}, gdn_options_of(options)).gap;
  });
}

}  // namespace lastbit::python
