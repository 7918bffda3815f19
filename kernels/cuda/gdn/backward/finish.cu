// `finish`: the gradients of a chunk's tokens, once the scans have left its state and that state's
// gradient. The names and the order of every sum are those of `ChunkGradients` in the twin.
#include "kernels/cuda/gdn/backward/block.cuh"

namespace lastbit::cuda::backward {
namespace {

using arith::add_rn;
using arith::mul_rn;

class Finish : Block {
 public:
  using Block::Block;

  __device__ __forceinline__ void run() const {
    for (int i = threadIdx.x; i < 6 * chunk; i += block_threads) {
      reinterpret_cast<float*>(&scalars)[i] = reinterpret_cast<const float*>(&record.scalars())[i];
    }
    back_through_solves();
    back_through_decays();
    find_d_v();
    const float d_chunk_decay = find_d_k();
    find_d_q();
    if (warp_index() == 0) find_d_g(d_chunk_decay);
    if (warp_index() == 1) find_d_beta();
  }

 private:
  /// to = step(row, col, the product's elements there), for a [64, K] product.
  template <Form form, class Step>
  __device__ __forceinline__ void multiply(const Matrix& to, const Operand& a, const Operand& b,
                                           int depth, const Step& step) const {
    product<form>(
        a, b, chunk, record.key_cols, depth, workspace.stages,
        [&](int row, int col, const Floats<4>& p) { to.store(row, col, step(row, col, p)); });
  }

  /// Leaves d_w_rhs in x and d_v_beta in y.
  __device__ __forceinline__ void back_through_solves() const {
    copy(record.d_delta(), y, record.value_cols);
    multiply<Form::a_bt>(x, y, record.state(), value_size, [](int, int, const Floats<4>& p) {
      return add(negated(p), {});  // a product is never -0
    });
    solve<Direction::back>();
  }

  /// Leaves d_qk and d_kk in the record, and sums the rows and columns of d_log_decay.
  __device__ __forceinline__ void back_through_decays() const {
    const auto by_w = square_product(x, record.w(), key_size);
    const auto by_u = square_product(y, record.u(), value_size);
    const auto d_scores = square_product(record.d_out(), record.delta(), value_size);
    const int col = Square::col(0);
    Tile<8, 4> qk;
    Tile<8, 4> kk;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      qk[i] = record.qk().load(Square::row(i), col);
      kk[i] = record.kk().load(Square::row(i), col);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = Square::row(i);
      const Floats<4> decay = decays(row, col);
      Floats<4> d_l = add(negated(by_w.at(i, 0)), negated(by_u.at(i, 0)));
#pragma unroll
      for (int j = 0; j < 4; ++j) d_l[j] = col + j < row ? d_l[j] : 0.0F;
      record.qk().store(row, col, mul(d_scores.at(i, 0), decay));
      record.kk().store(row, col, mul(d_l, decay));
      Floats<4> d_log_decay = mul(add(mul(d_scores.at(i, 0), qk[i]), mul(d_l, kk[i])), decay);
#pragma unroll
      for (int j = 0; j < 4; ++j) d_log_decay[j] = col + j <= row ? d_log_decay[j] : 0.0F;
      store_floats(&workspace.square[row][col], d_log_decay);
    }
    __syncthreads();
    const auto& square = workspace.square;
    const int i = threadIdx.x % chunk;
    if (threadIdx.x < chunk) {
      decay_rows[i] = arith::ordered_sum<float, 32>(arith::square_row_order, chunk,
                                                    [&](int j) { return square[i][j]; });
    } else {
      decay_columns[i] = arith::ordered_sum<float, 4>(arith::strided_sum_order, chunk,
                                                      [&](int j) { return -square[j][i]; });
    }
    __syncthreads();
  }

  /// From d_v_beta in y, which is then free.
  __device__ __forceinline__ void find_d_v() const {
    const Matrix v = record.u();
    load_tokens(window.v, tokens, v, record.value_cols);
    store_tokens(window.d_v, tokens, {y, scalars.beta});
    row_dots(orders.beta_values, value_size, y, v, beta_by_v, workspace);
  }

  /// From d_w_rhs in x. Returns `sum_of_state`, which it takes while d_state is in the L2 cache.
  __device__ __forceinline__ float find_d_k() const {
    const Operand k_beta{record.k(), scalars.beta};
    row_dots(arith::strided_sum_order, key_size, x, k_beta, start_by_w, workspace);
    // x = d_k_beta
    multiply<Form::a_b>(x, record.kk(), record.k(), chunk, [&](int row, int col, const auto& p) {
      return add(mul(x.load(row, col), scalars.from_start[row]), p);
    });
    row_dots(orders.beta_keys, key_size, x, record.k(), beta_by_k, workspace);
    // y = d_k_to_end
    multiply<Form::a_bt>(y, record.delta(), record.d_state(), value_size,
                         [](int, int, const auto& p) { return p; });
    const float d_chunk_decay = sum_of_state();
    row_dots(orders.over_keys, key_size, y, record.k(), d_to_end, workspace);
    multiply<Form::at_b>(y, record.qk(), record.q(), chunk, [&](int row, int col, const auto& p) {
      return add(mul(y.load(row, col), scalars.to_end[row]), p);
    });
    multiply<Form::at_b>(x, record.kk(), k_beta, chunk, [&](int row, int col, const auto& p) {
      return add(add(y.load(row, col), p), mul(x.load(row, col), scalars.beta[row]));
    });
    back_through_norm(window.k, scalars.k_norm, orders.key_norm, window.d_k, record.k_to_end());
    return d_chunk_decay;
  }

  __device__ __forceinline__ void find_d_q() const {
    // x = d_q_from_start
    multiply<Form::a_bt>(x, record.d_out(), record.state(), value_size,
                         [](int, int, const auto& p) { return p; });
    row_dots(orders.over_keys, key_size, x, record.q(), start_by_q, workspace);
    multiply<Form::a_b>(x, record.qk(), record.k(), chunk, [&](int row, int col, const auto& p) {
      return mul(add(mul(x.load(row, col), scalars.from_start[row]), p), window.plan.scale);
    });
    back_through_norm(window.q, scalars.q_norm, orders.norm, window.d_q, record.w());
  }

  /// Takes x from the gradient of q or k after l2norm to that before it. Where heads are grouped,
  /// it waits in the record for the others of its group.
  __device__ __forceinline__ void back_through_norm(const TokenView& input, const Column& norms,
                                                    arith::SumOrder order,
                                                    const TokenView& gradient,
                                                    const Matrix& in_record) const {
    if (window.problem.l2norm) {
      load_tokens(input, key_tokens(), y, record.key_cols);
      row_dots(order, key_size, x, y, d_norms, workspace);
      assign(x, record.key_cols, [&](int row, int col) {
        const float r = norms[row];
        const float d_squares = arith::squares_gradient(r, d_norms[row]);
        return each(
            [=](float in, float dy) { return arith::l2norm_gradient(in, dy, r, d_squares); },
            y.load(row, col), x.load(row, col));
      });
    }
    if (window.problem.sizes.key_heads == window.problem.sizes.value_heads) {
      store_tokens(gradient, tokens, x);
    } else {
      copy(x, in_record, record.key_cols);
    }
  }

  /// The sum of d_state times state, in `orders.state`. Each thread stands for several of torch's.
  __device__ __forceinline__ float sum_of_state() const {
    const int width = orders.state.width;
    const int height = orders.state.height;
    const int groups_per_row = (value_size + 3) / 4;
    const int groups = key_size * groups_per_row;
    auto& sums = workspace.thread_sums;
    const auto find_thread_sums = [&](const auto& offset_of) {
#pragma unroll 1
      for (int thread = threadIdx.x; thread < width * height; thread += block_threads) {
        Floats<4> accumulators{};
#pragma unroll 8
        for (int group = thread; group < groups; group += width * height) {
          const int offset = offset_of(group);
          accumulators = add(accumulators,
                             mul(record.d_state().load(0, offset), record.state().load(0, offset)));
        }
        sums[thread] = chain(accumulators);
      }
    };
    if (value_size == record.value_cols) {
      find_thread_sums([](int group) { return 4 * group; });
    } else {
      find_thread_sums([&](int group) {
        return group / groups_per_row * record.value_cols + group % groups_per_row * 4;
      });
    }
    __syncthreads();
    for (int half = width / 2; half > 0; half /= 2) {
      for (int i = threadIdx.x; i < width * height; i += block_threads) {
        if ((i & (width - 1)) < half) sums[i] = add_rn(sums[i], sums[i + half]);
      }
      __syncthreads();
    }
    // Lanes past the last row bring +0.
    const float sum = warp_fold(lane_index() < height ? sums[lane_index() * width] : 0.0F);
    __syncthreads();
    return sum;
  }

  /// By one warp. The scan runs from the last token to the first.
  __device__ __forceinline__ void find_d_g(float d_chunk_decay) const {
    const auto d_log_to_end = [&](int i) { return mul_rn(d_to_end[i], scalars.to_end[i]); };
    const float by_all_tokens = warp_sum(orders.over_tokens, chunk, d_log_to_end);
    const auto d_gamma = [&](int i) {
      const float from_start = scalars.from_start[i];
      float sum = -d_log_to_end(i);
      if (i == chunk - 1)
        sum = add_rn(add_rn(mul_rn(d_chunk_decay, from_start), sum), by_all_tokens);
      sum =
          add_rn(add_rn(sum, mul_rn(start_by_q[i], from_start)), mul_rn(start_by_w[i], from_start));
      return add_rn(add_rn(sum, decay_columns[i]), decay_rows[i]);
    };
    const int i = chunk - 1 - lane_index();
    const Floats<2> d_g = warp_scan_of_64({d_gamma(i), d_gamma(i - warp_size)}, orders.scan_width);
    store_scalar(window.problem.gradients.g, i, d_g[0]);
    store_scalar(window.problem.gradients.g, i - warp_size, d_g[1]);
  }

  /// By one warp.
  __device__ __forceinline__ void find_d_beta() const {
    for (int i = lane_index(); i < chunk; i += warp_size) {
      store_scalar(window.problem.gradients.beta, i, add_rn(beta_by_k[i], beta_by_v[i]));
    }
  }

  __device__ __forceinline__ void store_scalar(const View& view, int i, float value) const {
    if (view.given() && i < tokens.count) arith::store(view, tokens.offset(view, i), value);
  }

  // Sums along rows. `a_by_b` is the term of a's gradient that comes by way of b.
  Column& decay_rows = shared.sums[0];
  Column& decay_columns = shared.sums[1];
  Column& beta_by_v = shared.sums[2];
  Column& beta_by_k = shared.sums[3];
  Column& start_by_w = shared.sums[4];
  Column& start_by_q = shared.sums[5];
  Column& d_to_end = shared.sums[6];
  Column& d_norms = shared.sums[7];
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
  const Matrix sums = of_q ? first.w() : first.k_to_end();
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
  for (int i = 4 * threadIdx.x; i < chunk * sums.stride; i += 4 * block_threads) {
    sums.store(0, i, group_sum(i));
  }
  __syncthreads();
  store_tokens(view, window.tokens(n, c, key_head), sums);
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
