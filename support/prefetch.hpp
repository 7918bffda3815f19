// For rows that lie too far apart in memory for a CPU to guess the next.
#pragma once

#include "support/index.hpp"

namespace lastbit {

/// Asks for the row of the last axis that starts at `offset`, if its elements are adjacent.
inline void prefetch_row(const View& view, Index offset) {
  constexpr Index line_bytes = 64;
  if (!view.given() || view.strides[view.ndim - 1] != 1) return;
  const char* row = elements<const char>(view) + offset * size_of(view.dtype);
  const Index bytes = view.shape[view.ndim - 1] * size_of(view.dtype);
  for (Index byte = 0; byte < bytes; byte += line_bytes) __builtin_prefetch(row + byte);
  __builtin_prefetch(row + bytes - 1);  // a row that is not aligned reaches into one more line
  // The compiler takes a function that only prefetches for one with no effect, and drops it.
  asm volatile("");
}

}  // namespace lastbit
