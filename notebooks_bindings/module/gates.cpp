// The gates and their oracle.
#include "lastbit/gates.hpp"
#include "oracle_call.hpp"
#include "step.hpp"

namespace lastbit::python {
namespace {

GateInputs gate_inputs_of(Record in) {
  return {in.view("a"), in.view("b"), in.view("A_log"), in.view("dt_bias")};
}

py::tuple gates(Record inputs, Record option_fields) {
  const GateInputs in = gate_inputs_of(inputs);
  const GateOptions options = gate_options_of(option_fields);
  const Array g = empty(inputs["a"], shape_of(in.a), DType::float32, &in.a);
  const Array beta = empty(inputs["b"], shape_of(in.b), in.b.dtype, &in.b);
  Parity parity;
  run_on(in.a.device, inputs["a"], {}, [&](const Context& context) {
    parity = gdn_gates(in, {g.view, beta.view}, options, context);
  });
  return py::make_tuple(g.object, beta.object, parity.gap);
}

py::tuple gates_oracle(Record inputs, Record option_fields, Record settings) {
  const GateInputs in = gate_inputs_of(inputs);
  const GateOptions options = gate_options_of(option_fields);
  OracleCall call(settings, inputs["a"]);
  GateOutputs out;
  oracle::Request<GateOutputs> request{call.precision()};
  call.add(out.g, request.errors.g, shape_of(in.a));
  call.add(out.beta, request.errors.beta, shape_of(in.b));
  return call.run(
      [&](const Context& context) { oracle::gdn_gates(in, out, options, request, context); });
}

}  // namespace

GateOptions gate_options_of(Record options) {
  return {.softplus = options.choice<Softplus>("softplus"),
          .lower_bound = options.optional_number("lower_bound"),
          .beta_factor = options.number("beta_factor")};
}

void bind_gates(py::module_& module) {
  export_choices(module, "softplus", names_of(Softplus{}));
  module.def("gdn_gates", &gates);
  module.def("oracle_gdn_gates", &gates_oracle);
}

}  // namespace lastbit::python
