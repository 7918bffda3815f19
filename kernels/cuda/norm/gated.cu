// The gated RMS norm, in one pass over x and the gate. rows.cuh describes the two forms.
#include "kernels/cuda/norm/norm.hpp"
#include "kernels/cuda/norm/rows.cuh"
#include "kernels/cuda/rope/usual.cuh"

namespace lastbit::cuda {
namespace {

using namespace norm;

struct GatedParams {
  GatedNormProblem problem;
  arith::NormPlan plan;
  Index rows;
  RowFinder finder;  ///< for the fast form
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

__device__ __forceinline__ void apply_gates(Floats<vector_size>& y,
                                            const Floats<vector_size>& gates,
                                            Activation activation) {
  float largest = 0;
#pragma unroll
  for (const float gate : gates) largest = fmaxf(largest, fabsf(gate));
  if (largest <= arith::largest_moderate_gate) {
#pragma unroll
    for (int i = 0; i < vector_size; ++i)
      y[i] = arith::apply_moderate_gate(y[i], gates[i], activation);
  } else {
#pragma unroll
    for (int i = 0; i < vector_size; ++i) y[i] = arith::apply_gate(y[i], gates[i], activation);
  }
}

/// Whether a call is Qwen3.5's: SiLU, a weight of x's dtype, and a rounding after each step.
bool is_usual(const GatedNormProblem& problem, const arith::NormPlan& plan) {
  return problem.activation == Activation::silu && problem.in.weight.dtype == problem.in.x.dtype &&
         plan.weight_offset == 0 && plan.round_normalised && plan.round_weighted;
}

/// `normalise` for a usual call, where one 16-bit instruction weights and rounds two elements.
template <class T, int vectors>
__device__ __forceinline__ Tile<vectors, vector_size> normalise_in_pairs(
    const arith::NormPlan& plan, const RowPart<T, vectors>& x, const T* weight) {
  const RowPart<T, vectors> weights = load_part<vectors>(weight + RowPlace::first_column());
  const float factor = fast_row_factor<T, vectors>(plan, x);
  Tile<vectors, vector_size> y;
  unrolled<vectors>([&](int v) {
    Floats<vector_size> normed = x[v].floats();
    unrolled<vector_size>([&](int i) { normed[i] = arith::mul_rn(normed[i], factor); });
    auto pairs = Packed<T, vector_size>::of(normed);
    unrolled<vector_size / 2>(
        [&](int i) { pairs.words[i] = TwoLanes<T>::mul_rn(weights[v].words[i], pairs.words[i]); });
    y[v] = pairs.floats();
  });
  return y;
}

/// One row to half a warp keeps the registers few, and so many warps at work on the arithmetic.
/// That arithmetic, not memory, is what binds a call that is not `usual`.
template <class T, int vectors, bool usual>
__global__ void __launch_bounds__(fast_threads)
    fast_gated_norm_kernel(const __grid_constant__ GatedParams params) {
  const GatedNormInputs& in = params.problem.in;
  RowPart<T, vectors> x{};
  RowPart<T, vectors> gates{};
  T* target = nullptr;
  if (const unsigned row = fast_row(blockIdx.x); row < params.rows) {
    const RowPlace place = params.finder.place(row);
    x = load_part<vectors>(place.in<const T>(in.x));
    gates = load_part<vectors>(place.in<const T>(in.gate));
    target = place.in<T>(params.problem.out);
  }
  auto y = usual ? normalise_in_pairs<T, vectors>(params.plan, x, elements<const T>(in.weight))
                 : normalise<T, vectors>(params.plan, x, load_weights<vectors>(in.weight));
#pragma unroll
  for (int v = 0; v < vectors; ++v) {
    apply_gates(y[v], gates[v].floats(), usual ? Activation::silu : params.problem.activation);
    if (target != nullptr) store_floats(target + v * vector_span, y[v]);
  }
}

}  // namespace

void gated_rms_norm(const GatedNormProblem& problem, const arith::NormPlan& plan,
                    const Context& context) {
  const GatedNormInputs& in = problem.in;
  GatedParams params{problem, plan, row_count(in.x)};
  const Launcher launcher(in.x.device, context);
  const bool fast = has_fast_rows(in.x, problem.out, plan) && in.gate.dtype == in.x.dtype &&
                    moves_in_groups(in.gate, vector_size) &&
                    moves_in_groups(in.weight, vector_size);
  if (!fast) {
    return launcher.launch(gated_norm_kernel, blocks_of_warps(params.rows), block_threads, 0,
                           params);
  }
  params.finder = RowFinder::of(in.x);
  with_fast_shape(in.x, [&]<class T>(T, auto vectors) {
    launcher.launch(is_usual(problem, plan) ? fast_gated_norm_kernel<T, vectors, true>
                                            : fast_gated_norm_kernel<T, vectors, false>,
                    ceil_div(params.rows, rows_together), fast_threads, 0, params);
  });
}

}  // namespace lastbit::cuda
