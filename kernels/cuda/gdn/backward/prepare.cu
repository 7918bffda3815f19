// `prepare`: the forward pass over a chunk as far as it goes without the state, and the two terms
// of the gradients that come from d_out alone.
#include "kernels/arith/rsqrt.hpp"
#include "kernels/cuda/gdn/backward/block.cuh"

namespace lastbit::cuda::backward {
namespace {

class Prepare : Block {
 public:
  using Block::Block;

  __device__ __forceinline__ void run() const {
    const float gate = load_gate();
    load_tokens({window.k, key_tokens}, x, record.key_cols);
    find_decays(gate);
    find_norms(x, k_norm);
    for_rows(
        record.key_cols, [&](int row, int col) { return mul(x.load(row, col), k_norm[row]); },
        [&](int row, int col, const Floats<4>& k) {
          x.store(row, col, k);
          record.k_to_end().store(row, col, mul(k, to_end[row]));
        });
    const Triangle decay = decays();
    if (!window.for_checkpoint) find_terms_of_d_out(decay);
    find_w_and_u(decay);
    for_scalars([](float found, float& kept) { kept = found; });
  }

 private:
  /// The first 64 threads get a token's g, and the next 64 its beta.
  [[nodiscard]] __device__ __forceinline__ float load_gate() const {
    const View& view = threadIdx.x < chunk ? window.problem.in.g : window.problem.in.beta;
    const int token = threadIdx.x % chunk;
    const bool exists = threadIdx.x < 2 * chunk && token < tokens.count;
    return exists ? arith::load(view, tokens.offset(view, token)) : 0.0F;
  }

  __device__ __forceinline__ void find_decays(float gate) const {
    if (threadIdx.x < chunk) gamma[threadIdx.x] = gate;
    if (threadIdx.x / chunk == 1) beta[threadIdx.x % chunk] = gate;
    __syncthreads();
    if (warp_index() == 0) scan_gates();
    __syncthreads();
  }

  __device__ __forceinline__ void scan_gates() const {
    const Floats<2> g{gamma[lane_index()], gamma[lane_index() + warp_size]};
    const Floats<2> sums = warp_scan_of_64(g, orders.scan_width);
    const float last = __shfl_sync(all_lanes, sums[1], warp_size - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = lane_index() + half * warp_size;
      gamma[i] = sums[half];
      from_start[i] = arith::cuda_exp(sums[half]);
      to_end[i] = arith::cuda_exp(arith::sub_rn(last, sums[half]));
    }
  }

  /// The factors of the l2norm of q or k: ones, if the call asks for none.
  __device__ __forceinline__ void find_norms(SharedMatrix rows, Column norms) const {
    const bool l2norm = window.problem.l2norm;
    if (l2norm) row_dots(orders.norm, key_size, rows, rows, norms);
    if (lane_index() < own_rows) {
      const int i = first_own_row() + lane_index();
      norms[i] = l2norm ? arith::cuda_rsqrt(arith::add_rn(norms[i], arith::l2norm_epsilon)) : 1.0F;
    }
    __syncwarp();
  }

  /// With k in x, which stays there.
  __device__ __forceinline__ void find_terms_of_d_out(const Triangle& decay) const {
    load_tokens({window.q, key_tokens}, y, record.key_cols);
    find_norms(y, q_norm);
    assign(y, record.key_cols, [&](int row, int col) {
      return mul(mul(y.load(row, col), q_norm[row]), window.plan.scale);
    });
    const Triangle qk = Triangle::product(y, x, key_size);
    qk.store(record.qk());

    // The state's term, transposed: d_out^T (q from_start)
    load_tokens({window.d_out, tokens}, z, record.value_cols);
    scale_rows(y, from_start, y, record.key_cols);
    __syncthreads();
#pragma unroll 1
    for (int first_row = 0; first_row < value_size; first_row += chunk) {
#pragma unroll 1
      for (int first_col = 0; first_col < record.key_cols; first_col += tile_cols) {
        Fragment fragment;
        fragment.add_terms(z(0, first_row), y(0, first_col), chunk);
        fragment.finish(first_col, [&](int row, int col, const Floats<4>& term) {
          record.d_state().store(first_row + row, col, term);
        });
      }
    }
    __syncthreads();

    // delta's term: scores^T d_out
    (qk * decay).store(y);
    multiply_by_triangle<Form::at_b>(
        y, z, record.value_cols,
        [&](int row, int col, const Floats<4>& term) { record.d_delta().store(row, col, term); });
  }

  /// From k in x.
  __device__ __forceinline__ void find_w_and_u(const Triangle& decay) const {
    scale_rows(x, beta, y, record.key_cols);
    const Triangle kk = Triangle::product(y, x, key_size);
    if (!window.for_checkpoint) kk.store(record.kk());
    scale_rows(y, from_start, y, record.key_cols);
    load_tokens({window.v, tokens}, x, record.value_cols, beta);
    solve<Direction::forward>(kk * decay);
    copy(x, record.u());
    copy(y, record.w());
  }
};

}  // namespace

void launch_prepare(const Launcher& launcher, const Window& window) {
  launch_on_chunks<Prepare>(launcher, window);
}

}  // namespace lastbit::cuda::backward
