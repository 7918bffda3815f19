// What `prepare` leaves for `scan` for one chunk of one head. The products' left operands lie just
// as `scan` reads them from shared memory, so that one bulk copy brings each. Offsets are in
// floats.
#pragma once

#include "support/problems/gdn.hpp"

namespace lastbit::cuda {

/// The rows of a record. Chunks of 16 or 32 tokens are padded to it.
inline constexpr int chunk_rows = 64;

/// Threads move a matrix's rows in *quads*, of 4 rows. A quad of tokens is either *adjacent*,
/// 4p + i, or *spread*, p + 16i. Spread quads all have the same share of a triangle.
inline constexpr int quads = chunk_rows / 4;

/// q, k and v are worked on in *slices* of this many columns. Zeros pad the last.
inline constexpr int slice_cols = 32;

/// The left operand of 64 terms of a product with 128 rows, in two halves of 16 quads. Each half
/// has the order in which its writers fill whole sectors. In both, 8 terms take 512 floats.
struct Panel {
  static constexpr int depth = 64;
  static constexpr int rows = 2 * chunk_rows;
  static constexpr int floats = rows * depth;

  static constexpr int upper(unsigned quad, unsigned k) {
    return k / 8 * 512 + k % 2 * 256 + quad * 16 + k % 8 / 2 * 4;
  }
  static constexpr int lower(int quad, int k) { return floats / 2 + k * chunk_rows + quad * 4; }
};

/// The scores' 10 blocks of 16 x 16 that reach the diagonal or lie below it.
struct Scores {
  static constexpr int floats = 10 * quads * quads;

  /// Term k of row i of a spread quad.
  static constexpr int at(int quad, int i, int k) {
    return i * (i + 1) / 2 * quads * quads + k / 4 * chunk_rows + quad * 4 + k % 4;
  }
};

/// In order:
/// - exp(gamma_last), once for each lane of a warp;
/// - a panel for each 64 of K: W in adjacent quads, above the decayed q in spread ones;
/// - a panel for each 128 of K: the decayed k^T, in adjacent quads, 16 rows in each half by turns;
/// - the scores;
/// - U in adjacent quads, laid out like W.
///
/// What lies past `key_cols` in a panel is never written, and never reaches a result.
struct Record {
  static constexpr int decays = 0;
  static constexpr int panels = 32;

  int key_cols;  ///< K in whole slices
  int value_cols;
  int read_panels;
  int key_panels;

  static constexpr Record of(const GdnSizes& sizes) {
    return {static_cast<int>(ceil_div(sizes.key_size, slice_cols) * slice_cols),
            static_cast<int>(ceil_div(sizes.value_size, slice_cols) * slice_cols),
            static_cast<int>(ceil_div(sizes.key_size, Panel::depth)),
            static_cast<int>(ceil_div(sizes.key_size, Panel::rows))};
  }

  /// The panel that holds column `col` of W and q, and that which holds column `col` of k.
  static constexpr int read_panel(unsigned col) {
    return panels + col / Panel::depth * Panel::floats;
  }
  [[nodiscard]] constexpr int key_panel(unsigned col) const {
    return panels + (read_panels + col / Panel::rows) * Panel::floats;
  }
  /// Where entry (row, token) of k^T lies in its panel, for the first row of a quad.
  static constexpr int key_entry(unsigned row, unsigned token) {
    const int quad = row / 32 * 4 + row / 4 % 4;
    return row / 16 % 2 == 0 ? Panel::upper(quad, token) : Panel::lower(quad, token);
  }
  /// Which row of k^T is row i of the two quads `quad`, with the upper one first.
  static constexpr int key_row(int quad, int i) {
    return quad / 4 * 32 + quad % 4 * 4 + i / 4 * 16 + i % 4;
  }

  [[nodiscard]] constexpr int panel_count() const { return read_panels + key_panels; }
  [[nodiscard]] constexpr int scores() const { return panels + panel_count() * Panel::floats; }
  [[nodiscard]] constexpr int u() const { return scores() + Scores::floats; }
  [[nodiscard]] constexpr int floats() const { return u() + chunk_rows * value_cols; }

  [[nodiscard]] constexpr int state_rows() const { return key_panels * Panel::rows; }
  [[nodiscard]] constexpr int state_floats() const { return key_cols * value_cols; }
};

}  // namespace lastbit::cuda
