#include "src/tables/arguments.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include "lastbit/float_environment.hpp"

#include "src/rope/arguments.hpp"

namespace lastbit {
namespace {

void require_finite(std::string_view name, double x) {
  if (!std::isfinite(x)) fail(name, ": got ", x, ", wanted a finite number");
}

/// The twin computes in FP32, so the number must be a normal one there.
void require_positive(std::string_view name, double x) {
  using Limits = std::numeric_limits<float>;
  if (std::isnan(x) || x < Limits::min() || x > Limits::max()) {
    fail(name, ": got ", x, ", wanted a positive number in FP32's range");
  }
}

void require_at_least(std::string_view name, Index x, Index least) {
  if (x < least) fail(name, ": got ", x, ", wanted at least ", least);
}

void check_pair_factors(std::string_view name, const std::vector<double>& factors, Index pairs) {
  if (std::ssize(factors) != pairs) {
    fail(name, ": got ", factors.size(), " numbers, wanted ", pairs, " (one for each pair)");
  }
  for (const double factor : factors) require_positive(name, factor);
}

void check_scaling(const RopeConfig& config) {
  using enum RopeType;
  if (config.type == yarn || config.type == longrope || config.type == llama3) {
    require_at_least("original_max_position_embeddings", config.original_max_position_embeddings,
                     2);
  }
  if (config.type == dynamic) {
    require_at_least("the rotary width", config.width, 3);
    require_at_least("max_position_embeddings", config.max_position_embeddings, 1);
    require_positive("alpha", config.alpha);
  } else if (config.type == yarn) {
    if (config.theta <= 1) fail("rope_theta: got ", config.theta, ", wanted over 1 for yarn");
    require_positive("beta_fast", config.beta_fast);
    require_positive("beta_slow", config.beta_slow);
    require_finite("mscale", config.mscale);
    require_finite("mscale_all_dim", config.mscale_all_dim);
  } else if (config.type == longrope) {
    check_pair_factors("short_factor", config.short_factor, pair_count(config));
    check_pair_factors("long_factor", config.long_factor, pair_count(config));
  } else if (config.type == llama3) {
    require_positive("low_freq_factor", config.low_freq_factor);
    require_positive("high_freq_factor", config.high_freq_factor);
  } else if (config.type == proportional &&
             (config.turning_pairs < 0 || config.turning_pairs > pair_count(config))) {
    fail("the turning pairs: got ", config.turning_pairs, ", wanted 0 to ", pair_count(config));
  }
}

void check_sections(const RopeConfig& config) {
  const auto& sections = config.mrope_section;
  if (std::ranges::any_of(sections, [](Index n) { return n < 0 || n > max_rotary_width; })) {
    fail("mrope_section: got ", Shape{sections}, ", wanted sizes of 0 to ", max_rotary_width);
  }
  if (config.mrope == MRope::blocks &&
      sections[0] + sections[1] + sections[2] != pair_count(config)) {
    fail("mrope_section: got ", Shape{sections}, ", wanted sizes that add up to the ",
         pair_count(config), " pairs");
  }
}

void require_length_if_needed(const RopeConfig& config) {
  const bool needed = config.type == RopeType::dynamic || config.type == RopeType::longrope;
  if (needed && !config.sequence_length) {
    fail("sequence_length: got nothing, wanted the greatest position plus one, which the ",
         "frequencies of dynamic and longrope depend on");
  }
}

/// `view` with an axis of size 1 put in before `axis`.
View with_axis(View view, int axis) {
  for (auto* list : {&view.shape, &view.strides}) {
    std::shift_right(list->begin() + axis, list->end(), 1);
  }
  view.shape[axis] = 1;
  ++view.ndim;
  return view;
}

}  // namespace

void check_rope_config(const RopeConfig& config) {
  require_enum("rope_type", config.type);
  require_enum("mrope", config.mrope);
  if (config.width < 1 || config.width > max_rotary_width) {
    fail("the rotary width: got ", config.width, ", wanted 1 to ", max_rotary_width);
  }
  require_positive("rope_theta", config.theta);
  require_positive("factor", config.factor);
  require_finite("attention_factor", config.attention_factor.value_or(1));
  check_scaling(config);
  if (config.mrope != MRope::none) check_sections(config);
}

void check_frequencies_output(const RopeConfig& config, const View& inv_freq) {
  check_rope_config(config);
  require_length_if_needed(config);
  const Argument out{"inv_freq", inv_freq};
  require_given({out});
  require_cpu({out});
  require_floats({out}, Floats::up_to_64);
  require_shape(out, {pair_count(config)}, "one for each pair");
  require_disjoint({out}, {});
}

Shape token_shape(const RopeConfig& config, const View& positions) {
  return {shape_of(positions).sizes.subspan(config.mrope == MRope::none ? 0 : 1)};
}

AngleProblem angle_problem(const RopeConfig& config, const RopeAngles& angles) {
  check_rope_config(config);
  const Index pairs = pair_count(config);
  const Argument given{"position_ids", angles.positions};
  const Argument inv_freq{"inv_freq", angles.inv_freq};
  require_given({given});
  require_well_formed({inv_freq});
  require_floats({inv_freq}, Floats::up_to_64);
  require_shape(inv_freq, {pairs}, "one for each pair");
  if (inv_freq.view.device != cpu_device) require_one_device({given, inv_freq});
  if (!inv_freq.view.given()) require_length_if_needed(config);

  View positions = angles.positions;
  const bool plain = config.mrope == MRope::none;
  const int token_axes = positions.ndim - (plain ? 0 : 1);
  if (token_axes < 1 || token_axes > 2 ||
      (!plain && positions.shape[0] != 1 && positions.shape[0] != 3)) {
    fail("position_ids: got shape ", shape_of(positions), ", wanted ",
         plain ? "[B, T] or [T], as the config has no M-RoPE" : "[3, B, T] for M-RoPE");
  }
  if (plain) positions = with_axis(positions, 0);
  if (token_axes == 1) positions = with_axis(positions, 1);
  for (int axis = 0; axis < 3; ++axis) {
    if (positions.shape[axis] == 1) positions.strides[axis] = 0;
  }
  positions.shape[0] = 3;
  return {positions, angles.inv_freq, pairs, config.mrope == MRope::interleaved,
          plain ? std::array<Index, 3>{pairs, 0, 0} : config.mrope_section};
}

std::int64_t rope_table_entries(const RopeConfig& config, TableForm form) {
  const DefaultFloatEnvironment environment;
  check_rope_config(config);
  require_enum("form", form);
  return pair_count(config) * (form == TableForm::pair ? 1 : 2);
}

TablesProblem tables_problem(const RopeConfig& config, const RopeAngles& angles,
                             const RopeTables& tables, TableForm form, Floats floats) {
  const AngleProblem problem = angle_problem(config, angles);
  const Argument positions{"position_ids", angles.positions};
  const Argument cos{"cos", tables.cos};
  const Argument sin{"sin", tables.sin};
  require_given({cos, sin});
  require_floats({cos, sin}, floats);
  require_one_device({positions, cos, sin});
  const auto tokens = token_shape(config, angles.positions).sizes;
  std::vector<Index> shape(tokens.begin(), tokens.end());
  shape.push_back(rope_table_entries(config, form));
  for (const Argument& table : {cos, sin}) require_shape(table, Shape{shape}, "tokens, entries");
  require_disjoint({cos, sin}, {positions, {"inv_freq", angles.inv_freq}});
  if (tokens.size() == 2) return {problem, tables.cos, tables.sin, form};
  return {problem, with_axis(tables.cos, 0), with_axis(tables.sin, 0), form};
}

RopeProblem rotation_problem(const RopeConfig& config, const RopeAngleInputs& in,
                             const RopeOutputs& out, RopeRecipe recipe, bool backward,
                             Floats floats) {
  require_well_formed({{"q", in.q}, {"k", in.k}});
  require_one_device({{"q", in.q}, {"position_ids", in.angles.positions}});
  // RoPE's own checks get a table of one row, which every token picks.
  static constexpr std::int64_t zero = 0;
  const Index pairs = pair_count(config);
  for (const auto& [name, x] : Arguments{{"q", in.q}, {"k", in.k}}) {
    if (x.ndim > 0 && x.shape[x.ndim - 1] < 2 * pairs) {
      fail(name, ": got shape ", shape_of(x), ", wanted a head size of at least ", 2 * pairs,
           " (the config's rotary width)");
    }
  }
  View table = View::contiguous(&zero, DType::float32, {1, pairs}, in.q.device);
  table.strides = {};
  View rows = View::contiguous(&zero, DType::int64, {}, in.q.device);
  for (const Index size : token_shape(config, in.angles.positions).sizes) {
    rows.shape[rows.ndim++] = size;
  }
  if (recipe.table == TableLayout::lane) recipe.table = TableLayout::pair;
  const RopeInputs blank{in.q, in.k, table, table, rows, in.unsqueeze_dim};
  const RopeProblem problem = rope_problem(blank, out, recipe, backward, floats);
  require_disjoint({{"q's output", out.q}, {"k's output", out.k}},
                   {{"position_ids", in.angles.positions}, {"inv_freq", in.angles.inv_freq}});
  return problem;
}

}  // namespace lastbit
