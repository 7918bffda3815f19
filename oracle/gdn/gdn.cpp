// The gated delta rule, token by token:
//
//   S = exp(g) S;   delta = beta (v - S^T k);   S = S + k delta^T;   out = S^T q
//
// The columns of S never mix, so a narrow panel of them stays in cache for a run of tokens.
#include "oracle/gdn/gdn.hpp"
#include "oracle/gdn/head.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

/// A row of a panel is a few packs: single scalars, or in double a vector register's worth each.
template <class S>
struct Panel {
  using Pack = S;
  static constexpr int packs = 1;
  static constexpr Index run_length = 1;
};

template <>
struct Panel<double> {
  using Pack = double __attribute__((vector_size(32)));
  static constexpr int packs = 4;
  static constexpr Index run_length = 64;
};

template <class S>
struct alignas(32) PanelRow {
  static constexpr int packs = Panel<S>::packs;
  static constexpr Index width = sizeof(typename Panel<S>::Pack[packs]) / sizeof(S);

  Panel<S>::Pack pack[packs]{};  // std::array would drop a vector's attributes

  S* data() { return reinterpret_cast<S*>(pack); }
};

/// `v` becomes the token's output.
template <class S>
void step(const Token<S>& token, PanelRow<S>& v, std::vector<PanelRow<S>>& panel) {
  constexpr int packs = PanelRow<S>::packs;
  const S decay = token.decay;
  const S* k = token.k.data();
  const S* q = token.q.data();
  const Index rows = std::ssize(panel);
  PanelRow<S>* state = panel.data();
  for (Index i = 0; i < token.row_decays.size(); ++i) {
    for (int p = 0; p < packs; ++p) state[i].pack[p] *= token.row_decays[i];
  }
  PanelRow<S> delta;
  for (Index i = 0; i < rows; ++i) {
    for (int p = 0; p < packs; ++p) delta.pack[p] += k[i] * state[i].pack[p];
  }
  for (int p = 0; p < packs; ++p) delta.pack[p] = token.beta * (v.pack[p] - decay * delta.pack[p]);
  PanelRow<S> out;
  for (Index i = 0; i < rows; ++i) {
    const S k_i = k[i];
    const S q_i = q[i];
    for (int p = 0; p < packs; ++p) {
      state[i].pack[p] = decay * state[i].pack[p] + k_i * delta.pack[p];
      out.pack[p] += q_i * state[i].pack[p];
    }
  }
  for (int p = 0; p < packs; ++p) v.pack[p] = out.pack[p];
}

/// A whole row's copy has a constant length, which makes it a few instructions.
template <class S>
void copy_row(const S* from, Index width, S* to) {
  if (width == PanelRow<S>::width) {
    std::copy_n(from, PanelRow<S>::width, to);
  } else {
    std::copy_n(from, width, to);
  }
}

/// Takes a panel of the state's columns, and of `out`, from `col` on through the tokens.
template <class S>
void run_panel(const std::vector<Token<S>>& tokens, Index col, Matrix<S>& state, Matrix<S>& out) {
  const Index width = std::min(PanelRow<S>::width, state.cols() - col);
  std::vector<PanelRow<S>> panel(state.rows());
  for (Index i = 0; i < state.rows(); ++i) copy_row(&state(i, col), width, panel[i].data());
  for (Index t = 0; t < std::ssize(tokens); ++t) {
    PanelRow<S> v;
    copy_row(tokens[t].v.data() + col, width, v.data());
    step(tokens[t], v, panel);
    copy_row(v.data(), width, &out(t, col));
  }
  for (Index i = 0; i < state.rows(); ++i) copy_row(panel[i].data(), width, &state(i, col));
}

/// What of one head this run needs: some columns of the state, as far as some token.
struct Needed {
  std::vector<bool> columns;
  Index tokens = 0;
};

template <class S>
Needed needed_of(const GdnHead<S>& head, const GdnSizes& sizes, Sink& outputs, Sink& states) {
  if constexpr (std::is_same_v<S, double>)
    return {std::vector(sizes.value_size, true), head.length()};
  Needed needed{std::vector(sizes.value_size, false)};
  const auto add = [&](Sink& sink, Index row, Index tokens) {
    if (!sink.needs_rows(row)) return;
    for (Index col = 0; col < sizes.value_size; ++col) {
      if (sink.needs(row * sizes.value_size + col)) needed.columns[col] = true;
    }
    needed.tokens = tokens;
  };
  for (Index t = 0; t < head.length(); ++t) add(outputs, head.value_row(t), t + 1);
  for (Index i = 0; i < sizes.key_size; ++i) add(states, head.state_row() + i, head.length());
  return needed;
}

template <class S>
void run_head(const GdnHead<S>& head, const GdnProblem& problem, Sink& outputs, Sink& states,
              Ticker& ticker) {
  const Needed needed = needed_of(head, problem.sizes, outputs, states);
  if (std::ranges::count(needed.columns, true) == 0) return;
  Matrix<S> state = head.state(problem.in.initial_state);
  Matrix<S> out(Panel<S>::run_length, state.cols());
  for (Index start = 0; start < needed.tokens; start += Panel<S>::run_length) {
    const Index count = std::min(Panel<S>::run_length, head.length() - start);
    std::vector<Token<S>> tokens;
    tokens.reserve(count);
    for (Index t = 0; t < count; ++t) tokens.push_back(head.token(start + t));
    for (Index col = 0; col < state.cols(); col += PanelRow<S>::width) {
      if constexpr (std::is_same_v<S, double>) {
        vectorised([&] { run_panel(tokens, col, state, out); });
      } else if (needed.columns[col]) {
        run_panel(tokens, col, state, out);
        ticker.advance(0);
      }
    }
    for (Index t = 0; t < count; ++t) outputs.row(head.value_row(start + t)).put_all(out.row(t));
    ticker.advance(static_cast<double>(count) / static_cast<double>(head.length()));
  }
  if (!states.wanted()) return;
  for (Index i = 0; i < state.rows(); ++i) states.row(head.state_row() + i).put_all(state.row(i));
}

}  // namespace

void evaluate_gdn(const GdnProblem& problem, std::optional<double> scale,
                  const Request<GdnOutputs>& request, const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  Sink outputs({problem.out.out, request.errors.out});
  Sink states({problem.out.final_state, request.errors.final_state});
  evaluate(request.precision, {&outputs, &states}, [&]<class S>(const S&) {
    parallel_for(sizes.sequences * sizes.value_heads, head_cost<S>(sizes), context,
                 [&](Index begin, Index end, Ticker& ticker) {
                   for (Index task = begin; task < end; ++task) {
                     const GdnHead<S> head(problem, scale, task / sizes.value_heads,
                                           task % sizes.value_heads);
                     run_head(head, problem, outputs, states, ticker);
                   }
                 });
  });
}

}  // namespace lastbit::oracle
