// The recurrent rule. A decode step reads and writes the state once and does little else, so the
// aim is a copy's speed. A block keeps a panel of the state's columns in registers for the whole
// sequence. torch sums a column with 16 accumulators, of which number r takes rows r, r + 16, ...;
// here that is one thread's share, so only the 16 partial sums go through shared memory.
#include "kernels/arith/exp.hpp"
#include "kernels/arith/rsqrt.hpp"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/gdn/gdn.hpp"
#include "kernels/cuda/gdn/sequences.cuh"

namespace lastbit::cuda {
namespace {

using arith::add_rn;
using arith::mul_rn;

constexpr int accumulators = 4 * arith::state_sum_order.threads;
constexpr int cols = 64;  // of a panel
constexpr int block_threads = accumulators * cols / 4;
using Quad = Floats<4>;

struct RecurrentParams {
  GdnProblem problem;
  arith::GdnPlan plan;
  unsigned panels;
  unsigned group;        ///< value heads for each key head
  bool initial_grouped;  ///< and FP32
  bool final_grouped;
};

/// One warp puts a row of q or k in shared memory, normalised and then multiplied by `scale`.
template <int capacity>
__device__ void stage_row(const RecurrentParams& params, const View& view, Index offset,
                          Index length, float scale, float* row) {
  const int lane = static_cast<int>(threadIdx.x) % warp_size;
  const auto size = static_cast<int>(view.shape[3]);
  Floats<capacity / warp_size> x{};
  arith::with_float_type(view.dtype, [&]<class T>(T) {
#pragma unroll
    for (int i = 0; i < capacity / warp_size; ++i) {
      const int at = lane + i * warp_size;
      if (at < size) x[i] = arith::widen(elements<const T>(view)[offset + at * view.strides[3]]);
    }
  });
  float factor = 1;
  if (params.problem.l2norm) {
#pragma unroll
    for (int i = 0; i < capacity / warp_size; ++i) row[lane + i * warp_size] = mul_rn(x[i], x[i]);
    __syncwarp();
    const auto square = [row](int i) { return row[i]; };
    const float sum =
        size == 128 ? warp_sum_of_128(load_floats<4>(row + 4 * lane))
                    : warp_sum(params.plan.orders(params.problem.sizes, length).norm, size, square);
    factor = arith::cuda_rsqrt(add_rn(sum, arith::l2norm_epsilon));
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < capacity / warp_size; ++i) {
    row[lane + i * warp_size] = mul_rn(mul_rn(x[i], factor), scale);
  }
}

/// `arith::state_sum_order`, from the accumulators on: chain four for each thread, then fold.
__device__ float finish_sum(const std::array<Floats<cols>, accumulators>& partial, int col) {
  const auto chain = [&](int y) {
    return add_rn(add_rn(add_rn(partial[y][col], partial[y + 4][col]), partial[y + 8][col]),
                  partial[y + 12][col]);
  };
  return add_rn(add_rn(chain(0), chain(2)), add_rn(chain(1), chain(3)));
}

template <int capacity>
__global__ void __launch_bounds__(block_threads, capacity > 128 ? 1 : 4)
    recurrent_kernel(const __grid_constant__ RecurrentParams params) {
  constexpr int rows = capacity / accumulators;
  alignas(16) __shared__ std::array<Floats<capacity>, 2> vectors;  // q and k
  alignas(16) __shared__ std::array<Floats<cols>, accumulators> partial;
  alignas(16) __shared__ Floats<cols> deltas;
  __shared__ float shared_decay;

  const GdnProblem& problem = params.problem;
  const GdnInputs& in = problem.in;
  const auto heads = static_cast<unsigned>(problem.sizes.value_heads);
  const unsigned head = blockIdx.x / params.panels % heads;
  const unsigned n = blockIdx.x / params.panels / heads;
  const auto first_col = static_cast<int>(blockIdx.x % params.panels * cols);
  const Sequence sequence = problem.sequence(n);
  if (!problem.takes(sequence.length)) return;
  if (!has_slot(problem, n)) return fill_missing_output(problem, n, head, first_col, cols);

  const auto thread = static_cast<int>(threadIdx.x);
  const int first_row = thread / (cols / 4);
  const int quad = thread % (cols / 4) * 4;
  const int col = first_col + quad;
  const int own_rows =
      (static_cast<int>(problem.sizes.key_size) - first_row + accumulators - 1) / accumulators;
  const Index slot = problem.slot(n);

  std::array<Quad, rows> state{};
  if (const View& view = in.initial_state; view.given() && col < view.shape[3]) {
    const Index start = view.offset(slot, head, first_row);
    const Index step = accumulators * view.strides[2];
    if (params.initial_grouped) {
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        if (i < own_rows)
          state[i] = load_floats<4>(elements<const float>(view) + start + col + i * step);
      }
    } else {
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        if (i < own_rows) state[i] = load_columns<4>(view, start + i * step, col, false);
      }
    }
  }
  const auto share_products = [&](const Floats<capacity>& weights) {
    Quad sums{};
#pragma unroll
    for (int i = 0; i < 4 * rows; ++i) {
      sums[i % 4] = add_rn(sums[i % 4],
                           mul_rn(state[i / 4][i % 4], weights[first_row + i / 4 * accumulators]));
    }
    store_floats(&partial[first_row][quad], sums);
  };

  // The first three warps stage q, k and the decay, and the last `cols` threads each finish one
  // column's sums.
  const int own_col = thread - (block_threads - cols);
  const bool finishes = own_col >= 0 && first_col + own_col < problem.sizes.value_size;
#pragma unroll 1
  for (Index t = sequence.start; t < sequence.start + sequence.length; ++t) {
    float v = 0;
    float beta = 0;
    if (finishes) {
      v = arith::load(in.v, in.v.offset(sequence.row, t, head, first_col + own_col));
      beta = arith::load(in.beta, in.beta.offset(sequence.row, t, head));
    }
    if (const int warp = thread / warp_size; warp < 2) {
      const View& view = warp == 0 ? in.q : in.k;
      stage_row<capacity>(params, view, view.offset(sequence.row, t, head / params.group),
                          sequence.length, warp == 0 ? params.plan.scale : 1.0F,
                          vectors[warp].data());
    } else if (warp == 2) {
      const float decay = arith::cuda_exp(arith::load(in.g, in.g.offset(sequence.row, t, head)));
      if (thread % warp_size == 0) shared_decay = decay;
    }
    __syncthreads();
    const float decay = shared_decay;
#pragma unroll
    for (int i = 0; i < 4 * rows; ++i) state[i / 4][i % 4] = mul_rn(state[i / 4][i % 4], decay);
    share_products(vectors[1]);
    __syncthreads();
    if (own_col >= 0)
      deltas[own_col] = mul_rn(arith::sub_rn(v, finish_sum(partial, own_col)), beta);
    __syncthreads();
    const Quad delta = load_floats<4>(&deltas[quad]);
#pragma unroll
    for (int i = 0; i < 4 * rows; ++i) {
      float& entry = state[i / 4][i % 4];
      entry = add_rn(entry, mul_rn(vectors[1][first_row + i / 4 * accumulators], delta[i % 4]));
    }
    share_products(vectors[0]);
    __syncthreads();
    if (finishes) {
      const View& out = problem.out.out;
      arith::store(out, out.offset(sequence.row, t, head, first_col + own_col),
                   finish_sum(partial, own_col));
    }
  }
  if (const View& view = problem.out.final_state; view.given()) {
    store_tile_as<float>(view, view.offset(slot, head, first_row), accumulators * view.strides[2],
                         col, own_rows, params.final_grouped, state);
  }
}

}  // namespace

void recurrent_gdn(const GdnProblem& given, const arith::GdnPlan& plan, const Context& context) {
  const GdnSizes& sizes = given.sizes;
  if (sizes.value_heads * sizes.value_size == 0) return;
  Launcher launcher(given.in.q.device, context);
  const View& initial = given.in.initial_state;
  RecurrentParams params{given,
                         plan,
                         static_cast<unsigned>(ceil_div(sizes.value_size, cols)),
                         static_cast<unsigned>(sizes.value_heads / sizes.key_heads),
                         initial.dtype == DType::float32 && moves_in_groups(initial, 4),
                         moves_in_groups(given.out.final_state, 4)};
  if (const std::size_t bytes = packing_bytes(given); bytes > 0) {
    check_packing(launcher, params.problem, plan.chunk, launcher.scratch(bytes));
  }
  auto* kernel = recurrent_kernel<max_head_size>;
  if (sizes.key_size <= 128) kernel = recurrent_kernel<128>;
  if (sizes.key_size <= 64) kernel = recurrent_kernel<64>;
  launcher.launch(kernel, sizes.sequences * sizes.value_heads * params.panels, block_threads, 0,
                  params);
}

}  // namespace lastbit::cuda
