// The gated RMS norm, in one pass over x and the gate. rows.cuh describes the two forms.
#include "kernels/cuda/norm/norm.hpp"
#include "kernels/cuda/norm/rows.cuh"

namespace lastbit::cuda {
namespace {

using namespace norm;

struct GatedParams {
  GatedNormProblem problem;
  arith::NormPlan plan;
  Index rows;
};

__global__ void __launch_bounds__(block_threads)
    gated_norm_kernel(const __grid_constant__ GatedParams params) {
  const auto& [x, gate, weight] = params.problem.in;
  const View& out = params.problem.out;
  const Index row = row_of_warp();
  if (row >= params.rows) return;
  const Index x_start = x.flat_offset(row, 3);
  const Index gate_start = gate.flat_offset(row, 3);
  const Index out_start = out.flat_offset(row, 3);
  const float factor = row_factor(params.plan, x, x_start);
  for (int i = lane_index(); i < x.shape[3]; i += warp_size) {
    const float value = arith::load(x, x_start + i * x.strides[3]);
    const float w = arith::load(weight, weight.offset(i));
    const float weighted = arith::with_float_type(
        x.dtype, [&]<class T>(T) { return params.plan.weighted<T>(value, factor, w); });
    const float z = arith::load(gate, gate_start + i * gate.strides[3]);
    arith::store(out, out_start + i * out.strides[3],
                 arith::apply_gate(weighted, z, params.problem.activation));
  }
}

template <class T, int vectors>
__global__ void __launch_bounds__(block_threads)
    fast_gated_norm_kernel(const __grid_constant__ GatedParams params) {
  const GatedNormInputs& in = params.problem.in;
  std::array<RowPart<T, vectors>, rows_each> xs{};
  std::array<RowPart<T, vectors>, rows_each> gates{};
  std::array<T*, rows_each> targets{};
#pragma unroll
  for (int turn = 0; turn < rows_each; ++turn) {
    const unsigned row = fast_row(blockIdx.x, turn);
    if (row >= params.rows) continue;
    const RowPlace place = RowPlace::of(row, in.x);
    xs[turn] = load_part<vectors>(place.in<const T>(in.x));
    gates[turn] = load_part<vectors>(place.in<const T>(in.gate));
    targets[turn] = place.in<T>(params.problem.out);
  }
  const auto weights = load_weights<vectors>(in.weight);
#pragma unroll
  for (int turn = 0; turn < rows_each; ++turn) {
    auto y = normalise<T, vectors>(params.plan, xs[turn], weights);
#pragma unroll
    for (int v = 0; v < vectors; ++v) {
      const Floats<vector_size> gate = gates[turn][v].floats();
#pragma unroll
      for (int i = 0; i < vector_size; ++i) {
        y[v][i] = arith::apply_gate(y[v][i], gate[i], params.problem.activation);
      }
      if (targets[turn] != nullptr) store_floats(targets[turn] + v * vector_span, y[v]);
    }
  }
}

}  // namespace

void gated_rms_norm(const GatedNormProblem& problem, const arith::NormPlan& plan,
                    const Context& context) {
  const GatedNormInputs& in = problem.in;
  const GatedParams params{problem, plan, row_count(in.x)};
  const Launcher launcher(in.x.device, context);
  const bool fast = has_fast_rows(in.x, problem.out, plan) && in.gate.dtype == in.x.dtype &&
                    moves_in_groups(in.gate, vector_size) &&
                    moves_in_groups(in.weight, vector_size);
  if (!fast) {
    return launcher.launch(gated_norm_kernel, blocks_of_warps(params.rows), block_threads, 0,
                           params);
  }
  with_fast_shape(in.x, [&]<class T>(T, auto vectors) {
    launcher.launch(fast_gated_norm_kernel<T, vectors>, ceil_div(params.rows, block_rows),
                    block_threads, 0, params);
  });
}

}  // namespace lastbit::cuda
