// The definition of the gradients' bits. chunked.cpp has the forward equations and their names;
// here d_x is the gradient of x, and a letter that stands for one number per token is a column.
//
// A value that the forward pass uses several times gets a term from each use. Autograd adds those
// terms from the last use to the first, so the order within each sum below is part of the result.
#include "kernels/cpu/gdn/backward.hpp"

#include <deque>

#include "kernels/arith/formats.hpp"
#include "kernels/arith/gdn_backward.hpp"
#include "kernels/arith/rsqrt.hpp"
#include "kernels/cpu/gdn/backward_values.hpp"
#include "kernels/cpu/gdn/head.hpp"
#include "kernels/cpu/inverse/triangular.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {
namespace {

using arith::add_rn;
using arith::cuda_exp;
using arith::mul_rn;
using arith::sub_rn;

/// One head's tokens from `start` on, a chunk of them at most.
struct Tokens {
  Sequence sequence;
  Index start;
  Index head;
  int chunk;

  [[nodiscard]] int count() const {
    return static_cast<int>(std::min<Index>(chunk, sequence.length - start));
  }
  [[nodiscard]] Index offset(const View& view, int i) const {
    return view.offset(sequence.row, sequence.start + start + i, head);
  }

  /// A row for each token, and rows of zeros to fill the chunk. A missing view is all zeros.
  [[nodiscard]] Values load(const View& view, Index size) const {
    const auto fill = [&](const Block& to) {
      for (int i = 0; view.given() && i < count(); ++i) {
        load_row(view, offset(view, i), view.strides[3], size, to[i]);
      }
    };
    return {chunk, size, fill};
  }

  void store(const View& view, const Block& from) const {
    for (int i = 0; view.given() && i < count(); ++i) {
      store_row(view, offset(view, i), view.strides[3], from.cols, from[i]);
    }
  }
};

/// Rows of q or k, and their l2norm if the call asks for one.
class Normalised {
 public:
  Normalised(const Tokens& tokens, const View& view, bool l2norm, arith::SumOrder order)
      : l2norm_(l2norm), order_(order), x_(tokens.load(view, view.shape[3])) {}

  [[nodiscard]] Values rows() const { return x_ * r_; }

  /// The gradient of the input, from that of `rows`.
  [[nodiscard]] Values back(const Block& d_y, arith::SumOrder order) const {
    if (!l2norm_) return d_y * r_;
    const Values d_r = row_sums(order, d_y * x_);
    return tabulate(x_.rows, x_.cols, [&](int i, int j) {
      const float r = r_[i][0];
      return arith::l2norm_gradient(x_[i][j], d_y[i][j], r, arith::squares_gradient(r, d_r[i][0]));
    });
  }

 private:
  [[nodiscard]] Values reciprocal_norms() const {
    if (!l2norm_) return tabulate(x_.rows, 1, [](int, int) { return 1.0F; });
    const Values squares = row_sums(order_, x_ * x_);
    return tabulate(x_.rows, 1, [&](int i, int) {
      return arith::cuda_rsqrt(add_rn(squares[i][0], arith::l2norm_epsilon));
    });
  }

  bool l2norm_;
  arith::SumOrder order_;
  Values x_;
  Values r_ = reciprocal_norms();
};

Values upside_down(const Block& a) {
  return tabulate(a.rows, a.cols, [=](int i, int j) { return a[a.rows - 1 - i][j]; });
}

Values running_sums(const Block& column, int scan_width) {
  const Values row = transposed(column);
  arith::ordered_scan(row[0], row.cols, scan_width);
  return transposed(row);
}

/// How one sequence is computed. Eager has FP32 `operands`. A narrower format also holds each
/// product, and makes a solve a product with the inverse, as in kernels that use tensor cores.
struct Arithmetic {
  arith::GradientOrders orders;
  float scale;
  Format operands;

  [[nodiscard]] Values product(const Block& a, const Block& b) const {
    const Matrix chains(a.rows, b.cols);
    multiply(a, b, chains, {.operands = operands});
    round_in_place(operands, chains);
    return tabulate(a.rows, b.cols,
                    [&](int i, int j) { return arith::finish_product(chains[i][j]); });
  }

  /// (I + L)^-1 b, where L is the part of `l` below its diagonal.
  [[nodiscard]] Values solve(const Block& l, const Block& b) const {
    return operands == Format::float32 ? substitute(l, b) : product(inverse(l), b);
  }

  /// (I + L)^-T b
  [[nodiscard]] Values solve_transposed(const Block& l, const Block& b) const {
    if (operands != Format::float32) return product(transposed(inverse(l)), b);
    const Values x = upside_down(b);
    const int last = l.rows - 1;
    vectorised([&] {
      for (int col = 0; col < x.cols; col += lane_count) {
        const auto solved = [&](int j) { return Lanes::at(x[j] + col); };
        for (int i = 0; i <= last; ++i) {
          const auto row = [&](int j) { return l[last - j][last - i]; };
          arith::substitute_transposed(orders.solve, i, solved(i), row, solved).put(x[i] + col);
        }
      }
    });
    return upside_down(x);
  }

  [[nodiscard]] Values substitute(const Block& l, const Block& b) const {
    const auto fill = [&](const Matrix& x) {
      copy(b, x);
      solve_in_place(orders.solve, l, x);
    };
    return {b.rows, b.cols, fill};
  }

  [[nodiscard]] Values inverse(const Block& l) const {
    return substitute(l,
                      tabulate(l.rows, l.rows, [](int i, int j) { return i == j ? 1.0F : 0.0F; }));
  }
};

float sum_of_state(arith::StateSumOrder order, const Block& a) {
  // A Matrix's rows are padded with zeros already.
  const auto cols = static_cast<int>(ceil_div(a.cols, 4) * 4);
  const auto term = [&](int i) { return a[i / cols][i % cols]; };
  const Values threads = tabulate(order.height, order.width, [&](int y, int x) {
    return arith::thread_sum<float>(order.of_threads(), y * order.width + x, a.rows * cols, term);
  });
  const auto fold = [](float* x, int count, Index stride) {
    for (int half = count / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) x[i * stride] = add_rn(x[i * stride], x[(i + half) * stride]);
    }
  };
  for (int y = 0; y < order.height; ++y) fold(threads[y], order.width, 1);
  fold(threads[0], order.height, threads.stride);
  return threads[0][0];
}

/// The forward pass over one chunk, with all that the way back needs of it.
struct Chunk : Arithmetic {
  const GdnBackwardProblem& problem;
  Tokens tokens;
  const Block& state;  ///< before the chunk

  int chunk = tokens.chunk;
  int last = chunk - 1;
  Tokens key_tokens{tokens.sequence, tokens.start, problem.key_head(tokens.head), chunk};
  Normalised query{key_tokens, problem.in.q, problem.l2norm, orders.norm};
  Normalised key{key_tokens, problem.in.k, problem.l2norm, orders.norm};
  Values q = query.rows() * scale;
  Values k = key.rows();
  Values v = tokens.load(problem.in.v, problem.sizes.value_size);
  Values beta = tokens.load(problem.in.beta, 1);
  Values gamma = running_sums(tokens.load(problem.in.g, 1), orders.scan_width);

  Values from_start = tabulate(chunk, 1, [this](int i, int) { return cuda_exp(gamma[i][0]); });
  Values to_end = tabulate(
      chunk, 1, [this](int i, int) { return cuda_exp(sub_rn(gamma[last][0], gamma[i][0])); });
  Values decay = tabulate(chunk, chunk, [this](int i, int j) {
    return j <= i ? cuda_exp(sub_rn(gamma[i][0], gamma[j][0])) : 0.0F;
  });
  float chunk_decay = from_start[last][0];

  Values k_beta = k * beta;
  Values k_to_end = k * to_end;
  Values kk = product(k_beta, transposed(k));
  Values l = kk * decay;
  Values v_beta = v * beta;
  Values w_rhs = k_beta * from_start;
  Values u = solve(l, v_beta);
  Values w = solve(l, w_rhs);
  Values delta = u - product(w, state);

  [[nodiscard]] Values next_state() const {
    return state * chunk_decay + product(transposed(k_to_end), delta);
  }
};

/// The way back through one chunk.
struct ChunkGradients : Arithmetic {
  const Chunk& c;
  const Block& d_next_state;

  // The output and the next state.
  Values d_out = c.tokens.load(c.problem.out.out, c.v.cols);
  Values qk = product(c.q, transposed(c.k));
  Values d_delta = product(c.k_to_end, d_next_state) + product(transposed(qk * c.decay), d_out);
  Values d_scores = product(d_out, transposed(c.delta));
  Values d_q_from_start = product(d_out, transposed(c.state));
  Values d_k_to_end = product(c.delta, transposed(d_next_state));
  Values d_w = product(-d_delta, transposed(c.state));
  Values d_state = d_next_state * c.chunk_decay + product(transposed(c.q * c.from_start), d_out) +
                   product(transposed(c.w), -d_delta);

  // The two solves, to their right-hand sides and to L.
  Values d_w_rhs = solve_transposed(c.l, d_w);
  Values d_v_beta = solve_transposed(c.l, d_delta);
  Values d_l =
      below(-product(d_w_rhs, transposed(c.w)) - product(d_v_beta, transposed(c.u)), /*from=*/1);

  // The two products of a chunk with itself.
  Values d_qk = d_scores * c.decay;
  Values d_kk = d_l * c.decay;
  Values d_k_beta = d_w_rhs * c.from_start + product(d_kk, c.k);

  [[nodiscard]] Values d_q() const {
    return c.query.back((d_q_from_start * c.from_start + product(d_qk, c.k)) * c.scale,
                        orders.norm);
  }

  [[nodiscard]] Values d_k() const {
    return c.key.back(d_k_to_end * c.to_end + product(transposed(d_qk), c.q) +
                          product(transposed(d_kk), c.k_beta) + d_k_beta * c.beta,
                      orders.key_norm);
  }

  [[nodiscard]] Values d_v() const { return d_v_beta * c.beta; }

  [[nodiscard]] Values d_beta() const {
    return row_sums(orders.beta_keys, d_k_beta * c.k) +
           row_sums(orders.beta_values, d_v_beta * c.v);
  }

  /// The gradient of y = exp(x) is d_y y.
  [[nodiscard]] Values d_g() const {
    const Values d_log_to_end = row_sums(orders.over_keys, d_k_to_end * c.k) * c.to_end;
    const Values d_log_decay = below((d_scores * qk + d_l * c.kk) * c.decay, /*from=*/0);
    // The last token's gamma is also in the chunk's decay, and in every token's `to_end`.
    const Values by_end = -d_log_to_end;
    const float d_chunk_decay = sum_of_state(orders.state, d_next_state * c.state);
    by_end[c.last][0] = add_rn(add_rn(mul_rn(d_chunk_decay, c.chunk_decay), by_end[c.last][0]),
                               row_sums(orders.over_tokens, transposed(d_log_to_end))[0][0]);
    const Values d_gamma = by_end +
                           row_sums(orders.over_keys, d_q_from_start * c.q) * c.from_start +
                           row_sums(arith::strided_sum_order, d_w_rhs * c.k_beta) * c.from_start +
                           row_sums(arith::strided_sum_order, -transposed(d_log_decay)) +
                           row_sums(arith::square_row_order, d_log_decay);
    return upside_down(running_sums(upside_down(d_gamma), orders.scan_width));
  }

  /// The elements that lie `from` rows or more below the diagonal, and zeros.
  static Values below(const Block& a, int from) {
    return tabulate(a.rows, a.cols, [=](int i, int j) { return i - j >= from ? a[i][j] : 0.0F; });
  }
};

/// The gradients of one sequence's key head, and of the value heads that share it.
class HeadGroup {
 public:
  HeadGroup(const GdnBackwardProblem& problem, const arith::GdnPlan& plan, Format operands,
            Index task)
      : problem_(problem),
        chunk_(plan.chunk),
        number_(task / problem.sizes.key_heads),
        key_head_(task % problem.sizes.key_heads),
        arithmetic_{arith::gradient_orders(plan, problem, sequence_.length), plan.scale, operands} {
  }

  void run(Ticker& ticker) const {
    std::deque<Matrix> d_states;
    std::deque<Matrix> states;
    for (Index head = first_head(); head < first_head() + heads_; ++head) {
      load_state(problem_.out.final_state, head, d_states);
      load_state(problem_.in.initial_state, head, states);
      for (Index c = 0; c + 1 < chunks_; ++c) {
        const Values next = forward(head, c, states.back()).next_state();
        copy(next, states.emplace_back(next.rows, next.cols));
      }
    }
    for (Index c = chunks_ - 1; c >= 0; --c) {
      back_through(c, states, d_states);
      ticker.advance(1 / static_cast<double>(chunks_));
    }
    const View& view = problem_.gradients.initial_state;
    for (int i = 0; view.given() && i < heads_; ++i) {
      store_block(view, view.offset(number_, first_head() + i), d_states[i]);
    }
  }

 private:
  [[nodiscard]] Index first_head() const { return key_head_ * heads_; }

  void load_state(const View& view, Index head, std::deque<Matrix>& list) const {
    const Matrix& state = list.emplace_back(problem_.sizes.key_size, problem_.sizes.value_size);
    if (view.given()) load_block(view, view.offset(number_, head), state);
  }

  [[nodiscard]] Chunk forward(Index head, Index c, const Block& state) const {
    return {arithmetic_, problem_, {sequence_, c * chunk_, head, chunk_}, state};
  }

  /// `states` has each head's state before each chunk, and `d_states` moves to before chunk c.
  void back_through(Index c, const std::deque<Matrix>& states,
                    const std::deque<Matrix>& d_states) const {
    const GdnGradients& gradients = problem_.gradients;
    const auto key_size = static_cast<int>(problem_.sizes.key_size);
    const Matrix d_q(Index{heads_} * chunk_, key_size);
    const Matrix d_k(Index{heads_} * chunk_, key_size);
    for (int i = 0; i < heads_; ++i) {
      const Chunk values = forward(first_head() + i, c, states[i * chunks_ + c]);
      const ChunkGradients back{arithmetic_, values, d_states[i]};
      copy(back.d_q(), d_q.part(i * chunk_, 0, chunk_, key_size));
      copy(back.d_k(), d_k.part(i * chunk_, 0, chunk_, key_size));
      values.tokens.store(gradients.v, back.d_v());
      values.tokens.store(gradients.g, back.d_g());
      values.tokens.store(gradients.beta, back.d_beta());
      copy(back.d_state, d_states[i]);
    }
    store_for_key_head(gradients.q, c, d_q);
    store_for_key_head(gradients.k, c, d_k);
  }

  /// Eager copies a key head for each value head, so each copy's gradient is rounded to the
  /// input's dtype before they are added.
  void store_for_key_head(const View& view, Index c, const Block& of_heads) const {
    const Tokens tokens{sequence_, c * chunk_, key_head_, chunk_};
    if (heads_ == 1) return tokens.store(view, of_heads);
    tokens.store(view, tabulate(chunk_, of_heads.cols, [&](int i, int j) {
                   return arith::ordered_sum<float, 1>(arith::group_sum_order, heads_, [&](int h) {
                     return arith::round_to(view.dtype, of_heads[h * chunk_ + i][j]);
                   });
                 }));
  }

  const GdnBackwardProblem& problem_;
  int chunk_;
  Index number_;
  Index key_head_;
  int heads_ = static_cast<int>(problem_.sizes.value_heads / problem_.sizes.key_heads);
  Sequence sequence_ = problem_.sequence(number_);
  Index chunks_ = ceil_div(sequence_.length, chunk_);
  Arithmetic arithmetic_;
};

}  // namespace

void chunked_gdn_backward(const GdnBackwardProblem& problem, const arith::GdnPlan& plan,
                          const Context& context, Format operands) {
  const GdnSizes& sizes = problem.sizes;
  parallel_for(sizes.sequences * sizes.key_heads, 8 * head_cost(sizes), context,
               [&](Index begin, Index end, Ticker& ticker) {
                 for (Index task = begin; task < end; ++task) {
                   HeadGroup(problem, plan, operands, task).run(ticker);
                 }
               });
}

}  // namespace lastbit::cpu
