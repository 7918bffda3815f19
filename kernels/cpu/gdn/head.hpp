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
  [[nodiscard]] Index number_in_batch() const { return problem_.batch_head(sequence_.row, head_); }
  [[nodiscard]] int gate_channels() const { return static_cast<int>(problem_.gate_channels()); }
  [[nodiscard]] Index length() const { return sequence_.length; }
  [[nodiscard]] arith::SequenceOrders orders() const;

  /// True if the sequence is the other rule's, or is padding, whose zeros this writes.
  [[nodiscard]] bool skip() const;

  /// Token t in FP32: q normalised and scaled, k normalised.
  void load_query(Index t, float* q) const;
  void load_key(Index t, float* k) const;
  void load_value(Index t, float* v) const;
  [[nodiscard]] float g(Index t, int channel = 0) const;
  [[nodiscard]] float beta(Index t) const;
  void store_output(Index t, const float* out) const;

  void load_state(Matrix& state) const;
  /// After the last token, unless each token has stored its own.
  void store_state(const Matrix& state) const;
  /// If each token's state is wanted, stores it and rounds `state` to what was stored.
  void store_state_after(Index t, const Matrix& state) const;

 private:
  [[nodiscard]] Index offset(const View& view, Index t, Index head) const;
  void load_normalised(const View& view, Index t, float* x) const;

  const GdnProblem& problem_;
  const arith::GdnPlan& plan_;
  Index sequence_number_;
  Index head_;
  Index slot_;
  Sequence sequence_;
};

/// A guess at one head's nanoseconds, for `parallel_for`.
double head_cost(const GdnSizes& sizes);

}  // namespace lastbit::cpu
