#include "lastbit/step.hpp"

#include <vector>

#include "kernels/cuda/step/step.hpp"
#include "lastbit/conv.hpp"
#include "src/common/call.hpp"
#include "src/common/on_gpu.hpp"
#include "src/conv/arguments.hpp"
#include "src/gates/arguments.hpp"
#include "src/gdn/arguments.hpp"
#include "src/gdn/profiles.hpp"
#include "src/norm/arguments.hpp"
#include "src/norm/plan.hpp"

namespace lastbit {
namespace {

/// Checks all that can be checked under the step's own names. One token makes a sequence.
GdnSizes check_step(const StepInputs& in, const View& out = {}) {
  const Arguments read{{"x", in.x},
                       {"a", in.a},
                       {"b", in.b},
                       {"z", in.z},
                       {"conv_weight", in.conv_weight},
                       {"A_log", in.a_log},
                       {"dt_bias", in.dt_bias},
                       {"norm_weight", in.norm_weight}};
  const Arguments written{{"out", out}, {"conv_state", in.conv_state}, {"state", in.state}};
  const Arguments optional{{"conv_bias", in.conv_bias}, {"state_indices", in.state_indices}};
  require_given(read);
  require_given({{"conv_state", in.conv_state}, {"state", in.state}});
  require_well_formed(written);
  require_well_formed(optional);
  for (const Arguments& arguments : {read, written, optional}) {
    for (const Argument& argument : arguments) require_one_device({{"x", in.x}, argument});
  }
  require_floats(read, Floats::up_to_32);
  require_floats(written, Floats::up_to_32);
  require_dtype({"out", out}, in.x.dtype, "x's dtype");
  require_dtype({"conv_bias", in.conv_bias}, in.conv_weight.dtype, "conv_weight's dtype");
  require_dtype({"state", in.state}, in.pool.dtype, "unless state_dtype declares another");
  require_ndim({"x", in.x}, 2, "[B, C]");
  require_ndim({"state", in.state}, 4, "[slots, Hv, K, V]");
  require_ndim({"conv_weight", in.conv_weight}, 2, "[C, W]");
  require_ndim({"conv_state", in.conv_state}, 3, "[slots, C, L]");

  const bool vk = in.pool.layout == StateLayout::vk;
  const Index batch = in.x.shape[0];
  const Index channels = in.x.shape[1];
  const Index heads = in.state.shape[1];
  const Index keys = in.state.shape[vk ? 3 : 2];
  const Index values = in.state.shape[vk ? 2 : 3];
  const Index key_channels = channels - heads * values;
  if (heads * keys * values == 0 || key_channels <= 0 || key_channels % (2 * keys) != 0) {
    fail("x: got ", channels, " channels, wanted 2 Hk K + Hv V for a state of shape ",
         shape_of(in.state));
  }
  const bool per_channel = in.a.ndim == 3;
  const std::array gates{batch, heads, keys};
  require_shape({"a", in.a}, {std::span(gates).first(per_channel ? 3 : 2)}, "B, Hv, and perhaps K");
  require_shape({"b", in.b}, {batch, heads}, "B, Hv");
  require_shape({"z", in.z}, {batch, heads, values}, "B, Hv, V");
  require_shape({"out", out}, shape_of(in.z), "z's shape");
  require_shape({"A_log", in.a_log}, {heads}, "Hv");
  require_shape({"dt_bias", in.dt_bias}, {per_channel ? heads * keys : heads}, "one for each gate");
  require_shape({"norm_weight", in.norm_weight}, {values}, "V");
  require_shape({"conv_bias", in.conv_bias}, {channels}, "C");
  require_shape({"state_indices", in.state_indices}, {batch}, "B");
  require_shape({"conv_weight", in.conv_weight}, {channels, in.conv_weight.shape[1]}, "C, W");
  require_shape({"conv_state", in.conv_state},
                {in.state.shape[0], channels, in.conv_state.shape[2]}, "state's slots, C, L");
  require_disjoint(written, read);
  require_disjoint(written, optional);
  return {batch, 1, batch, key_channels / (2 * keys), heads, keys, values};
}

/// `view` with an axis of one token at `axis`.
View with_token_axis(View view, int axis = 1) {
  for (int i = view.ndim++; i > axis; --i) {
    view.shape[i] = view.shape[i - 1];
    view.strides[i] = view.strides[i - 1];
  }
  view.shape[axis] = 1;
  return view;
}

/// The rule's inputs, with q, k and v cut from `mixed`, which is [B, C].
GdnInputs rule_inputs(const StepInputs& in, const GdnSizes& sizes, const View& mixed, const View& g,
                      const View& beta) {
  const auto cut = [&](Index first_channel, Index heads, Index size) {
    View part = mixed;
    if (sizes.batch > 0) {
      part.data = elements<char>(mixed) + first_channel * mixed.strides[1] * size_of(mixed.dtype);
    }
    part.ndim = 4;
    part.shape = {sizes.batch, 1, heads, size};
    part.strides = {mixed.strides[0], 0, size * mixed.strides[1], mixed.strides[1]};
    return part;
  };
  const Index key_channels = sizes.key_heads * sizes.key_size;
  return {.q = cut(0, sizes.key_heads, sizes.key_size),
          .k = cut(key_channels, sizes.key_heads, sizes.key_size),
          .v = cut(2 * key_channels, sizes.value_heads, sizes.value_size),
          .g = with_token_axis(g),
          .beta = with_token_axis(beta),
          .initial_state = in.state,
          .state_indices = in.state_indices,
          .pool = in.pool};
}

/// What the separate ops pass to each other is shaped like a, x and b, and lies in that order.
std::size_t scratch_bytes(const StepInputs& in) {
  return sizeof(float) * static_cast<std::size_t>(in.a.size() + in.x.size() + in.b.size());
}

void run_separately(const StepInputs& in, const View& out, const GdnSizes& sizes,
                    const StepOptions& options, const GdnOptions& rule_options, float* scratch,
                    const Context& context) {
  const Index batch = sizes.batch;
  const Index heads = sizes.value_heads;
  const auto take = [&](DType dtype, std::initializer_list<Index> shape) {
    const View view = View::contiguous(scratch, dtype, shape, in.x.device);
    scratch += view.size();
    return view;
  };
  const View g = in.a.ndim == 3 ? take(DType::float32, {batch, heads, sizes.key_size})
                                : take(DType::float32, {batch, heads});
  const View mixed = take(in.x.dtype, {batch, in.x.shape[1]});
  const View beta = take(in.b.dtype, {batch, heads});
  gdn_gates({in.a, in.b, in.a_log, in.dt_bias}, {g, beta}, options.gates, context);
  causal_conv1d({.x = with_token_axis(in.x, 2),
                 .weight = in.conv_weight,
                 .bias = in.conv_bias,
                 .state = in.conv_state,
                 .state_indices = in.state_indices,
                 .padding_slot = in.pool.padding_slot},
                {with_token_axis(mixed, 2), in.conv_state}, context);
  recurrent_gated_delta_rule(rule_inputs(in, sizes, mixed, g, beta),
                             {with_token_axis(out), in.state}, rule_options, context);
  gated_rms_norm({out, in.z, in.norm_weight}, out, options.norm, context);
}

GdnOptions rule_options_of(const StepOptions& options) {
  const Profile profile = options.norm.profile;
  require_enum("profile", profile);
  if (profile != Profile::hf_5_17_hopper && profile != Profile::invariant_1) {
    fail("profile: got ", name_of(profile), ", wanted ", name_of(Profile::hf_5_17_hopper), " or ",
         name_of(Profile::invariant_1));
  }
  return {.l2norm = true, .scale = options.scale, .profile = profile};
}

/// `rule_inputs` for the envelope: the rule sees the convolution's contiguous output, whatever x's
/// strides are.
GdnInputs as_the_rule_sees(const StepInputs& in, const GdnSizes& sizes) {
  View mixed = in.x;
  mixed.strides = {in.x.shape[1], 1};
  return rule_inputs(in, sizes, mixed, in.a, in.b);
}

}  // namespace

Parity step_parity(const StepInputs& in, const StepOptions& options) {
  const GdnSizes sizes = check_step(in);
  if (sizes.batch == 0) return {};
  return gdn_parity(Rule::recurrent, as_the_rule_sees(in, sizes), rule_options_of(options));
}

Parity gdn_decode_step(const StepInputs& in, const View& out, const StepOptions& options,
                       const Context& context) {
  Call call(context);
  require_given({{"out", out}});
  const GdnSizes sizes = check_step(in, out);
  // The inputs stand in for what the ops make of them, so that all is checked before any is run.
  const GdnOptions rule_options = rule_options_of(options);
  const GdnProblem rule =
      gdn_problem(rule_inputs(in, sizes, in.x, in.a, in.b), {with_token_axis(out), in.state},
                  rule_options, Floats::up_to_32, Gates::of_heads_or_channels);
  const GatedNormProblem norm =
      gated_norm_problem({out, in.z, in.norm_weight}, out, options.norm, Floats::up_to_32);
  const arith::NormPlan plan_of_norm = norm_plan(norm.in.x, in.norm_weight, options.norm);
  check_gate_options(options.gates);
  if (sizes.batch == 0) return {};

  const Parity parity = envelope(Rule::recurrent, as_the_rule_sees(in, sizes), rule_options, sizes);
  const auto separately = [&](void* scratch) {
    run_separately(in, out, sizes, options, rule_options, static_cast<float*>(scratch), context);
  };
  if (in.x.device == cpu_device) {
    protect_outputs(call, rule);
    call.protect_update(in.conv_state, in.conv_state);
    separately(std::vector<float>(scratch_bytes(in) / sizeof(float)).data());
    return parity;
  }
  const cuda::StepProblem problem{in,
                                  options.gates,
                                  rule,
                                  plan_for(rule_options, rule, rule_options.chunk_size),
                                  plan_of_norm,
                                  options.norm.activation,
                                  adds_bias_last({in.x, in.conv_weight, in.conv_bias})};
  on_gpu([&](auto) {
    if (cuda::try_decode_step(problem, context)) return;
    cuda::with_scratch(in.x.device, context, scratch_bytes(in), separately);
  });
  return parity;
}

}  // namespace lastbit
