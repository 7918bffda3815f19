// A GDN layer's decode step.
#include "lastbit/step.hpp"
#include "step.hpp"

namespace lastbit::python {
namespace {

StepInputs step_inputs_of(Record inputs, Record rule) {
  return {.x = inputs.view("x"),
          .a = inputs.view("a"),
          .b = inputs.view("b"),
          .z = inputs.view("z"),
          .conv_state = writable(inputs["conv_state"], "conv_state").view,
          .state = writable(inputs["state"], "state").view,
          .conv_weight = inputs.view("conv_weight"),
          .a_log = inputs.view("A_log"),
          .dt_bias = inputs.view("dt_bias"),
          .norm_weight = inputs.view("norm_weight"),
          .conv_bias = inputs.optional_view("conv_bias"),
          .state_indices = inputs.optional_view("state_indices"),
          .pool = pool_format_of(rule)};
}

StepOptions step_options_of(Record gates, Record norm, Record rule) {
  return {gate_options_of(gates), gated_options_of(norm), rule.optional_number("scale")};
}

/// Both states are updated in place.
py::tuple decode_step(Record inputs, Record gates, Record norm, Record rule) {
  const StepInputs in = step_inputs_of(inputs, rule);
  const StepOptions options = step_options_of(gates, norm, rule);
  const Array out = empty(inputs["x"], shape_of(in.z), in.x.dtype, &in.x);
  Parity parity;
  run_on(in.x.device, inputs["x"], {},
         [&](const Context& context) { parity = gdn_decode_step(in, out.view, options, context); });
  return py::make_tuple(out.object, parity.gap);
}

}  // namespace

void bind_step(py::module_& module) {
  module.def("gdn_decode_step", &decode_step);
  module.def("step_parity_gap", [](Record inputs, Record gates, Record norm, Record rule) {
    return step_parity(step_inputs_of(inputs, rule), step_options_of(gates, norm, rule)).gap;
  });
}

}  // namespace lastbit::python
