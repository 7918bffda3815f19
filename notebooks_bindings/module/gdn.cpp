// The gated delta rule, its oracles and its simulation. Each function allocates its results and
// returns them.
#include "gdn.hpp"
#include "lastbit/simulate.hpp"
#include "oracle_call.hpp"

namespace lastbit::python {
namespace {

using GdnFunction = Parity (*)(const GdnInputs&, const GdnOutputs&, const GdnOptions&,
                               const Context&);

/// Returns the output, the final state or None, and the parity gap.
template <GdnFunction rule>
py::tuple run_gdn(Record inputs, Record option_fields, py::handle output_final_state,
                  py::handle inplace_state) {
  GdnInputs in = gdn_inputs_of(inputs);
  in.pool = pool_format_of(option_fields);
  const GdnOptions options = gdn_options_of(option_fields);
  const GdnSizes sizes = gdn_sizes(in);
  Array state;
  if (flag_of(inplace_state, "inplace_state")) {
    state = writable(inputs["initial_state"], "initial_state");
    if (state.view.dtype != in.pool.dtype) {
      throw TypeError("initial_state: got " + std::string(name_of(state.view.dtype)) + ", wanted " +
                      std::string(name_of(in.pool.dtype)) +
                      " with inplace_state=True, or a state_dtype that declares it");
    }
  } else if (in.state_indices.given()) {
    throw ValueError("inplace_state: got False, wanted True with state_indices");
  } else if (flag_of(output_final_state, "output_final_state")) {
    state = empty(inputs["q"], state_shape(sizes), DType::float32, &in.q);
  }
  const Array out = empty(inputs["q"], shape_of(in.v), in.q.dtype, &in.q);
  Parity parity;
  run_on(in.q.device, inputs["q"], {}, [&](const Context& context) {
    parity = rule(in, {out.view, state.view}, options, context);
  });
  return py::make_tuple(out.object, state.object, parity.gap);
}

/// Without a rule, as `gated_delta_rule` picks.
std::string_view gdn_gap(py::handle rule, Record inputs, Record option_fields) {
  GdnInputs in = gdn_inputs_of(inputs);
  in.pool = pool_format_of(option_fields);
  const GdnOptions options = gdn_options_of(option_fields);
  if (rule.is_none()) return gated_delta_rule_parity(in, options).gap;
  return gdn_parity(enum_of<Rule>(rule, "rule"), in, options).gap;
}

py::tuple gdn_oracle(Record inputs, Record option_fields, py::handle output_final_state,
                     Record settings) {
  const GdnInputs in = gdn_inputs_of(inputs);
  const GdnOptions options = gdn_options_of(option_fields);
  const GdnSizes sizes = gdn_sizes(in);
  OracleCall call(settings, inputs["q"]);
  GdnOutputs out;
  oracle::Request<GdnOutputs> request{call.precision()};
  call.add(out.out, request.errors.out, shape_of(in.v));
  call.add(out.final_state, request.errors.final_state, state_shape(sizes),
           flag_of(output_final_state, "output_final_state"));
  return call.run([&](const Context& context) {
    oracle::gated_delta_rule(in, out, options, request, context);
  });
}

py::tuple gdn_gradients(Record inputs, Record option_fields, py::handle grad_out,
                        py::handle grad_final_state, Record settings) {
  const GdnInputs in = gdn_inputs_of(inputs);
  const GdnOptions options = gdn_options_of(option_fields);
  const GdnSizes sizes = gdn_sizes(in);
  const GdnOutputs upstream{view_of(grad_out, "grad_out"),
                            optional_view_of(grad_final_state, "grad_final_state")};
  OracleCall call(settings, inputs["q"]);
  oracle::GdnGradients out;
  oracle::Request<oracle::GdnGradients> request{call.precision()};
  call.add(out.q, request.errors.q, shape_of(in.q));
  call.add(out.k, request.errors.k, shape_of(in.k));
  call.add(out.v, request.errors.v, shape_of(in.v));
  call.add(out.g, request.errors.g, shape_of(in.g));
  call.add(out.beta, request.errors.beta, shape_of(in.beta));
  call.add(out.initial_state, request.errors.initial_state, state_shape(sizes));
  return call.run([&](const Context& context) {
    oracle::gated_delta_rule_backward(in, upstream, out, options, request, context);
  });
}

/// Allocates every stage, and returns them by name.
py::dict allocate_stages(py::handle like, const GdnInputs& inputs, std::int64_t chunk_size,
                         DType dtype, simulate::Stages& stages) {
  const GdnSizes sizes = gdn_sizes(inputs);
  const std::int64_t chunks = simulate::chunk_count(inputs, chunk_size);
  const py::dict arrays;
  const auto add = [&](const char* name, View& stage, auto... last_axes) {
    const Array array = empty(like, std::array{chunks, sizes.value_heads, last_axes...}, dtype);
    arrays[name] = array.object;
    stage = array.view;
  };
  add("q", stages.q, chunk_size, sizes.key_size);
  add("k", stages.k, chunk_size, sizes.key_size);
  add("gamma", stages.gamma, chunk_size);
  add("l", stages.l, chunk_size, chunk_size);
  add("scores", stages.scores, chunk_size, chunk_size);
  add("u", stages.u, chunk_size, sizes.value_size);
  add("w", stages.w, chunk_size, sizes.key_size);
  add("delta", stages.delta, chunk_size, sizes.value_size);
  add("state", stages.state, sizes.key_size, sizes.value_size);
  return arrays;
}

py::dict gdn_stages(Record inputs, Record option_fields) {
  const GdnInputs in = gdn_inputs_of(inputs);
  const GdnOptions options = gdn_options_of(option_fields);
  simulate::Stages stages;
  py::dict arrays = allocate_stages(inputs["q"], in, options.chunk_size, DType::float64, stages);
  run_on(cpu_device, inputs["q"], {}, [&](const Context& context) {
    oracle::gated_delta_rule_stages(in, stages, options, context);
  });
  return arrays;
}

/// Returns the output, the final state or None, and the stages by name or None.
py::tuple simulate_gdn(py::handle rule_name, Record inputs, Record option_fields, Record formats,
                       py::handle dtype, bool with_state, bool with_stages) {
  const Rule rule = enum_of<Rule>(rule_name, "rule");
  const GdnInputs in = gdn_inputs_of(inputs);
  const GdnOptions options = gdn_options_of(option_fields);
  const simulate::Precisions precisions{formats.choice<simulate::Format>("state"),
                                        formats.choice<simulate::Format>("operands"),
                                        formats.choice<simulate::Format>("accumulate"),
                                        formats.choice<simulate::Format>("inverse"),
                                        formats.choice<simulate::Inverse>("inverse_method"),
                                        formats.choice<simulate::Product>("product"),
                                        formats.flag("flush_subnormals")};
  const GdnSizes sizes = gdn_sizes(in);
  const Array state = with_state ? empty(inputs["q"], state_shape(sizes), DType::float32) : Array{};
  const Array out = empty(inputs["q"], shape_of(in.v), float_dtype_or(dtype, in.q.dtype));
  simulate::Stages stages;
  py::object arrays = py::none();
  if (with_stages)
    arrays = allocate_stages(inputs["q"], in, options.chunk_size, DType::float32, stages);
  run_on(cpu_device, inputs["q"], {}, [&](const Context& context) {
    simulate::gated_delta_rule(rule, in, {out.view, state.view}, options, precisions, stages,
                               context);
  });
  return py::make_tuple(out.object, state.object, arrays);
}

/// `_core.profiles`: each profile's record, by its name.
py::dict profile_records() {
  using py::literals::operator""_a;
  const py::object record =
      py::module_::import("collections")
          .attr("namedtuple")("Profile", "name follows on_gpu", "module"_a = "lastbit._core");
  const py::dict records;
  for (const ProfileInfo& info : profiles())
    records[py::cast(info.name)] = record(info.name, info.follows, info.on_gpu);
  return records;
}

}  // namespace

GdnInputs gdn_inputs_of(Record in) {
  return {in.view("q"),
          in.view("k"),
          in.view("v"),
          in.view("g"),
          in.view("beta"),
          in.optional_view("initial_state"),
          in.optional_view("cu_seqlens"),
          in.optional_view("state_indices"),
          in.optional_view("accepted_tokens")};
}

PoolFormat pool_format_of(Record options) {
  return {options.choice<StateLayout>("state_layout"), float_dtype_of(options["state_dtype"]),
          options.integer("padding_slot")};
}

GdnOptions gdn_options_of(Record options) {
  return {.l2norm = options.flag("use_qk_l2norm_in_kernel"),
          .scale = options.optional_number("scale"),
          .chunk_size = options.integer("chunk_size"),
          .profile = options.choice<Profile>("profile")};
}

std::array<std::int64_t, 4> state_shape(const GdnSizes& sizes) {
  return {sizes.sequences, sizes.value_heads, sizes.key_size, sizes.value_size};
}

void bind_gdn(py::module_& module) {
  module.attr("profiles") = profile_records();
  export_choices(module, "profile", names_of(Profile{}));
  export_choices(module, "rule", names_of(Rule{}));
  export_choices(module, "format", names_of(simulate::Format{}));
  module.def("chunk_gated_delta_rule", &run_gdn<chunk_gated_delta_rule>);
  module.def("recurrent_gated_delta_rule", &run_gdn<recurrent_gated_delta_rule>);
  module.def("gated_delta_rule", &run_gdn<gated_delta_rule>);
  module.def("gdn_parity_gap", &gdn_gap);
  module.def("oracle_gated_delta_rule", &gdn_oracle);
  module.def("oracle_gated_delta_rule_backward", &gdn_gradients);
  module.def("oracle_gated_delta_rule_stages", &gdn_stages);
  module.def("simulate_gated_delta_rule", &simulate_gdn);
}

}  // namespace lastbit::python
