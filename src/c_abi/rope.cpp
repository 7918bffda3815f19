#include "src/c_abi/rope.hpp"

namespace lastbit::c_abi {
namespace {

static_assert(numbered(Pairing::adjacent_to_half, LASTBIT_PAIR_ADJACENT_TO_HALF) &&
              numbered(Rounding::once, LASTBIT_ROUND_ONCE) &&
              numbered(TableLayout::doubled, LASTBIT_TABLE_DOUBLED) &&
              numbered(Slice::back, LASTBIT_SLICE_BACK) &&
              numbered(GradZeros::keep, LASTBIT_ZEROS_KEEP));

void run_rope(const lastbit_rope_args* given, const Settings& settings) {
  const auto args = read_rope_args("args", given);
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

}  // namespace

lastbit_rope_args read_rope_args(std::string_view name, const lastbit_rope_args* given) {
  return read_struct(name, given, LASTBIT_SIZE_THROUGH(lastbit_rope_args, grad_zeros));
}

RopeRecipe recipe_of(const lastbit_rope_args& args) {
  return {.pairing = static_cast<Pairing>(args.pairing),
          .rounding = static_cast<Rounding>(args.rounding),
          .table = static_cast<TableLayout>(args.table),
          .slice = static_cast<Slice>(args.slice),
          .round_tables = args.round_tables != 0,
          .negate_sin = args.negate_sin != 0,
          .backward = static_cast<Rounding>(args.backward_rounding),
          .grad_zeros = static_cast<GradZeros>(args.grad_zeros)};
}

}  // namespace lastbit::c_abi

lastbit_status lastbit_rope(const lastbit_rope_args* args, const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_rope, options, args);
}
