// The convolution's checked arguments: what src/ hands to the oracle, the twin and the kernel.
#pragma once

#include "lastbit/conv.hpp"
#include "support/index.hpp"

namespace lastbit {

/// Tokens [start, start + length) of batch row `row`, and where their state is.
struct ConvSequence {
  Index row = 0;
  Index start = 0;
  Index length = 0;
  Index slot = 0;  ///< negative for padding
};

struct ConvProblem {
  ConvInputs in;
  ConvOutputs out;
  Index sequences = 0;
  bool bias_last = false;  ///< the bias is added to the rounded sum, and does not start it

  [[nodiscard]] constexpr ConvSequence sequence(Index n) const {
    const View& offsets = in.cu_seqlens;
    Index slot = n;
    if (in.state_indices.given()) {
      slot = load_index(in.state_indices, in.state_indices.offset(n));
      if (slot == in.padding_slot) slot = -1;
    }
    if (!offsets.given()) return {n, 0, in.x.shape[2], slot};
    const Index start = load_index(offsets, offsets.offset(n));
    return {0, start, load_index(offsets, offsets.offset(n + 1)) - start, slot};
  }
};

}  // namespace lastbit
