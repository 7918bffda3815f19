// `finish`: the gradients of a chunk's tokens, once `scan` has left its state and that state's
// gradient. The names and the order of every sum are those of `ChunkGradients` in the twin.
#include "kernels/cuda/gdn/backward/block.cuh"
#include "kernels/cuda/gdn/backward/state_sum.cuh"

namespace lastbit::cuda::backward {
namespace {

using arith::add_rn;
using arith::mul_rn;

/// Takes `gradient` back through the l2norm of `input`. `dots` are those of their rows.
__device__ __noinline__ void back_through_l2norm(SharedMatrix input, Column norms, Column dots,
                                                 SharedMatrix gradient, int cols) {
  assign(gradient, cols, [&](int row, int col) {
    const float r = norms[row];
    const float d_squares = arith::squares_gradient(r, dots[row]);
    return each([=](float in, float dy) { return arith::l2norm_gradient(in, dy, r, d_squares); },
                input.load(row, col), gradient.load(row, col));
  });
}

class Finish : Block {
 public:
  using Block::Block;

  __device__ __forceinline__ void run() const {
    start_copy(record.delta(), y);
    for_scalars([](float& wanted, float kept) { wanted = kept; });
    load_tokens({window.d_out, tokens}, x, record.value_cols);
    const Triangle d_scores = Triangle::product(x, y, value_size);
    const Triangle d_qk = d_scores * decays();

    find_d_q(d_qk);
    multiply_by_stream(1, x, record.d_state(), value_size, z, y);  // d_k_to_end
    const float d_chunk_decay = StateSum(orders.state, key_size, value_size, z).of(record);
    start_d_k(d_qk);
    const Triangle d_l = back_through_solves();
    find_d_v();
    const Triangle d_kk = back_through_decays(d_scores, d_l);
    row_dots(arith::strided_sum_order, key_size, y, z, start_by_w, beta);
    __syncthreads();  // Every warp has read x.
    d_kk.store(x);
    finish_d_k();
    if (warp_index() == 0) find_d_g(d_chunk_decay);
  }

 private:
  // These two put q or k, after its l2norm, in z.
  __device__ __forceinline__ void load_q() const {
    load_tokens({window.q, key_tokens}, z, record.key_cols, q_norm, window.plan.scale);
  }
  __device__ __forceinline__ void load_k() const {
    load_tokens({window.k, key_tokens}, z, record.key_cols, k_norm);
  }

  /// From d_out in x. Leaves delta on its way to x.
  __device__ __forceinline__ void find_d_q(const Triangle& d_qk) const {
    multiply_by_stream(1, x, record.state(), value_size, z, y);  // d_q_from_start
    d_qk.store(x);
    load_q();
    row_dots(orders.over_keys, key_size, y, z, start_by_q);
    load_k();
    multiply_by_triangle<Form::a_b>(x, z, record.key_cols, [&](int row, int col, const auto& p) {
      y.store(row, col, mul(add(mul(y.load(row, col), from_start[row]), p), window.plan.scale));
    });
    start_copy(record.delta(), x);
    back_through_norm(window.q, q_norm, orders.norm, window.d_q, record.d_q());
  }

  /// From d_k_to_end in y. The record gets the two terms of d_k that do not come through the
  /// solves.
  __device__ __forceinline__ void start_d_k(const Triangle& d_qk) const {
    d_qk.store(x);
    load_k();
    row_dots(orders.over_keys, key_size, y, z, d_to_end);
    load_q();
    multiply_by_triangle<Form::at_b>(x, z, record.key_cols, [&](int row, int col, const auto& p) {
      record.d_k().store(row, col, add(mul(y.load(row, col), to_end[row]), p));
    });
  }

  /// Leaves d_v_beta in x and d_w_rhs in y, and returns d_l.
  __device__ __forceinline__ Triangle back_through_solves() const {
    start_copy(record.d_delta(), x);
    multiply_by_stream(-1, x, record.state(), value_size, z, y);  // d_w
    const Triangle kk = Triangle::load(record.kk());
    transpose_squares(x, value_size);
    solve<Direction::back>(kk * decays());
    start_copy(record.w(), z);
    const Triangle by_w = Triangle::product(y, z, key_size);
    start_copy(record.u(), z);
    const Triangle by_u = Triangle::product(x, z, value_size);
    return Triangle::of([&](int entry, int row, int col) {
      return col < row ? add_rn(-by_w.entries[entry], -by_u.entries[entry]) : 0.0F;
    });
  }

  /// From d_v_beta in x, which is then free.
  __device__ __forceinline__ void find_d_v() const {
    load_tokens({window.v, tokens}, z, record.value_cols);
    row_dots(orders.beta_values, value_size, x, z, beta_by_v);
    scale_rows(x, beta, x, record.value_cols);
    store_tokens(x, {window.d_v, tokens});
  }

  /// Sums the rows and columns of d_log_decay, by way of x. Leaves k in z, and returns d_kk.
  __device__ __forceinline__ Triangle back_through_decays(const Triangle& d_scores,
                                                          const Triangle& d_l) const {
    const Triangle by_scores = d_scores * Triangle::load(record.qk());
    const Triangle by_l = d_l * Triangle::load(record.kk());
    const Triangle decay = decays();
    const Triangle d_decay = Triangle::of(
        [&](int entry, int, int) { return add_rn(by_scores.entries[entry], by_l.entries[entry]); });
    __syncthreads();
    (d_decay * decay).store(x);
    __syncthreads();
    // Four lanes take row i, and column i from the transpose.
    const int i = threadIdx.x / 4;
    const auto masked = [&](int first, int col, int least, int most) {
      const auto keep = [=](float term, int j) { return least <= j && j <= most ? term : 0.0F; };
      return each(keep, x.load(i, first + col), std::array{col, col + 1, col + 2, col + 3});
    };
    const float column = strided_sum(chunk, [&](int col) { return masked(chunk, col, i, chunk); });
    // In `arith::square_row_order`, thread t of 32 chains terms t and t + 32.
    const auto of_threads = [&](int t) {
      return add(add({}, masked(0, t, 0, i)), masked(0, t + 32, 0, i));
    };
    const int t = threadIdx.x % 4 * 4;
    const float row = fold(
        each([](float sum) { return warp_fold<4>(sum); }, add(of_threads(t), of_threads(t + 16))));
    if (t == 0) {
      decay_rows[i] = row;
      decay_columns[i] = arith::sub_rn(0.0F, column);
    }
    load_k();
    return d_l * decay;
  }

  /// From d_kk in x, d_w_rhs in y and k in z.
  __device__ __forceinline__ void finish_d_k() const {
    multiply_by_triangle<Form::a_b>(x, z, record.key_cols, [&](int row, int col, const auto& p) {
      y.store(row, col, add(mul(y.load(row, col), from_start[row]), p));  // d_k_beta
    });
    row_dots(orders.beta_keys, key_size, y, z, beta_by_k);
    if (lane_index() < own_rows) {
      const int i = first_own_row() + lane_index();
      store_scalar(window.problem.gradients.beta, i, add_rn(beta_by_k[i], beta_by_v[i]));
    }
    scale_rows(z, beta, z, record.key_cols);
    multiply_by_triangle<Form::at_b>(x, z, record.key_cols, [&](int row, int col, const auto& p) {
      const Floats<4> so_far = add(record.d_k().load(row, col), p);
      y.store(row, col, add(so_far, mul(y.load(row, col), beta[row])));
    });
    back_through_norm(window.k, k_norm, orders.key_norm, window.d_k, record.d_k());
  }

  /// Takes y from the gradient of q or k after l2norm to that before it, and stores it. Where heads
  /// are grouped, it waits in the record for the others of its group.
  __device__ __forceinline__ void back_through_norm(const TokenView& input, Column norms,
                                                    arith::SumOrder order,
                                                    const TokenView& gradient,
                                                    const Matrix& in_record) const {
    if (window.problem.l2norm) {
      load_tokens({input, key_tokens}, z, record.key_cols);
      row_dots(order, key_size, y, z, d_norms);
      back_through_l2norm(z, norms, d_norms, y, record.key_cols);
    }
    if (window.problem.sizes.key_heads == window.problem.sizes.value_heads) {
      store_tokens(y, {gradient, tokens});
    } else {
      copy(y, in_record);
    }
  }

  /// By one warp. The scan runs from the last token to the first.
  __device__ __forceinline__ void find_d_g(float d_chunk_decay) const {
    const auto d_log_to_end = [&](int i) { return mul_rn(d_to_end[i], to_end[i]); };
    const float by_all_tokens = warp_sum(orders.over_tokens, chunk, d_log_to_end);
    const auto d_gamma = [&](int i) {
      const float decay = from_start[i];
      float sum = -d_log_to_end(i);
      if (i == chunk - 1) sum = add_rn(add_rn(mul_rn(d_chunk_decay, decay), sum), by_all_tokens);
      sum = add_rn(add_rn(sum, mul_rn(start_by_q[i], decay)), mul_rn(start_by_w[i], decay));
      return add_rn(add_rn(sum, decay_columns[i]), decay_rows[i]);
    };
    const int i = chunk - 1 - lane_index();
    const Floats<2> d_g = warp_scan_of_64({d_gamma(i), d_gamma(i - warp_size)}, orders.scan_width);
    store_scalar(window.problem.gradients.g, i, d_g[0]);
    store_scalar(window.problem.gradients.g, i - warp_size, d_g[1]);
  }

  __device__ __forceinline__ void store_scalar(const View& view, int i, float value) const {
    if (view.given() && i < tokens.count) arith::store(view, tokens.offset(view, i), value);
  }

  // Sums along rows. `a_by_b` is the term of a's gradient that comes by way of b.
  Column decay_rows{scalar_count};
  Column decay_columns{scalar_count + 1};
  Column start_by_w{scalar_count + 2};
  Column start_by_q{scalar_count + 3};
  Column d_to_end{scalar_count + 4};
  Column d_norms{scalar_count + 5};
  static_assert(scalar_count + 6 == Column::count);
  // These two are needed only between the gradients of the two norms.
  Column beta_by_v = d_norms;
  Column beta_by_k = q_norm;
};

/// A block adds up the gradients of one chunk of one key head, from the value heads that share it.
/// Each is first rounded to the input's dtype, as that of eager's copy of the key head is.
__global__ void __launch_bounds__(block_threads)
    group_kernel(const __grid_constant__ Window window) {
  const GdnSizes& sizes = window.problem.sizes;
  const Index c = window.begin + blockIdx.x / 2 / sizes.key_heads;
  const Index key_head = blockIdx.x / 2 % sizes.key_heads;
  const bool of_q = blockIdx.x % 2 == 0;
  const Index n = window.sequence_of(c);
  if (n < 0) return;
  const auto heads = static_cast<int>(sizes.value_heads / sizes.key_heads);
  const Record first = window.record(c, key_head * heads);
  const Matrix sums = of_q ? first.d_q() : first.d_k();
  const TokenView& view = of_q ? window.d_q : window.d_k;
  // `arith::group_sum_order`: accumulator a chains heads a, a + 4, and so on.
  const auto group_sum = [&](int offset) {
    Floats<4> total{};
    for (int first_head = 0; first_head < std::min(heads, 4); ++first_head) {
      Floats<4> sum{};
#pragma unroll 1
      for (int head = first_head; head < heads; head += 4) {
        const Floats<4> x = load_floats<4>(sums.data + offset + head * first.floats());
        sum =
            add(sum, each([&](float element) { return arith::round_to(view.dtype, element); }, x));
      }
      total = add(total, sum);
    }
    return total;
  };
  const Tokens tokens = window.tokens(n, c, key_head);
#pragma unroll 1
  for (int row = warp_index(); row < tokens.count; row += block_warps) {
    for (int col = 4 * lane_index(); col < view.shape[3]; col += tile_cols) {
      store_tile(view, tokens.offset(view, row), 0, col, 1, view.aligned,
                 Tile<1, 4>{group_sum(row * sums.stride + col)});
    }
  }
}

}  // namespace

void launch_finish(const Launcher& launcher, const Window& window) {
  launch_on_chunks<Finish>(launcher, window);
  const GdnSizes& sizes = window.problem.sizes;
  if (sizes.key_heads == sizes.value_heads) return;
  launcher.launch(group_kernel, 2 * (window.end - window.begin) * sizes.key_heads, block_threads, 0,
                  window);
}

}  // namespace lastbit::cuda::backward
