#include "lastbit/gates.hpp"

#include "kernels/cpu/gates/gates.hpp"
#include "kernels/cuda/gates/gates.hpp"
#include "oracle/gates/gates.hpp"
#include "src/common/call.hpp"
#include "src/common/layouts.hpp"
#include "src/common/on_gpu.hpp"
#include "src/common/oracle_checks.hpp"
#include "src/gates/arguments.hpp"

namespace lastbit {
namespace {

/// [B, T, H, K], from a view that has a channel axis or lacks one.
View with_channel_axis(View view, bool has_one) {
  if (!has_one) view.shape[view.ndim++] = 1;
  return with_ndim(view, 4);
}

GatesProblem gates_problem(const GateInputs& in, const GateOutputs& out, const GateOptions& options,
                           Floats floats) {
  check_gate_options(options);
  const Arguments all{{"a", in.a},  {"b", in.b},       {"A_log", in.a_log}, {"dt_bias", in.dt_bias},
                      {"g", out.g}, {"beta", out.beta}};
  require_given(all);
  require_floats(all, floats);
  require_one_device(all);
  if (in.b.ndim < 1 || in.b.ndim > 3) {
    fail("b: got shape ", shape_of(in.b), ", wanted [B, T, H], [T, H] or [H]");
  }
  const bool per_channel = in.a.ndim == in.b.ndim + 1;
  const Index heads = in.b.shape[in.b.ndim - 1];
  const Index channels = per_channel ? in.a.shape[in.b.ndim] : 1;
  View wanted = in.b;
  if (per_channel) wanted.shape[wanted.ndim++] = channels;
  require_shape({"a", in.a}, shape_of(wanted), "b's shape, with or without an axis of channels");
  if (channels == 0) fail("a: got shape ", shape_of(in.a), ", wanted at least one channel");
  require_shape({"A_log", in.a_log}, {heads}, "one for each head");
  require_shape({"dt_bias", in.dt_bias}, {heads * channels}, "one for each gate of a token");
  require_shape({"g", out.g}, shape_of(in.a), "a's shape");
  require_shape({"beta", out.beta}, shape_of(in.b), "b's shape");
  require_disjoint({{"g", out.g}, {"beta", out.beta}},
                   {{"a", in.a}, {"b", in.b}, {"A_log", in.a_log}, {"dt_bias", in.dt_bias}});
  return {.in = {with_channel_axis(in.a, per_channel), with_ndim(in.b, 3), in.a_log, in.dt_bias},
          .out = {with_channel_axis(out.g, per_channel), with_ndim(out.beta, 3)},
          .softplus = options.softplus,
          .bounded = options.lower_bound.has_value(),
          .lower_bound = options.lower_bound.value_or(0),
          .beta_factor = options.beta_factor};
}

}  // namespace

Parity gdn_gates(const GateInputs& inputs, const GateOutputs& outputs, const GateOptions& options,
                 const Context& context) {
  Call call(context);
  const GatesProblem problem = gates_problem(inputs, outputs, options, Floats::up_to_32);
  require_dtype({"g", outputs.g}, DType::float32, "g is kept in FP32");
  require_dtype({"beta", outputs.beta}, inputs.b.dtype, "b's dtype");
  call.protect({outputs.g, outputs.beta});
  if (inputs.a.device == cpu_device) {
    cpu::gdn_gates(problem, context);
  } else {
    on_gpu([&](auto) { cuda::gdn_gates(problem, context); });
  }
  return {device_gap(inputs.a.device)};
}

void oracle::gdn_gates(const GateInputs& in, const GateOutputs& out, const GateOptions& options,
                       const Request<GateOutputs>& request, const Context& context) {
  Call call(context);
  const GatesProblem problem = gates_problem(in, out, options, Floats::up_to_64);
  const Arguments inputs{{"a", in.a}, {"b", in.b}, {"A_log", in.a_log}, {"dt_bias", in.dt_bias}};
  check_output(out.g, shape_of(in.a), {request.precision, request.errors.g}, inputs);
  check_output(out.beta, shape_of(in.b), {request.precision, request.errors.beta}, inputs);
  call.protect({out.g, out.beta, request.errors.g, request.errors.beta});
  evaluate_gates(problem, {out.g, request.errors.g}, {out.beta, request.errors.beta},
                 request.precision, context);
}

}  // namespace lastbit
