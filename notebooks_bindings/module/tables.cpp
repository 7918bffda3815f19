// RoPE's tables and their oracles.
#include "lastbit/rope_tables.hpp"
#include "oracle_call.hpp"
#include "rope.hpp"

namespace lastbit::python {
namespace {

RopeConfig config_of(Record source) {
  const auto numbers = [&](const char* name) {
    std::vector<double> values;
    for (const py::handle value : source[name]) values.push_back(float_of(value, name));
    return values;
  };
  RopeConfig config{
      .type = source.choice<RopeType>("rope_type"),
      .width = source.integer("width"),
      .theta = source.number("rope_theta"),
      .factor = source.number("factor"),
      .attention_factor = source.optional_number("attention_factor"),
      .max_position_embeddings = source.integer("max_position_embeddings"),
      .original_max_position_embeddings = source.integer("original_max_position_embeddings"),
      .alpha = source.number("alpha"),
      .beta_fast = source.number("beta_fast"),
      .beta_slow = source.number("beta_slow"),
      .mscale = source.number("mscale"),
      .mscale_all_dim = source.number("mscale_all_dim"),
      .truncate = source.flag("truncate"),
      .short_factor = numbers("short_factor"),
      .long_factor = numbers("long_factor"),
      .low_freq_factor = source.number("low_freq_factor"),
      .high_freq_factor = source.number("high_freq_factor"),
      .turning_pairs = source.integer("turning_pairs"),
      .mrope = source.choice<MRope>("mrope")};
  if (source.has("seq_len")) config.sequence_length = source.integer("seq_len");
  const py::tuple sections = source["mrope_section"];
  for (std::size_t axis = 0; axis < config.mrope_section.size(); ++axis) {
    config.mrope_section[axis] = int_of(sections[axis], "mrope_section");
  }
  return config;
}

RopeAngles angles_of(py::handle positions, py::handle inv_freq) {
  return {view_of(positions, "position_ids"), optional_view_of(inv_freq, "inv_freq")};
}

struct TablesCall {
  TablesCall(Record source, py::handle positions, py::handle inv_freq)
      : config(config_of(source)),
        angles(angles_of(positions, inv_freq)),
        form(source.choice<TableForm>("layout")) {
    // Positions of the wrong rank are refused later; they only must not make a huge table first.
    const auto sizes = shape_of(angles.positions);
    const auto tokens = sizes.last(std::min<std::size_t>(sizes.size(), 2));
    shape.assign(tokens.begin(), tokens.end());
    shape.push_back(rope_table_entries(config, form));
  }

  RopeConfig config;
  RopeAngles angles;
  TableForm form;
  std::vector<std::int64_t> shape;
};

py::tuple tables(Record config, py::handle positions, py::handle inv_freq, py::handle dtype) {
  const TablesCall call(config, positions, inv_freq);
  const Array cos = empty(positions, call.shape, float_dtype_of(dtype));
  const Array sin = empty(positions, call.shape, cos.view.dtype);
  run_on(cos.view.device, positions, {}, [&](const Context& context) {
    rope_tables(call.config, call.angles, {cos.view, sin.view}, call.form, context);
  });
  return py::make_tuple(cos.object, sin.object);
}

py::tuple tables_oracle(Record config, py::handle positions, py::handle inv_freq, Record settings) {
  const TablesCall call(config, positions, inv_freq);
  OracleCall results(settings, positions);
  RopeTables out;
  oracle::Request<RopeTables> request{results.precision()};
  results.add(out.cos, request.errors.cos, call.shape);
  results.add(out.sin, request.errors.sin, call.shape);
  return results.run([&](const Context& context) {
    oracle::rope_tables(call.config, call.angles, out, call.form, request, context);
  });
}

/// The frequencies, as a NumPy array, and the attention factor.
py::tuple frequencies(Record source) {
  const RopeConfig config = config_of(source);
  const std::array shape{rope_table_entries(config, TableForm::pair)};
  const Array out = empty(py::none(), shape, DType::float32);
  return py::make_tuple(out.object, rope_frequencies(config, out.view));
}

py::tuple frequencies_oracle(Record source, Record settings) {
  const RopeConfig config = config_of(source);
  OracleCall results(settings, Py_None);
  View out;
  oracle::Request<View> request{results.precision()};
  results.add(out, request.errors, std::array{rope_table_entries(config, TableForm::pair)});
  return results.run(
      [&](const Context& context) { oracle::rope_frequencies(config, out, request, context); });
}

RopeAngleInputs angle_inputs_of(Record in) {
  return {in.view("q"), in.optional_view("k"), angles_of(in["position_ids"], in["inv_freq"]),
          static_cast<int>(in.integer("unsqueeze_dim"))};
}

py::tuple rotation(Record source, Record inputs, Record recipe_fields, bool backward) {
  const RopeConfig config = config_of(source);
  const RopeAngleInputs in = angle_inputs_of(inputs);
  const RopeRecipe recipe = rope_recipe_of(recipe_fields);
  const Array q = empty_like(inputs["q"], in.q, in.q.dtype);
  const Array k = in.k.given() ? empty_like(inputs["k"], in.k, in.k.dtype) : Array{};
  run_on(in.q.device, inputs["q"], {}, [&](const Context& context) {
    (backward ? rope_positions_backward : rope_positions)(config, in, {q.view, k.view}, recipe,
                                                          context);
  });
  return py::make_tuple(q.object, k.object);
}

py::tuple rotation_oracle(Record source, Record inputs, Record recipe_fields, Record settings) {
  const RopeConfig config = config_of(source);
  const RopeAngleInputs in = angle_inputs_of(inputs);
  const RopeRecipe recipe = rope_recipe_of(recipe_fields);
  OracleCall results(settings, inputs["q"]);
  RopeOutputs out;
  oracle::Request<RopeOutputs> request{results.precision()};
  results.add(out.q, request.errors.q, shape_of(in.q));
  results.add(out.k, request.errors.k, shape_of(in.k), in.k.given());
  return results.run([&](const Context& context) {
    oracle::rope_exact_angles(config, in, out, recipe, request, context);
  });
}

}  // namespace

void bind_tables(py::module_& module) {
  export_choices(module, "rope_type", names_of(RopeType{}));
  export_choices(module, "mrope", names_of(MRope{}));
  export_choices(module, "layout", names_of(TableForm{}));
  module.def("rope_tables", &tables);
  module.def("rope_frequencies", &frequencies);
  module.def("rope_positions", &rotation);
  module.def("oracle_rope_tables", &tables_oracle);
  module.def("oracle_rope_frequencies", &frequencies_oracle);
  module.def("oracle_rope_exact_angles", &rotation_oracle);
}

}  // namespace lastbit::python
