// The norms and their oracles.
#include "lastbit/norm.hpp"
#include "oracle_call.hpp"
#include "step.hpp"

namespace lastbit::python {
namespace {

GatedNormInputs gated_inputs_of(Record in) {
  return {in.view("x"), in.view("gate"), in.view("weight")};
}

NormRopeInputs norm_rope_inputs_of(Record in) {
  return {{.q = in.view("q"),
           .k = in.optional_view("k"),
           .cos = in.view("cos"),
           .sin = in.view("sin"),
           .unsqueeze_dim = static_cast<int>(in.integer("unsqueeze_dim"))},
          in.view("q_weight"),
          in.optional_view("k_weight")};
}

NormRopeOptions norm_rope_options_of(Record options) {
  return {.eps = options.number("eps"),
          .one_plus_weight = options.flag("one_plus_weight"),
          .rounding = options.choice<NormRounding>("rounding"),
          .profile = options.choice<Profile>("profile")};
}

py::tuple gated_norm(Record inputs, Record option_fields) {
  const GatedNormInputs in = gated_inputs_of(inputs);
  const GatedNormOptions options = gated_options_of(option_fields);
  const Array out = empty(inputs["x"], shape_of(in.x), in.x.dtype, &in.x);
  Parity parity;
  run_on(in.x.device, inputs["x"], {},
         [&](const Context& context) { parity = gated_rms_norm(in, out.view, options, context); });
  return py::make_tuple(out.object, parity.gap);
}

py::tuple gated_norm_oracle(Record inputs, Record option_fields, Record settings) {
  const GatedNormInputs in = gated_inputs_of(inputs);
  const GatedNormOptions options = gated_options_of(option_fields);
  return single_result(inputs["x"], shape_of(in.x), settings,
                       [&](const View& out, const auto&... rest) {
                         oracle::gated_rms_norm(in, out, options, rest...);
                       });
}

py::tuple norm_and_rotate(Record inputs, Record option_fields) {
  const NormRopeInputs in = norm_rope_inputs_of(inputs);
  const NormRopeOptions options = norm_rope_options_of(option_fields);
  const auto result = [&](const char* name, const View& x) {
    return x.given() ? empty_like(inputs[name], x, x.dtype) : Array{};
  };
  const Array q = result("q", in.rope.q);
  const Array k = result("k", in.rope.k);
  Parity parity;
  run_on(q.view.device, inputs["q"], {}, [&](const Context& context) {
    parity = norm_rope(in, {q.view, k.view}, options, context);
  });
  return py::make_tuple(q.object, k.object, parity.gap);
}

py::tuple norm_rope_oracle(Record inputs, Record option_fields, Record settings) {
  const NormRopeInputs in = norm_rope_inputs_of(inputs);
  const NormRopeOptions options = norm_rope_options_of(option_fields);
  OracleCall call(settings, inputs["q"]);
  RopeOutputs out;
  oracle::Request<RopeOutputs> request{call.precision()};
  call.add(out.q, request.errors.q, shape_of(in.rope.q));
  call.add(out.k, request.errors.k, shape_of(in.rope.k), in.rope.k.given());
  return call.run(
      [&](const Context& context) { oracle::norm_rope(in, out, options, request, context); });
}

}  // namespace

GatedNormOptions gated_options_of(Record options) {
  return {.eps = options.number("eps"),
          .activation = options.choice<Activation>("activation"),
          .rounding = options.choice<NormRounding>("rounding"),
          .profile = options.choice<Profile>("profile")};
}

void bind_norm(py::module_& module) {
  export_choices(module, "activation", names_of(Activation{}));
  export_choices(module, "norm_rounding", names_of(NormRounding{}));
  module.def("gated_rms_norm", &gated_norm);
  module.def("norm_rope", &norm_and_rotate);
  module.def("oracle_gated_rms_norm", &gated_norm_oracle);
  module.def("oracle_norm_rope", &norm_rope_oracle);
}

}  // namespace lastbit::python
