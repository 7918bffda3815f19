#include "lastbit/rope_tables.hpp"

#include "kernels/cpu/tables/positions.hpp"
#include "kernels/cpu/tables/tables.hpp"
#include "kernels/cuda/tables/positions.hpp"
#include "kernels/cuda/tables/tables.hpp"
#include "src/common/call.hpp"
#include "src/common/on_gpu.hpp"
#include "src/tables/arguments.hpp"

namespace lastbit {
namespace {

/// Puts into the job all that the host knows: A, and frequencies that are not on the GPU already.
void prepare(const RopeConfig& config, arith::TablesJob& job) {
  job.attention_factor = static_cast<float>(cpu::attention_factor(config));
  View& inv_freq = job.problem.angles.inv_freq;
  if (!inv_freq.given()) return cpu::rope_frequencies(config, job.frequencies);
  if (inv_freq.device != cpu_device) return;
  for (Index i = 0; i < inv_freq.shape[0]; ++i) {
    job.frequencies[i] = arith::load_as_float(inv_freq, inv_freq.offset(i));
  }
  inv_freq = {};
}

void rotate(const RopeConfig& config, const RopeAngleInputs& in, const RopeOutputs& out,
            const RopeRecipe& recipe, bool backward, const Context& context) {
  Call call(context);
  arith::PositionsJob job;
  job.tables.problem.angles = angle_problem(config, in.angles);
  job.rope = rotation_problem(config, in, out, recipe, backward, Floats::up_to_32);
  require_dtype({"q's output", out.q}, in.q.dtype, "q's dtype");
  require_dtype({"k's output", out.k}, in.k.dtype, "k's dtype");
  prepare(config, job.tables);
  for (const auto& [x, y] : job.rope.operands) call.protect_update(x, y);
  if (in.q.device == cpu_device) return cpu::rope_positions(job, context);
  on_gpu([&](auto) { cuda::rope_positions(job, context); });
}

}  // namespace

double rope_frequencies(const RopeConfig& config, const View& inv_freq) {
  const DefaultFloatEnvironment environment;
  check_frequencies_output(config, inv_freq);
  require_dtype({"inv_freq", inv_freq}, DType::float32, "HF's own");
  std::vector<float> frequencies(pair_count(config));
  cpu::rope_frequencies(config, frequencies);
  for (Index i = 0; i < inv_freq.shape[0]; ++i) {
    arith::store(inv_freq, inv_freq.offset(i), frequencies[i]);
  }
  return cpu::attention_factor(config);
}

void rope_tables(const RopeConfig& config, const RopeAngles& angles, const RopeTables& tables,
                 TableForm form, const Context& context) {
  Call call(context);
  arith::TablesJob job{tables_problem(config, angles, tables, form, Floats::up_to_32)};
  prepare(config, job);
  call.protect({tables.cos, tables.sin});
  if (angles.positions.device == cpu_device) return cpu::rope_tables(job, context);
  on_gpu([&](auto) { cuda::rope_tables(job, context); });
}

void rope_positions(const RopeConfig& config, const RopeAngleInputs& inputs,
                    const RopeOutputs& outputs, const RopeRecipe& recipe, const Context& context) {
  rotate(config, inputs, outputs, recipe, false, context);
}

void rope_positions_backward(const RopeConfig& config, const RopeAngleInputs& grads,
                             const RopeOutputs& outputs, const RopeRecipe& recipe,
                             const Context& context) {
  rotate(config, grads, outputs, recipe, true, context);
}

}  // namespace lastbit
