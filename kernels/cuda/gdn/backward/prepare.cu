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
    find_decays();
    load_keys();
    if (!window.for_checkpoint) {
      load_queries();
      find_terms_of_d_out();
    }
    find_w_and_u();
    for (int i = threadIdx.x; i < 6 * chunk; i += block_threads) {
      reinterpret_cast<float*>(&record.scalars())[i] = reinterpret_cast<const float*>(&scalars)[i];
    }
  }

 private:
  /// The results are ready after the next barrier.
  __device__ __forceinline__ void find_decays() const {
    static_assert(block_threads == 2 * chunk);
    const bool of_g = threadIdx.x < chunk;
    const View& view = of_g ? window.problem.in.g : window.problem.in.beta;
    const int token = threadIdx.x % chunk;
    (of_g ? scalars.gamma : scalars.beta)[token] =
        token < tokens.count ? arith::load(view, tokens.offset(view, token)) : 0.0F;
    __syncthreads();
    if (warp_index() > 0) return;
    const Floats<2> g{scalars.gamma[lane_index()], scalars.gamma[lane_index() + warp_size]};
    const Floats<2> gamma = warp_scan_of_64(g, orders.scan_width);
    const float last = __shfl_sync(all_lanes, gamma[1], warp_size - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = lane_index() + half * warp_size;
      scalars.gamma[i] = gamma[half];
      scalars.from_start[i] = arith::cuda_exp(gamma[half]);
      scalars.to_end[i] = arith::cuda_exp(arith::sub_rn(last, gamma[half]));
    }
  }

  /// Loads q or k as it is, and finds the factors of its l2norm: ones, if the call asks for none.
  __device__ __forceinline__ void load_with_norms(const TokenView& view, const Matrix& to,
                                                  Column& norms) const {
    const bool l2norm = window.problem.l2norm;
    load_tokens(view, key_tokens(), to, record.key_cols);
    if (l2norm) row_dots(orders.norm, key_size, to, to, norms, workspace);
    if (const unsigned i = threadIdx.x; i < chunk) {
      norms[i] = l2norm ? arith::cuda_rsqrt(arith::add_rn(norms[i], arith::l2norm_epsilon)) : 1.0F;
    }
    __syncthreads();
  }

  /// Leaves k in x.
  __device__ __forceinline__ void load_keys() const {
    load_with_norms(window.k, x, scalars.k_norm);
    for_rows(
        record.key_cols,
        [&](int row, int col) { return mul(x.load(row, col), scalars.k_norm[row]); },
        [&](int row, int col, const Floats<4>& k) {
          x.store(row, col, k);
          if (!window.for_checkpoint) record.k().store(row, col, k);
          record.k_to_end().store(row, col, mul(k, scalars.to_end[row]));
        });
    const auto kk = square_product({x, scalars.beta}, x, key_size);
#pragma unroll
    for (int i = 0; i < 8; ++i) record.kk().store(Square::row(i), Square::col(0), kk.at(i, 0));
  }

  /// Leaves q in y.
  __device__ __forceinline__ void load_queries() const {
    load_with_norms(window.q, y, scalars.q_norm);
    for_rows(
        record.key_cols,
        [&](int row, int col) {
          return mul(mul(y.load(row, col), scalars.q_norm[row]), window.plan.scale);
        },
        [&](int row, int col, const Floats<4>& q) {
          y.store(row, col, q);
          record.q().store(row, col, q);
        });
    const auto qk = square_product(y, x, key_size);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = Square::row(i);
      record.qk().store(row, Square::col(0), qk.at(i, 0));
      record.scores().store(row, Square::col(0), mul(qk.at(i, 0), decays(row, Square::col(0))));
    }
  }

  __device__ __forceinline__ void find_terms_of_d_out() const {
    load_tokens(window.d_out, tokens, record.d_out(), record.value_cols);
    const auto multiply = [&](const Operand& a, int rows, const Matrix& to) {
      product<Form::at_b>(a, record.d_out(), rows, record.value_cols, chunk, workspace.stages,
                          [&](int row, int col, const Floats<4>& p) { to.store(row, col, p); });
    };
    multiply(record.scores(), chunk, record.d_delta());
    multiply({y, scalars.from_start}, record.key_cols, record.d_state());
  }

  __device__ __forceinline__ void find_w_and_u() const {
    assign(x, record.key_cols, [&](int row, int col) {
      return mul(mul(x.load(row, col), scalars.beta[row]), scalars.from_start[row]);
    });
    load_tokens(window.v, tokens, y, record.value_cols);
    copy({y, scalars.beta}, y, record.value_cols);
    solve<Direction::forward>();
    copy(x, record.w(), record.key_cols);
    copy(y, record.u(), record.value_cols);
  }
};

}  // namespace

void launch_prepare(const Launcher& launcher, const Window& window) {
  launch_on_chunks<Prepare>(launcher, window);
}

}  // namespace lastbit::cuda::backward
