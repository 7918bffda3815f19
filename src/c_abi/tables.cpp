#include "lastbit/rope_tables.hpp"
#include "src/c_abi/rope.hpp"

namespace lastbit::c_abi {
namespace {

static_assert(numbered(RopeType::proportional, LASTBIT_ROPE_PROPORTIONAL) &&
              numbered(MRope::interleaved, LASTBIT_MROPE_INTERLEAVED) &&
              numbered(TableForm::pair, LASTBIT_FORM_PAIR));

RopeConfig config_of(const lastbit_rope_tables_args& args) {
  // The width says how much of the two lists there is to read, so it is checked first.
  RopeConfig config{.width = args.width};
  const std::int64_t pairs = rope_table_entries(config, TableForm::pair);
  const auto list = [pairs](const double* first) {
    return first == nullptr ? std::vector<double>{} : std::vector<double>(first, first + pairs);
  };
  config.type = static_cast<RopeType>(args.rope_type);
  config.max_position_embeddings = args.max_position_embeddings;
  config.original_max_position_embeddings = args.original_max_position_embeddings;
  config.mscale = args.mscale;
  config.mscale_all_dim = args.mscale_all_dim;
  config.truncate = args.no_truncate == 0;
  config.short_factor = list(args.short_factor);
  config.long_factor = list(args.long_factor);
  config.turning_pairs = args.turning_pairs;
  config.mrope = static_cast<MRope>(args.mrope);
  config.mrope_section = std::to_array(args.mrope_section);
  set_unless_zero(args.sequence_length, config.sequence_length);
  set_unless_zero(args.theta, config.theta);
  set_unless_zero(args.factor, config.factor);
  set_unless_zero(args.attention_factor, config.attention_factor);
  set_unless_zero(args.alpha, config.alpha);
  set_unless_zero(args.beta_fast, config.beta_fast);
  set_unless_zero(args.beta_slow, config.beta_slow);
  set_unless_zero(args.low_freq_factor, config.low_freq_factor);
  set_unless_zero(args.high_freq_factor, config.high_freq_factor);
  return config;
}

lastbit_rope_tables_args read_tables_args(std::string_view name,
                                          const lastbit_rope_tables_args* given) {
  return read_struct(name, given, LASTBIT_SIZE_THROUGH(lastbit_rope_tables_args, high_freq_factor));
}

RopeAngles angles_of(const lastbit_rope_tables_args& args) {
  return {view_of("positions", args.positions), view_of("inv_freq", args.inv_freq)};
}

void run_positions(const lastbit_rope_args* given, const lastbit_rope_tables_args* given_angles,
                   const Settings& settings) {
  const auto args = read_rope_args("args", given);
  const auto angles = read_tables_args("angles", given_angles);
  for (const lastbit_array* table :
       {args.cos, args.sin, args.positions, angles.cos_out, angles.sin_out}) {
    if (table != nullptr) fail("args: got tables or their rows, wanted only the angles' positions");
  }
  const RopeConfig config = config_of(angles);
  const RopeAngleInputs in{view_of("q", args.q), view_of("k", args.k), angles_of(angles),
                           args.unsqueeze_dim};
  const RopeOutputs out{view_of("q_out", args.q_out), view_of("k_out", args.k_out)};
  if (!settings.oracle()) {
    const auto run = args.backward != 0 ? rope_positions_backward : rope_positions;
    return run(config, in, out, recipe_of(args), settings.context);
  }
  if (args.backward != 0) fail("backward: got 1, wanted 0 for the oracle of RoPE from positions");
  oracle::rope_exact_angles(config, in, out, recipe_of(args), {settings.precision},
                            settings.context);
}

void run_tables(const lastbit_rope_tables_args* given, const Settings& settings) {
  const auto args = read_tables_args("args", given);
  const RopeConfig config = config_of(args);
  const RopeAngles angles = angles_of(args);
  const RopeTables out{view_of("cos_out", args.cos_out), view_of("sin_out", args.sin_out)};
  const auto form = static_cast<TableForm>(args.form);
  if (!settings.oracle()) return rope_tables(config, angles, out, form, settings.context);
  oracle::rope_tables(config, angles, out, form, {settings.precision}, settings.context);
}

}  // namespace
}  // namespace lastbit::c_abi

lastbit_status lastbit_rope_tables(const lastbit_rope_tables_args* args,
                                   const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_tables, options, args);
}

lastbit_status lastbit_rope_positions(const lastbit_rope_args* args,
                                      const lastbit_rope_tables_args* angles,
                                      const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_positions, options, args, angles);
}
