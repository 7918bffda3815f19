// RoPE's checked arguments: what src/ hands to the oracle, the twin and the kernel.
#pragma once

#include <array>
#include "lastbit/rope.hpp"
#include "support/index.hpp"

namespace lastbit {

/// The two members of a pair: as lanes of the rotated slice, or as table entries.
struct PairIndex {
  Index first;
  Index second;
};

constexpr PairIndex pair_lanes(bool adjacent, Index pair, Index pairs) {
  return adjacent ? PairIndex{2 * pair, 2 * pair + 1} : PairIndex{pair, pair + pairs};
}

struct RopeOperand {
  View in;   ///< [batch, tokens, heads, head size]; not given for an absent k
  View out;  ///< the same shape
};

struct RopeProblem {
  std::array<RopeOperand, 2> operands;  ///< q and k
  /// [batch, tokens, entries], with stride 0 where they broadcast; with positions [rows, entries].
  View cos;
  View sin;
  View positions;  ///< optional, [batch, tokens]
  Index batch = 0;
  Index tokens = 0;
  Index pairs = 0;  ///< half the rotated width
  RopeRecipe recipe;
  bool backward = false;

  /// The gradient flows from the lanes that the forward pass wrote to those that it read.
  [[nodiscard]] constexpr bool reads_adjacent() const {
    return recipe.pairing == Pairing::adjacent ||
           (recipe.pairing == Pairing::adjacent_to_half && !backward);
  }
  [[nodiscard]] constexpr bool writes_adjacent() const {
    return recipe.pairing == Pairing::adjacent ||
           (recipe.pairing == Pairing::adjacent_to_half && backward);
  }

  [[nodiscard]] constexpr PairIndex table_entries(Index pair) const {
    if (recipe.table == TableLayout::pair) return {pair, pair};
    const PairIndex lanes = pair_lanes(recipe.pairing == Pairing::adjacent, pair, pairs);
    return recipe.table == TableLayout::lane ? lanes : PairIndex{lanes.first / 2, lanes.second / 2};
  }

  /// Where the rotated lanes start in a head, and where those that pass through start.
  [[nodiscard]] constexpr Index rotated_start(Index head_size) const {
    return recipe.slice == Slice::front ? 0 : head_size - 2 * pairs;
  }
  [[nodiscard]] constexpr Index passed_start() const {
    return recipe.slice == Slice::front ? 2 * pairs : 0;
  }

  [[nodiscard]] constexpr Index position(Index b, Index t) const {
    return load_index(positions, positions.offset(b, t));
  }
  [[nodiscard]] constexpr bool has_table_row(Index b, Index t) const {
    return !positions.given() || (position(b, t) >= 0 && position(b, t) < cos.shape[0]);
  }
  /// The offset of a token's row in `cos` or `sin`, and the stride of its entries.
  [[nodiscard]] constexpr Index table_row(const View& table, Index b, Index t) const {
    return positions.given() ? table.offset(position(b, t)) : table.offset(b, t);
  }
  [[nodiscard]] constexpr Index entry_stride(const View& table) const {
    return positions.given() ? table.strides[1] : table.strides[2];
  }
};

}  // namespace lastbit
