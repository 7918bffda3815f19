#include "lastbit/rope_tables.hpp"

#include "kernels/cpu/tables/tables.hpp"
#include "kernels/cuda/tables/tables.hpp"
#include "src/common/on_gpu.hpp"
#include "src/tables/arguments.hpp"
#include "support/parallel.hpp"

namespace lastbit {
namespace {

/// Runs `work` where the caller's rounding mode and flush-to-zero cannot reach it.
template <class Work>
void in_default_environment(const Work& work) {
  parallel_for(1, 0, {}, [&](Index, Index, Ticker&) { work(); });
}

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

}  // namespace

double rope_frequencies(const RopeConfig& config, const View& inv_freq) {
  check_frequencies_output(config, inv_freq);
  require_dtype({"inv_freq", inv_freq}, DType::float32, "HF's own");
  std::vector<float> frequencies(pair_count(config));
  double attention_factor = 1;
  in_default_environment([&] {
    cpu::rope_frequencies(config, frequencies);
    attention_factor = cpu::attention_factor(config);
  });
  for (Index i = 0; i < inv_freq.shape[0]; ++i) {
    arith::store(inv_freq, inv_freq.offset(i), frequencies[i]);
  }
  return attention_factor;
}

void rope_tables(const RopeConfig& config, const RopeAngles& angles, const RopeTables& tables,
                 TableForm form, const Context& context) {
  arith::TablesJob job{tables_problem(config, angles, tables, form, Floats::up_to_32)};
  in_default_environment([&] { prepare(config, job); });
  if (angles.positions.device == cpu_device) return cpu::rope_tables(job, context);
  on_gpu([&](auto) { cuda::rope_tables(job, context); });
}

}  // namespace lastbit
