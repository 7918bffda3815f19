#include <algorithm>

#include "oracle/tables/tables.hpp"
#include "src/common/oracle_checks.hpp"
#include "src/tables/arguments.hpp"

namespace lastbit::oracle {
namespace {

/// They are on the CPU, and a double holds each position.
void check_angles(const RopeAngles& angles) {
  const View& positions = angles.positions;
  require_cpu({{"position_ids", positions}, {"inv_freq", angles.inv_freq}});
  if (positions.dtype != DType::int64) return;
  constexpr Index limit = Index{1} << 53;
  for (Index i = 0; i < positions.size(); ++i) {
    const Index position = load_index(positions, positions.flat_offset(i, positions.ndim));
    if (position < -limit || position > limit) {
      fail("position_ids: got ", position, ", wanted at most 2^53 in size");
    }
  }
}

}  // namespace

double rope_frequencies(const RopeConfig& config, const View& inv_freq,
                        const Request<View>& request, const Context& context) {
  Call call(context);
  check_precision(request.precision);
  check_frequencies_output(config, inv_freq);
  check_estimate(request.errors, inv_freq, {{"inv_freq", inv_freq}});
  call.protect({inv_freq, request.errors});
  return evaluate_frequencies(config, {inv_freq, request.errors}, request.precision, context);
}

void rope_tables(const RopeConfig& config, const RopeAngles& angles, const RopeTables& tables,
                 TableForm form, const Request<RopeTables>& request, const Context& context) {
  Call call(context);
  check_precision(request.precision);
  const TablesProblem problem = tables_problem(config, angles, tables, form, Floats::up_to_64);
  check_angles(angles);
  const Arguments others{{"position_ids", angles.positions},
                         {"inv_freq", angles.inv_freq},
                         {"cos", tables.cos},
                         {"sin", tables.sin}};
  check_estimate(request.errors.cos, tables.cos, others);
  check_estimate(request.errors.sin, tables.sin, others);
  call.protect({tables.cos, tables.sin, request.errors.cos, request.errors.sin});
  evaluate_tables(config, problem, request, context);
}

void rope_exact_angles(const RopeConfig& config, const RopeAngleInputs& in, const RopeOutputs& out,
                       const RopeRecipe& recipe, const Request<RopeOutputs>& request,
                       const Context& context) {
  Call call(context);
  check_precision(request.precision);
  const AngleProblem angles = angle_problem(config, in.angles);
  check_angles(in.angles);
  require_cpu({{"q", in.q}});
  const auto problem_for = [&](const RopeOutputs& outputs) {
    return rotation_problem(config, in, outputs, recipe, false, Floats::up_to_64);
  };
  RopeProblem problem = problem_for(out);

  const Argument positions{"position_ids", in.angles.positions};
  const Argument inv_freq{"inv_freq", in.angles.inv_freq};
  const Argument q_out{"q's output", out.q};
  const Argument k_out{"k's output", out.k};
  const Arguments others{{"q", in.q}, {"k", in.k}, positions, inv_freq, q_out, k_out};
  // An estimate gets its axes in the problem's order by standing in for its output.
  std::array<View, 2> errors;
  check_estimate(request.errors.q, out.q, others);
  check_estimate(request.errors.k, out.k, others);
  if (request.errors.q.given()) errors[0] = problem_for({request.errors.q, out.k}).operands[0].out;
  if (request.errors.k.given()) errors[1] = problem_for({out.q, request.errors.k}).operands[1].out;
  call.protect({request.errors.q, request.errors.k});
  for (auto& [x, y] : problem.operands) x = call.protect_update(x, y);
  evaluate_rotation(config, angles, problem, errors, request.precision, context);
}

}  // namespace lastbit::oracle
