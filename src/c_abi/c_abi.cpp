// The functions of lastbit.h. No exception leaves them.
#include <array>
#include <cstring>
#include <new>

#include "src/c_abi/arguments.hpp"
#include "src/common/checks.hpp"

namespace lastbit::c_abi {
namespace {

// A fixed buffer, so that reporting a failure cannot fail.
thread_local std::array<char, 2048> message{};

void say(std::string_view text) noexcept {
  message[text.copy(message.data(), message.size() - 1)] = 0;
}

lastbit_status failure(lastbit_status status, std::string_view why) noexcept {
  say(why);
  return status;
}

template <class Op, class... Given>
lastbit_status guarded(const Op& op, const lastbit_options* options, Given... given) noexcept {
  say("");
  try {
    op(given..., Settings(options));
    return LASTBIT_OK;
  } catch (const ValueError& error) {
    return failure(LASTBIT_VALUE_ERROR, error.what());
  } catch (const TypeError& error) {
    return failure(LASTBIT_TYPE_ERROR, error.what());
  } catch (const CudaError& error) {
    return failure(LASTBIT_CUDA_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return failure(LASTBIT_OUT_OF_MEMORY, "ran out of memory");
  } catch (const std::exception& error) {
    return failure(LASTBIT_INTERNAL_ERROR, error.what());
  } catch (...) {
    return failure(LASTBIT_INTERNAL_ERROR, "an unknown failure");
  }
}

void report(const Parity& parity, std::int32_t* promised) {
  say(parity.gap);
  if (promised != nullptr) *promised = parity.promised() ? 1 : 0;
}

void require_choice(std::string_view name, std::int64_t number, std::int64_t last) {
  if (number < 0 || number > last) fail(name, ": got ", number, ", wanted 0 to ", last);
}

void run_rope(const lastbit_rope_args* given, const Settings& settings) {
  const lastbit_rope_args& args = checked("args", given);
  const RopeInputs in{view_of("q", args.q),
                      view_of("k", args.k),
                      view_of("cos", args.cos),
                      view_of("sin", args.sin),
                      view_of("positions", args.positions),
                      args.unsqueeze_dim};
  const RopeOutputs out{view_of("q_out", args.q_out), view_of("k_out", args.k_out)};
  if (settings.oracle()) {
    (args.backward != 0 ? oracle::rope_backward : oracle::rope)(
        in, out, recipe_of(args), {settings.precision}, settings.context);
  } else {
    (args.backward != 0 ? rope_backward : rope)(in, out, recipe_of(args), settings.context);
  }
}

void run_tables(const lastbit_rope_tables_args* given, const Settings& settings) {
  const lastbit_rope_tables_args& args = checked("args", given);
  const RopeConfig config = config_of(args);
  const RopeAngles angles{view_of("positions", args.positions), view_of("inv_freq", args.inv_freq)};
  const RopeTables out{view_of("cos_out", args.cos_out), view_of("sin_out", args.sin_out)};
  const auto form = static_cast<TableForm>(args.form);
  if (!settings.oracle()) return rope_tables(config, angles, out, form, settings.context);
  oracle::rope_tables(config, angles, out, form, {settings.precision}, settings.context);
}

void run_gdn(const lastbit_gdn_args* given, const Settings& settings) {
  const lastbit_gdn_args& args = checked("args", given);
  require_choice("rule", args.rule, LASTBIT_RULE_RECURRENT);
  const GdnInputs in = inputs_of(args);
  const GdnOutputs out{view_of("out", args.out), view_of("final_state", args.final_state)};
  if (settings.oracle()) {
    oracle::gated_delta_rule(in, out, options_of(args), {settings.precision}, settings.context);
    if (args.parity != nullptr) *args.parity = 0;
    return;
  }
  constexpr std::array rules{gated_delta_rule, chunk_gated_delta_rule, recurrent_gated_delta_rule};
  report(rules[args.rule](in, out, options_of(args), settings.context), args.parity);
}

void run_inverse(const lastbit_tri_inverse_args* given, const Settings& settings) {
  const lastbit_tri_inverse_args& args = checked("args", given);
  require_choice("method", args.method, LASTBIT_INVERSE_TORCH);
  const View l = view_of("l", args.l);
  const View out = view_of("out", args.out);
  if (settings.oracle()) {
    oracle::tri_inverse(l, out, {settings.precision}, settings.context);
    if (args.parity != nullptr) *args.parity = 0;
    return;
  }
  report(tri_inverse(l, out, static_cast<InverseMethod>(args.method), settings.context),
         args.parity);
}

void run_conv(const lastbit_conv_args* given, const Settings& settings) {
  const lastbit_conv_args& args = checked("args", given);
  const ConvInputs in{view_of("x", args.x), view_of("weight", args.weight),
                      view_of("bias", args.bias), view_of("state", args.state), args.no_silu == 0};
  const ConvOutputs out{view_of("out", args.out), view_of("state_out", args.state_out)};
  if (!settings.oracle()) return report(causal_conv1d(in, out, settings.context), args.parity);
  if (out.state.given()) {
    fail("state_out: got an array, wanted none for the oracle: the state is a copy of inputs");
  }
  oracle::causal_conv1d(in, out.out, {settings.precision}, settings.context);
  if (args.parity != nullptr) *args.parity = 0;
}

std::int64_t place_of(const std::optional<Difference>& difference, const View& view) {
  if (!difference) return -1;
  std::int64_t place = 0;
  for (int axis = 0; axis < view.ndim; ++axis) {
    place = place * view.shape[axis] + difference->index[axis];
  }
  return place;
}

void run_compare(const lastbit_array* actual, const lastbit_array* expected,
                 lastbit_comparison* result, const Settings& settings) {
  const std::size_t size = checked_size("result", result, sizeof *result);
  const View view = view_of("actual", actual);
  const Comparison found = compare(view, view_of("expected", expected), settings.context);
  say(describe(found));
  std::memset(result, 0, size);  // a newer header's fields read as zero
  *result = {size,
             found.count,
             found.differing,
             found.nan_mismatches,
             found.zero_sign_mismatches,
             place_of(found.first, view),
             place_of(found.worst, view),
             found.max_ulps,
             found.max_abs_error,
             found.max_rel_error,
             found.rel_l2_error};
}

}  // namespace
}  // namespace lastbit::c_abi

namespace c_abi = lastbit::c_abi;

const char* lastbit_message() { return c_abi::message.data(); }

const char* lastbit_version() { return LASTBIT_VERSION; }

lastbit_status lastbit_rope(const lastbit_rope_args* args, const lastbit_options* options) {
  return c_abi::guarded(c_abi::run_rope, options, args);
}

lastbit_status lastbit_rope_tables(const lastbit_rope_tables_args* args,
                                   const lastbit_options* options) {
  return c_abi::guarded(c_abi::run_tables, options, args);
}

lastbit_status lastbit_gated_delta_rule(const lastbit_gdn_args* args,
                                        const lastbit_options* options) {
  return c_abi::guarded(c_abi::run_gdn, options, args);
}

lastbit_status lastbit_tri_inverse(const lastbit_tri_inverse_args* args,
                                   const lastbit_options* options) {
  return c_abi::guarded(c_abi::run_inverse, options, args);
}

lastbit_status lastbit_causal_conv1d(const lastbit_conv_args* args,
                                     const lastbit_options* options) {
  return c_abi::guarded(c_abi::run_conv, options, args);
}

lastbit_status lastbit_compare(const lastbit_array* actual, const lastbit_array* expected,
                               lastbit_comparison* result, const lastbit_options* options) {
  return c_abi::guarded(c_abi::run_compare, options, actual, expected, result);
}
