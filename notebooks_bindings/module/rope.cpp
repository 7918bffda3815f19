// RoPE and its oracles. Each function allocates its results and returns them.
#include "rope.hpp"
#include "oracle_call.hpp"

namespace lastbit::python {
namespace {

RopeInputs rope_inputs_of(Record in) {
  return {
      in.view("q"),   in.optional_view("k"),         in.view("cos"),
      in.view("sin"), in.optional_view("positions"), static_cast<int>(in.integer("unsqueeze_dim"))};
}

/// `k` may be None.
Array rope_result(py::handle x, const View& view, const char* name, DType dtype, bool in_place) {
  if (x.is_none()) return {};
  return in_place ? writable(x, name) : empty_like(x, view, dtype);
}

py::tuple rope_forward(Record inputs, Record recipe_fields, py::handle inplace) {
  const RopeInputs in = rope_inputs_of(inputs);
  const RopeRecipe recipe = rope_recipe_of(recipe_fields);
  const bool in_place = flag_of(inplace, "inplace");
  const auto result = [&](py::handle x, const View& view, const char* name) {
    return rope_result(x, view, name, rope_result_dtype(view.dtype, in.cos.dtype, recipe),
                       in_place);
  };
  const Array q = result(inputs["q"], in.q, "q");
  const Array k = result(inputs["k"], in.k, "k");
  run_on(in.q.device, inputs["q"], {},
         [&](const Context& context) { rope(in, {q.view, k.view}, recipe, context); });
  return py::make_tuple(q.object, k.object);
}

py::tuple rope_gradients(Record grads, Record recipe_fields, const py::tuple& dtypes) {
  const RopeInputs in = rope_inputs_of(grads);
  const RopeRecipe recipe = rope_recipe_of(recipe_fields);
  const Array q = rope_result(grads["q"], in.q, "q", float_dtype_or(dtypes[0], in.q.dtype), false);
  const Array k = rope_result(grads["k"], in.k, "k", float_dtype_or(dtypes[1], in.k.dtype), false);
  run_on(in.q.device, grads["q"], {},
         [&](const Context& context) { rope_backward(in, {q.view, k.view}, recipe, context); });
  return py::make_tuple(q.object, k.object);
}

/// Either pass, into arrays whose strides the caller has chosen.
void rope_into(Record inputs, Record recipe_fields, bool backward, const py::tuple& results) {
  const RopeInputs in = rope_inputs_of(inputs);
  const RopeRecipe recipe = rope_recipe_of(recipe_fields);
  const RopeOutputs out{writable(results[0], "q's output").view,
                        results[1].is_none() ? View{} : writable(results[1], "k's output").view};
  run_on(in.q.device, inputs["q"], {}, [&](const Context& context) {
    (backward ? rope_backward : rope)(in, out, recipe, context);
  });
}

py::tuple rope_oracle(Record inputs, Record recipe_fields, bool backward, Record settings) {
  const RopeInputs in = rope_inputs_of(inputs);
  const RopeRecipe recipe = rope_recipe_of(recipe_fields);
  OracleCall call(settings, inputs["q"]);
  RopeOutputs out;
  oracle::Request<RopeOutputs> request{call.precision()};
  call.add(out.q, request.errors.q, shape_of(in.q));
  call.add(out.k, request.errors.k, shape_of(in.k), in.k.given());
  return call.run([&](const Context& context) {
    (backward ? oracle::rope_backward : oracle::rope)(in, out, recipe, request, context);
  });
}

}  // namespace

RopeRecipe rope_recipe_of(Record recipe) {
  const auto rounding = recipe.choice<Rounding>("rounding");
  return {.pairing = recipe.choice<Pairing>("pairing"),
          .rounding = rounding,
          .table = recipe.choice<TableLayout>("table"),
          .slice = recipe.choice<Slice>("rotated"),
          .round_tables = recipe.flag("round_tables"),
          .negate_sin = recipe.flag("negate_sin"),
          .backward = recipe.has("backward") ? recipe.choice<Rounding>("backward") : rounding,
          .grad_zeros = recipe.choice<GradZeros>("grad_zeros")};
}

void bind_rope(py::module_& module) {
  export_choices(module, "pairing", names_of(Pairing{}));
  export_choices(module, "rounding", names_of(Rounding{}));
  export_choices(module, "table", names_of(TableLayout{}));
  export_choices(module, "rotated", names_of(Slice{}));
  export_choices(module, "grad_zeros", names_of(GradZeros{}));
  module.def("rope", &rope_forward);
  module.def("rope_into", &rope_into);
  module.def("rope_backward", &rope_gradients);
  module.def("oracle_rope", &rope_oracle);
}

}  // namespace lastbit::python
