// The gated delta rule's checked arguments: what src/ hands to the oracles, twins and kernels.
#pragma once

#include <cstdint>
#include "lastbit/gdn.hpp"
#include "support/index.hpp"

namespace lastbit {

/// Tokens [start, start + length) of batch row `row`.
struct Sequence {
  Index row = 0;
  Index start = 0;
  Index length = 0;
};

/// A packed batch that mixes decode with prefill is shared out between the two rules.
enum class Lengths : std::uint8_t { all, only_one, all_but_one };

struct GdnProblem {
  GdnInputs in;
  GdnOutputs out;
  GdnSizes sizes;
  bool l2norm = false;
  Lengths lengths = Lengths::all;

  [[nodiscard]] constexpr bool takes(Index length) const {
    return lengths == Lengths::all || (length == 1) == (lengths == Lengths::only_one);
  }

  [[nodiscard]] constexpr Index key_head(Index value_head) const {
    return value_head / (sizes.value_heads / sizes.key_heads);
  }

  [[nodiscard]] constexpr Sequence sequence(Index n) const {
    if (!in.cu_seqlens.given()) return {n, 0, sizes.tokens};
    const Index start = load_index(in.cu_seqlens, in.cu_seqlens.offset(n));
    return {0, start, load_index(in.cu_seqlens, in.cu_seqlens.offset(n + 1)) - start};
  }

  /// Sequence n's row of the states; negative for padding.
  [[nodiscard]] constexpr Index slot(Index n) const {
    return in.state_indices.given() ? load_index(in.state_indices, in.state_indices.offset(n)) : n;
  }
};

}  // namespace lastbit
