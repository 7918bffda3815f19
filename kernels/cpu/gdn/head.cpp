#include "kernels/cpu/gdn/head.hpp"

#include "kernels/arith/formats.hpp"
#include "kernels/arith/l2norm.hpp"
#include "kernels/arith/rsqrt.hpp"
#include "support/isa.hpp"
#include "support/problems/gdn_prefetch.hpp"

namespace lastbit::cpu {
namespace {

/// x rsqrt(sum(x x) + epsilon), each op's result rounded to T. With `divides` it is x / sqrt(...),
/// which no profile takes in less than FP32.
template <class T>
void l2norm(arith::SumOrder order, bool divides, float* x, int size) {
  using arith::round_to;
  const auto square = [x](int i) { return round_to<T>(arith::mul_rn(x[i], x[i])); };
  // A constant order lets the compiler unroll the usual case.
  const bool usual = size == 128 && order.load_width == arith::order_of_128.load_width;
  const float sum =
      round_to<T>(usual ? arith::ordered_sum<float, 32>(arith::order_of_128, 128, square)
                        : arith::ordered_sum<float>(order, size, square));
  if (divides) {
    const float divisor = arith::l2norm_divisor(sum);
    for (int i = 0; i < size; ++i) x[i] = arith::div_rn(x[i], divisor);
    return;
  }
  const float factor =
      round_to<T>(arith::cuda_rsqrt(round_to<T>(arith::add_rn(sum, arith::l2norm_epsilon))));
  for (int i = 0; i < size; ++i) x[i] = round_to<T>(arith::mul_rn(x[i], factor));
}

}  // namespace

GdnHead::GdnHead(const GdnProblem& problem, const arith::GdnPlan& plan, Index task)
    : problem_(problem),
      plan_(plan),
      sequence_number_(task / problem.sizes.value_heads),
      head_(task % problem.sizes.value_heads),
      slot_(problem.restart_slot(sequence_number_)),
      sequence_(problem.sequence(sequence_number_)) {}

arith::SequenceOrders GdnHead::orders() const { return plan_.orders(problem_.sizes, length()); }

Index GdnHead::offset(const View& view, Index t, Index head) const {
  return view.offset(sequence_.row, sequence_.start + t, head);
}

bool GdnHead::skip() const {
  if (!problem_.takes(length())) return true;
  if (slot_ >= 0) return false;
  const std::array<float, max_head_size> zeros{};
  for (Index t = 0; t < length(); ++t) store_output(t, zeros.data());
  return true;
}

void GdnHead::load_normalised(const View& view, Index t, float* x) const {
  const auto size = static_cast<int>(problem_.sizes.key_size);
  load_row(view, offset(view, t, problem_.key_head(head_)), view.strides[3], size, x);
  if (!problem_.l2norm) return;
  const arith::SumOrder order = plan_.orders(problem_.sizes, length(), view.dtype).norm;
  const bool divides = has_channel_gates(problem_.in);
  arith::with_float_type(plan_.norm_in_input_dtype ? view.dtype : DType::float32, [=]<class T>(T) {
    vectorised([=] { l2norm<T>(order, divides, x, size); });
  });
}

void GdnHead::load_query(Index t, float* q) const {
  prefetch_ahead(problem_, sequence_, t, head_);
  load_normalised(problem_.in.q, t, q);
  vectorised([q, scale = plan_.scale, size = problem_.sizes.key_size] {
    for (Index i = 0; i < size; ++i) q[i] = arith::mul_rn(q[i], scale);
  });
}

void GdnHead::load_key(Index t, float* k) const { load_normalised(problem_.in.k, t, k); }

void GdnHead::load_value(Index t, float* v) const {
  const View& view = problem_.in.v;
  load_row(view, offset(view, t, head_), view.strides[3], problem_.sizes.value_size, v);
}

float GdnHead::g(Index t, int channel) const {
  const View& view = problem_.in.g;
  return arith::load(view, offset(view, t, head_) + channel * view.strides[3]);
}

float GdnHead::beta(Index t) const {
  return arith::load(problem_.in.beta, offset(problem_.in.beta, t, head_));
}

void GdnHead::store_output(Index t, const float* out) const {
  const View& view = problem_.out.out;
  store_row(view, offset(view, t, head_), view.strides[3], problem_.sizes.value_size, out);
}

void GdnHead::load_state(Matrix& state) const {
  const View& view = problem_.in.initial_state;
  state.clear();
  if (view.given()) load_block(view, view.offset(slot_, head_), state);
}

void GdnHead::store_state(const Matrix& state) const {
  const View& view = problem_.out.final_state;
  if (!view.given() || stores_each_token(problem_.in)) return;
  store_block(view, view.offset(slot_, head_), state);
}

void GdnHead::store_state_after(Index t, const Matrix& state) const {
  if (!stores_each_token(problem_.in)) return;
  const View& view = problem_.out.final_state;
  if (const Index slot = problem_.slot_after(sequence_number_, t); slot >= 0) {
    store_block(view, view.offset(slot, head_), state);
  }
  if (view.dtype == DType::float32) return;
  round_in_place(view.dtype == DType::bfloat16 ? Format::bfloat16 : Format::float16, state);
}

double head_cost(const GdnSizes& sizes) {
  const Index tokens = sizes.batch * sizes.tokens / std::max<Index>(sizes.sequences, 1) + 1;
  return static_cast<double>(tokens * sizes.key_size * sizes.value_size) / 4;
}

}  // namespace lastbit::cpu
