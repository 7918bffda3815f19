// One head's tokens lie too far apart in memory for a CPU to guess the next, so GDN code asks.
#pragma once

#include "support/problems/gdn.hpp"

namespace lastbit {

/// Asks for what one head needs of the token a few after token t of the sequence.
inline void prefetch_ahead(const GdnProblem& problem, const Sequence& sequence, Index t,
                           Index head) {
  constexpr Index distance = 6;
  constexpr Index line_bytes = 64;
  if (t + distance >= sequence.length) return;
  const auto fetch = [&](const View& view, Index of_head) {
    const Index size = size_of(view.dtype);
    const Index start = view.offset(sequence.row, sequence.start + t + distance, of_head) * size;
    for (Index byte = 0; view.strides[3] == 1 && byte < view.shape[3] * size; byte += line_bytes) {
      __builtin_prefetch(elements<const char>(view) + start + byte);
    }
    // The compiler takes a function that only prefetches for one with no effect, and drops it.
    asm volatile("");
  };
  fetch(problem.in.q, problem.key_head(head));
  fetch(problem.in.k, problem.key_head(head));
  fetch(problem.in.v, head);
  fetch(problem.out.out, head);
}

}  // namespace lastbit
