// The one chunked pipeline on the CPU. A profile, a stage dump and a what-if study are all this
// code under another plan. For each chunk, with gamma the running sum of g and D_ij = exp(gamma_i -
// gamma_j) on and below the diagonal:
//
//   L = strictly lower ((beta k) k^T) D        scores = (q k^T) D
//   (I + L) U = beta v                         (I + L) W = beta k exp(gamma)
//   delta = U - W S                            out = (q exp(gamma)) S + scores delta
//   S = S exp(gamma_last) + (k exp(gamma_last - gamma))^T delta
//
// With a gate for each channel, gamma has a column for each of k's, and D moves inside the sums of
// L and the scores.
#include <vector>

#include "kernels/arith/exp.hpp"
#include "kernels/cpu/common/flush.hpp"
#include "kernels/cpu/gdn/gdn.hpp"
#include "kernels/cpu/gdn/head.hpp"
#include "kernels/cpu/inverse/triangular.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {
namespace {

using arith::add_rn;
using arith::cuda_exp;
using arith::finish_product;
using arith::mul_rn;
using arith::sub_rn;

/// to_ij = step(i, a_ij, b_ij)
template <class Step>
void combine(const Block& to, const Block& a, const Block& b, const Step& step) {
  vectorised([=] {
    for (int i = 0; i < to.rows; ++i) {
      for (int j = 0; j < to.cols; ++j) to[i][j] = step(i, a[i][j], b[i][j]);
    }
  });
}

/// Row i of `to` is row i of `from` times factors[i].
void scale_rows(const Block& to, const Block& from, const float* factors) {
  combine(to, from, from, [factors](int i, float x, float) { return mul_rn(x, factors[i]); });
}

/// a b as cuBLAS takes it for a lone matrix.
void multiply_split(const Block& a, const Block& b, const Block& c, arith::Split split) {
  for (int i = 0; i < c.rows; ++i) {
    for (int j = 0; j < c.cols; ++j) {
      const auto left = [&](int k) { return a[i][k]; };
      const auto right = [&](int k) { return b[k][j]; };
      c[i][j] = arith::split_dot(split, a.cols, left, right);
    }
  }
}

/// `from` times `decays`, which has a column for each token and a row for each channel of the gate.
void decay_rows(const Block& to, const Block& from, const Block& decays) {
  if (decays.rows == 1) return scale_rows(to, from, decays[0]);
  for (int i = 0; i < to.rows; ++i) {
    for (int c = 0; c < to.cols; ++c) to[i][c] = mul_rn(from[i][c], decays[c][i]);
  }
}

constexpr int band_rows = 16;

/// exp(gamma_i - gamma_j) for j up to i, and zeros to the end of that band. Whole bands vectorise.
void find_decay_row(const float* __restrict gamma, int i, float* __restrict decay) {
  const int end = (i / band_rows + 1) * band_rows;
  for (int j = 0; j < end; ++j) decay[j] = cuda_exp(sub_rn(gamma[i], gamma[j]));
  std::fill(decay + i + 1, decay + end, 0.0F);
}

/// a b on and below the diagonal, in bands of rows; the rest of c is not all written.
void multiply_to_lower(const Block& a, const Block& b, const Block& c, ProductFormats formats) {
  for (int row = 0; row < c.rows; row += band_rows) {
    const int end = std::min(row + band_rows, c.rows);
    multiply(a.part(row, 0, end - row, a.cols), b.part(0, 0, b.rows, end),
             c.part(row, 0, end - row, end), formats);
  }
}

/// a b for a lower-triangular a, passing over most of its zeros.
void multiply_from_lower(const Block& a, const Block& b, const Block& c, ProductFormats formats) {
  for (int row = 0; row < c.rows; row += band_rows) {
    const int end = std::min(row + band_rows, c.rows);
    multiply(a.part(row, 0, end - row, end), b.part(0, 0, end, b.cols),
             c.part(row, 0, end - row, c.cols), formats);
  }
}

class Pipeline {
 public:
  Pipeline(const GdnProblem& problem, const arith::GdnPlan& plan,
           const simulate::Precisions& precisions, const simulate::Stages& stages)
      : plan_(plan),
        precisions_(precisions),
        products_{precisions.operands, precisions.accumulate, precisions.product},
        stages_(stages),
        chunk_(plan.chunk),
        key_size_(problem.sizes.key_size),
        value_size_(problem.sizes.value_size),
        channels_(static_cast<int>(problem.gate_channels())),
        by_channel_(has_channel_gates(problem.in)) {}

  /// `first_chunk` is the sequence's place in the stage dumps.
  void run(const GdnHead& head, Index first_chunk, Ticker& ticker) {
    const arith::SequenceOrders orders = head.orders();
    const Index chunks = ceil_div(head.length(), chunk_);
    head_number_ = head.number();
    head.load_state(state_);
    round_in_place(precisions_.state, state_);
    for (Index c = 0; c < chunks; ++c) {
      const Index start = c * chunk_;
      const auto tokens = static_cast<int>(std::min<Index>(chunk_, head.length() - start));
      chunk_number_ = first_chunk + c;
      splits_ = plan_.products.splits(head.number_in_batch(), c, head.length());
      load(head, start, tokens);
      {  // loads and stores of FP16 pass through subnormals, so they stay outside
        const FlushSubnormals flush(precisions_.flush_subnormals);
        find_decays(orders.scan_width);
        if (by_channel_) {
          find_scores_by_channel();
        } else {
          find_scores();
        }
        solve(orders.solve);
        find_outputs();
        update_state(plan_.products.last_update_term(head.number_in_batch()));
      }
      for (int i = 0; i < tokens; ++i) head.store_output(start + i, out_[i]);
      ticker.advance(1 / static_cast<double>(chunks));
    }
    head.store_state(state_);
  }

 private:
  [[nodiscard]] bool narrowed() const {
    return products_.operands != Format::float32 || products_.accumulate != Format::float32;
  }

  /// c = a b, by `plain` unless cuBLAS splits the sum. The chains have yet to be finished.
  void product(arith::Split split, const Block& a, const Block& b, const Block& c,
               decltype(multiply)& plain = multiply) const {
    if (split.chains > 1 && !narrowed()) return multiply_split(a, b, c, split);
    plain(a, b, c, products_);
  }

  void load(const GdnHead& head, Index start, int tokens) {
    if (tokens < chunk_) {
      for (Matrix* padded : {&q_, &k_, &u_, &gamma_, &beta_}) padded->clear();
    }
    for (int i = 0; i < tokens; ++i) {
      head.load_query(start + i, q_[i]);
      head.load_key(start + i, k_[i]);
      head.load_value(start + i, u_[i]);
      for (int c = 0; c < channels_; ++c) gamma_[c][i] = head.g(start + i, c);
      beta_[0][i] = head.beta(start + i);
    }
    scale_rows(u_, u_, beta_[0]);
    scale_rows(w_, k_, beta_[0]);
    dump(stages_.q, q_);
    dump(stages_.k, k_);
  }

  void find_decays(int scan_width) {
    for (int c = 0; c < channels_; ++c) {
      float* gamma = gamma_[c];
      // torch scans an axis that is not the last one element by element.
      arith::ordered_scan(gamma, chunk_, by_channel_ ? 1 : scan_width);
      vectorised([&] {
        for (int i = 0; i < chunk_; ++i) {
          from_start_[c][i] = cuda_exp(gamma[i]);
          to_end_[c][i] = cuda_exp(sub_rn(gamma[chunk_ - 1], gamma[i]));
        }
      });
    }
    if (const View& view = stages_.gamma; view.given()) {
      store_row(view, view.offset(chunk_number_, head_number_), view.strides[2], chunk_, gamma_[0]);
    }
  }

  void find_scores() {
    vectorised([&] {
      for (int i = 0; i < chunk_; ++i) find_decay_row(gamma_[0], i, decay_[i]);
    });
    const auto decayed = [](int, float x, float decay) { return mul_rn(finish_product(x), decay); };
    transpose(k_, k_transposed_);
    product(splits_.l, w_, k_transposed_, l_, multiply_to_lower);
    combine(l_, l_, decay_, decayed);
    keep_strictly_lower(l_);
    round_in_place(precisions_.inverse, l_);
    product(splits_.scores, q_, k_transposed_, scores_, multiply_to_lower);
    combine(scores_, scores_, decay_, decayed);
    dump(stages_.l, l_);
    dump(stages_.scores, scores_);
  }

  /// Each row of L and of the scores has decays of its own, so there is no one matrix product.
  void find_scores_by_channel() {
    transpose(k_, k_transposed_);
    const Matrix decays(channels_, chunk_);
    for (int i = 0; i < chunk_; ++i) {
      const Block of_row = decays.part(0, 0, channels_, i + 1);
      vectorised([&] {
        for (int c = 0; c < channels_; ++c) {
          const float* gamma = gamma_[c];
          for (int j = 0; j <= i; ++j) of_row[c][j] = cuda_exp(sub_rn(gamma[i], gamma[j]));
        }
      });
      if (narrowed()) {
        multiply_row(i, of_row);
      } else {
        sum_row(i, of_row);
      }
      std::fill(scores_[i] + i + 1, scores_[i] + chunk_, 0.0F);
    }
    keep_strictly_lower(l_);
    round_in_place(precisions_.inverse, l_);
  }

  /// Row i as eager takes it: it rounds each term, and sums over the last axis.
  void sum_row(int i, const Block& decays) {
    const arith::SumOrder order =
        arith::row_sum_order(key_size_, Index{chunk_} * chunk_, DType::float32);
    vectorised([&] {
      for (int first = 0; first <= i; first += lane_count) {
        const auto sum_with = [&](const float* left) {
          return arith::ordered_sum<Lanes>(order, channels_, [&](int c) {
            return mul_rn(mul_rn(left[c], Lanes::at(k_transposed_[c] + first)),
                          Lanes::at(decays[c] + first));
          });
        };
        sum_with(w_[i]).put(l_[i] + first);
        sum_with(q_[i]).put(scores_[i] + first);
      }
    });
  }

  /// Row i under a plan that narrows matrix products: one with the decayed keys, which replace
  /// `decays`.
  void multiply_row(int i, const Block& decays) {
    combine(decays, k_transposed_, decays, [](int, float k, float d) { return mul_rn(k, d); });
    multiply(w_.part(i, 0, 1, channels_), decays, l_.part(i, 0, 1, i + 1), products_);
    multiply(q_.part(i, 0, 1, channels_), decays, scores_.part(i, 0, 1, i + 1), products_);
  }

  void solve(arith::SolveOrder order) {
    decay_rows(w_, w_, from_start_);
    const bool own_method = precisions_.method == simulate::Inverse::solve;
    if (own_method && !plan_.inverse_by_rows) {
      solve_in_place(order, l_, u_, precisions_.inverse);
      solve_in_place(order, l_, w_, precisions_.inverse);
    } else {
      if (own_method) {
        invert_by_rows(l_, inverse_, precisions_.inverse);
      } else {
        invert({precisions_.method, order, precisions_.inverse}, l_, inverse_, products_);
      }
      product(splits_.u, inverse_, u_, like_v_);
      combine(u_, like_v_, like_v_, [](int, float u, float) { return finish_product(u); });
      product(splits_.w, inverse_, w_, like_k_);
      copy(like_k_, w_);
    }
    dump(stages_.u, u_);
    dump(stages_.w, w_);
  }

  void find_outputs() {
    product(splits_.w_state, w_, state_, delta_);
    combine(delta_, u_, delta_,
            [](int, float u, float known) { return sub_rn(u, finish_product(known)); });
    decay_rows(like_k_, q_, from_start_);
    product(splits_.q_state, like_k_, state_, out_);
    product(splits_.scores_delta, scores_, delta_, like_v_, multiply_from_lower);
    combine(out_, out_, like_v_,
            [](int, float past, float now) { return add_rn(past, finish_product(now)); });
    dump(stages_.delta, delta_);
  }

  void update_state(float last_term) {
    std::array<float, max_head_size> decays;
    for (int i = 0; i < k_transposed_.rows; ++i) {
      const int channel = by_channel_ ? i : 0;
      decays[i] = from_start_[channel][chunk_ - 1];
      const float* to_end = to_end_[channel];
      float* row = k_transposed_[i];
      vectorised([=, size = chunk_] {
        for (int j = 0; j < size; ++j) row[j] = mul_rn(row[j], to_end[j]);
      });
    }
    product(splits_.update, k_transposed_, delta_, update_);
    combine(state_, state_, update_, [last_term, &decays](int i, float s, float more) {
      return add_rn(mul_rn(s, decays[i]), add_rn(more, last_term));
    });
    round_in_place(precisions_.state, state_);
    dump(stages_.state, state_);
  }

  void dump(const View& stage, const Block& values) const {
    if (stage.given()) store_block(stage, stage.offset(chunk_number_, head_number_), values);
  }

  const arith::GdnPlan& plan_;
  const simulate::Precisions& precisions_;
  ProductFormats products_;
  const simulate::Stages& stages_;
  int chunk_;
  Index key_size_;
  Index value_size_;
  int channels_;  ///< of the gate
  bool by_channel_;
  Index chunk_number_ = 0;
  Index head_number_ = 0;
  arith::ChunkSplits splits_;

  Matrix gamma_{channels_, chunk_};
  Matrix beta_{1, chunk_};
  Matrix from_start_{channels_, chunk_};  // exp(gamma)
  Matrix to_end_{channels_, chunk_};      // exp(gamma_last - gamma)
  Matrix decay_{chunk_, chunk_};
  Matrix l_{chunk_, chunk_};
  Matrix scores_{chunk_, chunk_};
  Matrix inverse_{chunk_, chunk_};
  Matrix q_{chunk_, key_size_};
  Matrix k_{chunk_, key_size_};
  Matrix w_{chunk_, key_size_};  // beta k until it is solved for
  Matrix like_k_{chunk_, key_size_};
  Matrix k_transposed_{key_size_, chunk_};
  Matrix u_{chunk_, value_size_};  // beta v until it is solved for
  Matrix delta_{chunk_, value_size_};
  Matrix out_{chunk_, value_size_};
  Matrix like_v_{chunk_, value_size_};
  Matrix state_{key_size_, value_size_};
  Matrix update_{key_size_, value_size_};
};

}  // namespace

void chunked_gdn(const GdnProblem& problem, const arith::GdnPlan& plan,
                 const simulate::Precisions& precisions, const simulate::Stages& stages,
                 const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  std::vector<Index> first_chunks{0};
  for (Index n = 0; n < sizes.sequences; ++n) {
    first_chunks.push_back(first_chunks.back() + ceil_div(problem.sequence(n).length, plan.chunk));
  }
  parallel_for(sizes.sequences * sizes.value_heads, head_cost(sizes), context,
               [&](Index begin, Index end, Ticker& ticker) {
                 Pipeline pipeline(problem, plan, precisions, stages);
                 for (Index task = begin; task < end; ++task) {
                   const GdnHead head(problem, plan, task);
                   if (head.skip()) continue;
                   pipeline.run(head, first_chunks[task / sizes.value_heads], ticker);
                 }
               });
}

}  // namespace lastbit::cpu
