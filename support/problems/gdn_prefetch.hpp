// One head's tokens lie too far apart in memory for a CPU to guess the next, so GDN code asks.
#pragma once

#include "support/prefetch.hpp"
#include "support/problems/gdn.hpp"

namespace lastbit {

/// Asks for what one head needs of the token a few after token t of the sequence.
inline void prefetch_ahead(const GdnProblem& problem, const Sequence& sequence, Index t,
                           Index head) {
  constexpr Index distance = 6;
  if (t + distance >= sequence.length) return;
  const auto fetch = [&](const View& view, Index of_head) {
    prefetch_row(view, view.offset(sequence.row, sequence.start + t + distance, of_head));
  };
  fetch(problem.in.q, problem.key_head(head));
  fetch(problem.in.k, problem.key_head(head));
  fetch(problem.in.v, head);
  fetch(problem.out.out, head);
}

}  // namespace lastbit
