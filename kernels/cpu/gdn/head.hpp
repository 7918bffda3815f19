// One value head of one sequence: what both rules read and write.
#pragma once

#include "kernels/arith/plan.hpp"
#include "kernels/cpu/common/matrix.hpp"

namespace lastbit::cpu {

class GdnHead {
 public:
  /// Tasks count heads within sequences.
  GdnHead(const GdnProblem& problem, const arith::GdnPlan& plan, Index task);

  [[nodiscard]] Index number() const { return head_; }
  /// Among the heads of all rows.
  [[nodiscard]] Index number_in_batch() const {
    return sequence_.row * problem_.sizes.value_heads + head_;
  }
  [[nodiscard]] Index length() const { return sequence_.length; }
  [[nodiscard]] arith::SequenceOrders orders() const;

  /// True if the sequence is the other rule's, or is padding, whose zeros this writes.
  [[nodiscard]] bool skip() const;

  /// Token t in FP32: q normalised and scaled, k normalised.
  void load_query(Index t, float* q) const;
  void load_key(Index t, float* k) const;
  void load_value(Index t, float* v) const;
  [[nodiscard]] float g(Index t) const;
  [[nodiscard]] float beta(Index t) const;
  void store_output(Index t, const float* out) const;

  void load_state(Matrix& state) const;
  void store_state(const Matrix& state) const;

 private:
  [[nodiscard]] Index offset(const View& view, Index t, Index head) const;
  void load_normalised(const View& view, Index t, float* x) const;

  const GdnProblem& problem_;
  const arith::GdnPlan& plan_;
  Index head_;
  Index slot_;
  Sequence sequence_;
};

/// A guess at one head's nanoseconds, for `parallel_for`.
double head_cost(const GdnSizes& sizes);

}  // namespace lastbit::cpu
