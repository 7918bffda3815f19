// Where cuBLAS departs from the plain chain of fused multiply-adds that `dot_chain` models.
//
// It cuts a batch into pieces of 65,535 matrices, and picks a kernel for each piece.
// - A last piece of one matrix, a *lone* matrix, gets a kernel that splits the sum over k.
// - Some sizes of piece get a kernel that does not end by adding +0, and so can give -0.
#pragma once

#include "kernels/arith/orders.hpp"

namespace lastbit::arith {

inline constexpr std::int64_t largest_piece = 65535;
inline constexpr int eager_chunk = 64;

/// Whether matrix number `matrix` of a batch of `count` is left over in a piece of its own.
LASTBIT_HD bool is_lone(std::int64_t matrix, std::int64_t count) {
  return matrix + 1 == count && count > 1 && count % largest_piece == 1;
}

/// The terms are cut into slices, which are dealt out to the chains in turn. The chains' results
/// are then added in order. The default is no split.
struct Split {
  int chains = 1;
  int slice = 8;
};

/// One element of a lone matrix's product. It is never -0.
template <class Left, class Right>
LASTBIT_HD float split_dot(Split split, int depth, const Left& left, const Right& right) {
  float total = 0;
  for (int chain = 0; chain < split.chains; ++chain) {
    float sum = 0;
    for (int start = chain * split.slice; start < depth; start += split.chains * split.slice) {
      for (int k = start; k < start + split.slice; ++k) sum = fma_rn(left(k), right(k), sum);
    }
    total = add_rn(total, sum);
  }
  return total;
}

/// How each of a chunk's products is split. kernels/cpu/gdn/chunked.cpp has their equations.
struct ChunkSplits {
  Split l;
  Split scores;
  Split u;  ///< with `w`, only where an explicit inverse multiplies
  Split w;
  Split w_state;
  Split q_state;
  Split scores_delta;
  Split update;
};

/// cuBLAS's choices for one call of the chunked rule. Eager takes some products in one batch of all
/// chunks of all heads, and the others in its loop over the chunks, in a batch of all heads. Heads
/// are counted through the whole batch, row by row. The default departs from the chain nowhere.
struct ProductChoices {
  std::int64_t heads = 0;
  ChunkSplits lone{};
  /// For L and the scores where eager has no tokens to pad, and so may leave k's layout as it is.
  Split lone_unpadded_scores{};
  bool scores_in_loop = false;
  /// Whether the state's update keeps a -0 in the pieces of 65,535 heads, and in the last piece.
  bool keeps_in_whole_pieces = false;
  bool keeps_in_last_piece = false;

  [[nodiscard]] LASTBIT_HD bool is_lone_head(std::int64_t head) const {
    return is_lone(head, heads);
  }

  /// `length` counts the sequence's tokens.
  [[nodiscard]] LASTBIT_HD bool is_lone_chunk(std::int64_t head, std::int64_t chunk,
                                              std::int64_t length) const {
    const std::int64_t chunks = (length + eager_chunk - 1) / eager_chunk;
    return is_lone(head * chunks + chunk, heads * chunks);
  }

  [[nodiscard]] LASTBIT_HD ChunkSplits splits(std::int64_t head, std::int64_t chunk,
                                              std::int64_t length) const {
    ChunkSplits outside{};
    if (is_lone_chunk(head, chunk, length)) {
      outside = lone;
      if (length % eager_chunk == 0) outside.l = outside.scores = lone_unpadded_scores;
    }
    ChunkSplits splits = is_lone_head(head) ? lone : ChunkSplits{};
    splits.l = outside.l;
    splits.u = outside.u;
    splits.w = outside.w;
    if (!scores_in_loop) splits.scores = outside.scores;
    return splits;
  }

  /// The zero that is added to the chain of the state's update. Adding -0 changes nothing.
  ///
  /// No other product that can keep a -0 passes it on to a result. But a chain that underflows ends
  /// with the sign of its last zero term, so where this is -0, the signs of the zeros in L, U and
  /// delta count too.
  [[nodiscard]] LASTBIT_HD float last_update_term(std::int64_t head) const {
    const bool in_last_piece = head >= heads - heads % largest_piece;
    return (in_last_piece ? keeps_in_last_piece : keeps_in_whole_pieces) ? -0.0F : 0.0F;
  }
};

}  // namespace lastbit::arith
