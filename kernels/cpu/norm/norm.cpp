#include "kernels/cpu/norm/norm.hpp"

#include "kernels/cpu/common/matrix.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {
namespace {

/// One row of a view of 4 axes, in FP32.
class Row {
 public:
  explicit Row(Index size) : values_(static_cast<std::size_t>(size)) {}

  float& operator[](Index i) { return values_[i]; }
  float operator[](Index i) const { return values_[i]; }
  [[nodiscard]] int size() const { return static_cast<int>(values_.size()); }

  void load(const View& view, Index offset) {
    load_row(view, offset, view.strides[view.ndim - 1], size(), values_.data());
  }
  void store(const View& view, Index offset) const {
    store_row(view, offset, view.strides[view.ndim - 1], size(), values_.data());
  }

 private:
  std::vector<float> values_;
};

/// In place. T is x's dtype.
template <class T>
void normalise(const arith::NormPlan& plan, const Row& weight, Row& x) {
  vectorised([&] {
    const auto square = [&](int i) { return arith::mul_rn(x[i], x[i]); };
    const float factor = plan.factor(arith::ordered_sum<float>(plan.order, x.size(), square));
    for (int i = 0; i < x.size(); ++i) x[i] = plan.weighted<T>(x[i], factor, weight[i]);
  });
}

template <class T>
void norm_and_rotate(const RopeProblem& rope, const RopeOperand& operand, const View& weights,
                     const arith::NormPlan& plan, Index begin, Index end) {
  const Index size = operand.in.shape[3];
  const Index heads = operand.in.shape[2];
  const Index pairs = rope.pairs;
  Row weight(size);
  Row x(size);
  Row cos(2 * pairs);
  Row sin(2 * pairs);
  weight.load(weights, 0);
  for (Index row = begin; row < end; ++row) {
    const Index b = row / heads / rope.tokens;
    const Index t = row / heads % rope.tokens;
    x.load(operand.in, operand.in.flat_offset(row, 3));
    cos.load(rope.cos, rope.table_row(rope.cos, b, t));
    sin.load(rope.sin, rope.table_row(rope.sin, b, t));
    normalise<T>(plan, weight, x);
    for (Index i = 0; i < pairs; ++i) {
      const float first = arith::round_to<T>(x[i]);
      const float second = arith::round_to<T>(x[i + pairs]);
      x[i] = arith::rotate_normed<T>(first, second, true, cos[i], sin[i]);
      x[i + pairs] = arith::rotate_normed<T>(second, first, false, cos[i + pairs], sin[i + pairs]);
    }
    x.store(operand.out, operand.out.flat_offset(row, 3));
  }
}

}  // namespace

void gated_rms_norm(const GatedNormProblem& problem, const arith::NormPlan& plan,
                    const Context& context) {
  const GatedNormInputs& in = problem.in;
  const Index size = in.x.shape[3];
  const auto work = [&](Index begin, Index end, Ticker&) {
    Row weight(size);
    Row x(size);
    Row gate(size);
    weight.load(in.weight, 0);
    for (Index row = begin; row < end; ++row) {
      x.load(in.x, in.x.flat_offset(row, 3));
      gate.load(in.gate, in.gate.flat_offset(row, 3));
      arith::with_float_type(in.x.dtype, [&]<class T>(T) { normalise<T>(plan, weight, x); });
      vectorised([&] {
        for (Index i = 0; i < size; ++i)
          x[i] = arith::apply_gate(x[i], gate[i], problem.activation);
      });
      x.store(problem.out, problem.out.flat_offset(row, 3));
    }
  };
  parallel_for(row_count(in.x), 10 * static_cast<double>(size), context, work);
}

void norm_rope(const NormRopeProblem& problem, const std::array<arith::NormPlan, 2>& plans,
               const Context& context) {
  const auto& [q, k] = problem.rope.operands;
  const Index q_rows = row_count(q.in);
  const auto work = [&](Index begin, Index end, Ticker&) {
    arith::with_float_type(q.in.dtype, [&]<class T>(T) {
      norm_and_rotate<T>(problem.rope, q, problem.weights[0], plans[0], begin,
                         std::min(end, q_rows));
      if (end <= q_rows) return;
      norm_and_rotate<T>(problem.rope, k, problem.weights[1], plans[1],
                         std::max<Index>(begin - q_rows, 0), end - q_rows);
    });
  };
  parallel_for(q_rows + row_count(k.in), 3 * static_cast<double>(q.in.shape[3]), context, work);
}

}  // namespace lastbit::cpu
