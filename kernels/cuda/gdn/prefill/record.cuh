// A *record* is what `prepare` leaves in global memory for `scan`, for one chunk of one head. The
// products' left operands lie just as `scan` reads them from shared memory, so that one bulk copy
// brings each. All offsets and sizes here count floats.
#pragma once

#include "support/problems/gdn.hpp"

namespace lastbit::cuda {

/// The rows of a record, one for each token. Chunks of 16 or 32 tokens are padded to it.
inline constexpr int chunk_rows = 64;

/// A *fragment* is the 4 rows of a 64-row matrix that one thread works on. Its 4 entries of a
/// column lie side by side in memory, so that one 16-byte load brings them. There are two kinds:
///
///     contiguous fragment f:   rows 4f, 4f + 1, 4f + 2, 4f + 3
///     strided fragment f:      rows f, f + 16, f + 32, f + 48
///
/// Strided fragments suit triangular matrices, because each has the same share of the triangle.
inline constexpr int fragment_rows = 4;
inline constexpr int fragments = chunk_rows / fragment_rows;

/// K and V are padded with zeros to a multiple of this.
inline constexpr int col_multiple = 32;

/// The left operand of a product: 128 rows by 64 terms. A thread of `scan` multiplies fragment f of
/// the upper half and fragment f of the lower half. Each half has the order in which its writers
/// fill whole 32-byte sectors. Below, each of k0, k1, ... and f0, f1, ... is 4 floats.
///
///     upper half:   | f0: k0 k2 k4 k6 | f1: k0 k2 k4 k6 | ... | f15: k0 k2 k4 k6 |
///                   | f0: k1 k3 k5 k7 | f1: k1 k3 k5 k7 | ... | f15: k1 k3 k5 k7 |
///                   and the same for each further 8 terms
///
///     lower half:   | k0: f0 f1 ... f15 | k1: f0 f1 ... f15 | ... | k63: f0 f1 ... f15 |
struct OperandTile {
  static constexpr int rows = 2 * chunk_rows;
  static constexpr int terms = 64;
  static constexpr int floats = rows * terms;

  static constexpr int upper(unsigned fragment, unsigned term) {
    return term / 8 * 512 + term % 2 * 256 + fragment * 16 + term % 8 / 2 * fragment_rows;
  }
  static constexpr int lower(int fragment, int term) {
    return floats / 2 + term * chunk_rows + fragment * fragment_rows;
  }
};

/// How the 128 rows of k^T that make one operand tile are dealt to its halves. Fragments are
/// contiguous, and the halves take turns every 16 rows:
///
///     rows of k^T:   0-15          16-31         32-47         48-63         ...
///     fragments:     upper 0-3     lower 0-3     upper 4-7     lower 4-7     ...
struct KeyTile {
  /// The row of k^T that a thread has as its row i. The upper fragment is i = 0 to 3, and the lower
  /// one i = 4 to 7.
  static constexpr int row(int fragment, int i) {
    return fragment / 4 * 32 + fragment % 4 * fragment_rows + i / 4 * 16 + i % 4;
  }

  /// Where a token's entries lie for the fragment that holds `row`.
  static constexpr int offset(unsigned row, unsigned token) {
    const int fragment = row / 32 * 4 + row / fragment_rows % 4;
    const bool is_upper = row / 16 % 2 == 0;
    return is_upper ? OperandTile::upper(fragment, token) : OperandTile::lower(fragment, token);
  }
};

/// The 64 x 64 scores, of which only the blocks of 16 x 16 on or below the diagonal are stored:
///
///     tokens  0-15    | 0 |
///     tokens 16-31    | 1 | 2 |
///     tokens 32-47    | 3 | 4 | 5 |
///     tokens 48-63    | 6 | 7 | 8 | 9 |
///
/// Row i of a strided fragment lies in row i of blocks. Within a block, 4 adjacent terms of a token
/// lie side by side, then the same terms of the other 15 tokens, and then the next 4 terms.
struct ScoreTile {
  static constexpr int block = 16;
  static constexpr int floats = 10 * block * block;

  static constexpr int offset(int fragment, int i, int term) {
    const int blocks_above = i * (i + 1) / 2;
    return blocks_above * block * block + term / 4 * (4 * block) + fragment * 4 + term % 4;
  }
};

/// The parts of a record, in order:
///
///     | decay | [W; q] tiles | k^T tiles | scores | U |
///
/// - decay: exp(gamma_last), once for each lane of a warp.
/// - [W; q]: an operand tile for each 64 columns of K. Its upper half is W, in contiguous
///   fragments, and its lower half is q exp(gamma), in strided ones.
/// - k^T: an operand tile for each 128 columns of K, of k exp(gamma_last - gamma). See `KeyTile`.
/// - scores: see `ScoreTile`.
/// - U: laid out like W, as an upper half that is as wide as V.
///
/// What lies past `key_cols` in a tile is never written, and never reaches a result.
struct Record {
  static constexpr int decay = 0;
  static constexpr int tiles = 32;

  int key_cols;    ///< K, padded
  int value_cols;  ///< V, padded
  int wq_tiles;
  int key_tiles;

  static constexpr Record of(const GdnSizes& sizes) {
    return {static_cast<int>(ceil_div(sizes.key_size, col_multiple) * col_multiple),
            static_cast<int>(ceil_div(sizes.value_size, col_multiple) * col_multiple),
            static_cast<int>(ceil_div(sizes.key_size, OperandTile::terms)),
            static_cast<int>(ceil_div(sizes.key_size, OperandTile::rows))};
  }

  /// The tile that holds column `col` of W and q.
  static constexpr int wq_tile(unsigned col) {
    return tiles + col / OperandTile::terms * OperandTile::floats;
  }
  /// The tile that holds column `col` of k.
  [[nodiscard]] constexpr int key_tile(unsigned col) const {
    return tiles + (wq_tiles + col / OperandTile::rows) * OperandTile::floats;
  }
  [[nodiscard]] constexpr int tile_count() const { return wq_tiles + key_tiles; }
  [[nodiscard]] constexpr int scores() const { return tiles + tile_count() * OperandTile::floats; }
  [[nodiscard]] constexpr int u() const { return scores() + ScoreTile::floats; }
  [[nodiscard]] constexpr int floats() const { return u() + chunk_rows * value_cols; }

  /// The rows of the state in `scan`'s shared memory.
  [[nodiscard]] constexpr int state_rows() const { return key_tiles * OperandTile::rows; }
  /// The size of a state that is carried from one segment to the next.
  [[nodiscard]] constexpr int state_floats() const { return key_cols * value_cols; }
};

/// Whether offset(0), offset(1), ... are aligned groups of 4 floats that fill `floats` exactly.
template <int floats, class Offset>
constexpr bool fills_exactly(const Offset& offset) {
  bool taken[floats / 4] = {};
  for (int i = 0; i < floats / 4; ++i) {
    const int at = offset(i);
    if (at % 4 != 0 || at >= floats || taken[at / 4]) return false;
    taken[at / 4] = true;
  }
  return true;
}

static_assert(fills_exactly<OperandTile::floats>([](int i) {
  return KeyTile::offset(i % (2 * fragments) * fragment_rows, i / (2 * fragments));
}));
static_assert(KeyTile::offset(KeyTile::row(6, 0), 9) == OperandTile::upper(6, 9));
static_assert(KeyTile::offset(KeyTile::row(6, 4), 9) == OperandTile::lower(6, 9));
static_assert(OperandTile::upper(0, 8) == OperandTile::lower(0, 8) - OperandTile::lower(0, 0),
              "one step takes both halves 8 terms further");
static_assert(ScoreTile::block == fragments &&
              ScoreTile::offset(15, 3, 63) == ScoreTile::floats - 1);
static_assert(Record::tiles % 32 == 0 && ScoreTile::floats % 32 == 0,
              "each part of a record starts on a 128-byte cache line");

}  // namespace lastbit::cuda
