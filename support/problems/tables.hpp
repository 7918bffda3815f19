// The checked arguments of RoPE's tables: what src/ hands to the oracles, the twin and the kernel.
#pragma once

#include "lastbit/rope_tables.hpp"
#include "support/problems/rope.hpp"

namespace lastbit {

constexpr Index pair_count(const RopeConfig& config) { return ceil_div(config.width, 2); }

constexpr bool holds_integers(const View& view) {
  return view.dtype == DType::int32 || view.dtype == DType::int64;
}

struct AngleProblem {
  View positions;  ///< [3, batch, tokens], with stride 0 on every axis that is shared
  View inv_freq;   ///< optional, [pairs]
  Index pairs = 0;
  bool interleaved = false;
  std::array<Index, 3> sections{};

  [[nodiscard]] constexpr Index axis_of(Index pair) const {
    if (interleaved) return pair < 3 * sections[pair % 3] ? pair % 3 : 0;
    if (pair < sections[0]) return 0;
    return pair < sections[0] + sections[1] ? 1 : 2;
  }

  /// The offset of the position that turns a pair.
  [[nodiscard]] constexpr Index position_offset(Index b, Index t, Index pair) const {
    return positions.offset(axis_of(pair), b, t);
  }
};

struct TablesProblem {
  AngleProblem angles;
  View cos;  ///< [batch, tokens, entries]
  View sin;
  TableForm form = TableForm::half;

  [[nodiscard]] constexpr Index tokens() const { return cos.shape[1]; }
  [[nodiscard]] constexpr Index rows() const { return cos.shape[0] * cos.shape[1]; }

  /// The two entries that a pair fills; one and the same in the form `pair`.
  [[nodiscard]] constexpr PairIndex entries(Index pair) const {
    if (form == TableForm::pair) return {pair, pair};
    return pair_lanes(form == TableForm::adjacent, pair, angles.pairs);
  }
};

}  // namespace lastbit
