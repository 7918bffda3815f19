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

constexpr bool has_channel_gates(const GdnInputs& in) { return in.g.ndim == 4; }
constexpr bool stores_each_token(const GdnInputs& in) { return in.state_indices.ndim == 2; }

struct GdnProblem {
  GdnInputs in;  ///< the states' axes are [K, V], whatever the pool's layout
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

  /// A head's number among those of all rows.
  [[nodiscard]] constexpr Index batch_head(Index row, Index head) const {
    return row * sizes.value_heads + head;
  }

  /// How many gates a head has for each token: 1, or K.
  [[nodiscard]] constexpr Index gate_channels() const {
    return has_channel_gates(in) ? sizes.key_size : 1;
  }

  /// Sequence n's row of the states; negative for padding.
  [[nodiscard]] constexpr Index slot(Index n) const {
    return in.state_indices.given() ? slot_after(n, 0) : n;
  }

  /// `slot`, or in speculative decoding the slot of the last accepted token. Indices on a GPU have
  /// not been checked, and if any of the sequence's is bad this lies past the pool.
  [[nodiscard]] constexpr Index restart_slot(Index n) const {
    if (!stores_each_token(in)) return slot(n);
    const View& counts = in.accepted_tokens;
    const Index accepted = counts.given() ? load_index(counts, counts.offset(n)) : 1;
    const Index width = in.state_indices.shape[1];
    const Index length = sequence(n).length;
    const Index past_pool = in.initial_state.shape[0];
    if (accepted < 1 || accepted > width || length > width) return past_pool;
    for (Index t = 0; t < length; ++t) {
      if (slot_after(n, t) >= past_pool) return past_pool;
    }
    return slot_after(n, accepted - 1);
  }

  /// Entry [n, t] of `state_indices`; negative for padding.
  [[nodiscard]] constexpr Index slot_after(Index n, Index t) const {
    const Index index = load_index(in.state_indices, in.state_indices.offset(n, t));
    return index == in.pool.padding_slot ? -1 : index;
  }
};

}  // namespace lastbit
