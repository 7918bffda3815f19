// Forward substitution, (I + L) X = B, with each thread's columns of X in its registers and L
// broadcast from shared memory.
//
// It gives the bits of `arith::substitute`, which finishes one row at a time. Here a block of 8
// rows is solved, and is then taken out of all the rows below. Each row still meets its terms in
// the same order, but many rows are now in flight at once, which keeps the multiply-add units busy.
//
//     | s       |     s: the block on the diagonal, which `sweep_block` solves
//     | e .     |     e: the blocks that `eliminate` then applies, 4 rows at a time
//     | e . .   |     .: the same problem, one block smaller
//     | e . . . |
#pragma once

#include "kernels/arith/orders.hpp"
#include "kernels/cuda/common/vectors.cuh"

namespace lastbit::cuda {

/// The padding keeps rows 16-byte aligned, and makes neighbouring rows start in different banks.
template <int size>
using SharedSquare = std::array<Floats<size + 4>, size>;

/// How L lies in shared memory. By columns, the solve's operands fall in different register banks.
enum class LowerLayout : std::uint8_t { by_rows, by_columns };

/// The 4 x 4 entries of L from (row, col) on, counted from `corner` on the diagonal.
template <LowerLayout layout, int size>
__device__ __forceinline__ Tile<4, 4> load_lower_tile(const float* corner, int row, int col) {
  constexpr bool by_rows = layout == LowerLayout::by_rows;
  Tile<4, 4> tile;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* from = corner + ((by_rows ? row : col) + i) * (size + 4) + (by_rows ? col : row);
    const Floats<4> x = load_floats<4>(from);
#pragma unroll
    for (int j = 0; j < 4; ++j) (by_rows ? tile[i][j] : tile[j][i]) = x[j];
  }
  return tile;
}

/// The rows of a block on the diagonal, from the first 8 of `rest`.
template <LowerLayout layout, int size, int cols, class Rest>
__device__ __forceinline__ Tile<arith::solve_block, cols> sweep_block(const float* corner,
                                                                      const Rest& rest) {
  Tile<arith::solve_block, cols> x;
#pragma unroll
  for (int i = 0; i < arith::solve_block; ++i) x[i] = rest[i];
  // The block's lower half is three tiles of 4 x 4: upper left, lower left and lower right.
  unrolled<3>([&](auto part) {
    constexpr int row = part == 0 ? 0 : 4;
    constexpr int col = part == 2 ? 4 : 0;
    const Tile<4, 4> l = load_lower_tile<layout, size>(corner, row, col);
#pragma unroll
    for (int step = 0; step < 16 * cols; ++step) {
      const int j = step / (4 * cols);  // the term
      const int c = step / 4 % cols;    // the column
      const int i = step % 4;           // the row
      if (row + i > col + j) x[row + i][c] = arith::fma_rn(-l[i][j], x[col + j][c], x[row + i][c]);
    }
  });
  return x;
}

/// Takes a solved block out of the 4 rows from `row` on, and moves them up by a block in `rest`.
template <arith::SolveOrder order, LowerLayout layout, int size, int cols, bool transposed,
          class Rest>
__device__ __forceinline__ void eliminate(const float* corner,
                                          const Tile<arith::solve_block, cols>& x, int row,
                                          Rest& rest) {
  // A sweep takes each term out of the row itself. The blocked order first sums the block's terms.
  constexpr bool sweep = order == arith::SolveOrder::sweep;
  Tile<4, cols> sums{};
  if constexpr (sweep) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = rest[row + i];
  }
#pragma unroll
  for (int done = 0; done < arith::solve_block; done += 4) {
    const int col = transposed ? 4 - done : done;
    const Tile<4, 4> l = load_lower_tile<layout, size>(corner, row, col);
#pragma unroll
    for (int step = 0; step < 16 * cols; ++step) {
      const int j = transposed ? 3 - step / (4 * cols) : step / (4 * cols);
      const auto [i, c] = serpentine(step % (4 * cols), cols);
      sums[i][c] = arith::fma_rn(sweep ? -l[i][j] : l[i][j], x[col + j][c], sums[i][c]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int c = 0; c < cols; ++c) {
      rest[row + i - arith::solve_block][c] =
          sweep ? sums[i][c] : arith::sub_rn(rest[row + i][c], sums[i][c]);
    }
  }
}

/// Solves blocks [first, end) of 8 rows, and takes each out of the rows below it, as far as block
/// `blocks`. It calls `emit(first_row, solved_block)` for each.
///
/// `rest` holds the rows from block `first` on. The rows still to do move up in it as they are
/// updated: a register cannot be indexed at run time, and this way one copy of the code serves
/// every block. With `transposed` the bits are those of `arith::substitute_transposed`.
template <arith::SolveOrder order, LowerLayout layout, int size, int cols, bool transposed = false,
          std::size_t rows, class Emit>
__device__ __forceinline__ void solve_blocks(const SharedSquare<size>& l, int first, int end,
                                             int blocks, std::array<Floats<cols>, rows>& rest,
                                             const Emit& emit) {
  static_assert(order != arith::SolveOrder::dot);
  constexpr int block = arith::solve_block;
#pragma unroll 1
  for (int done = first; done < end; ++done) {
    const float* corner = &l[done * block][done * block];
    const Tile<block, cols> x = sweep_block<layout, size, cols>(corner, rest);
    emit(done * block, x);
    unrolled_while<rows / block - 1>([&](auto above) {
      if (above > 0 && done + above + 1 >= blocks) return false;
      eliminate<order, layout, size, cols, transposed>(corner, x, (above + 1) * block, rest);
      eliminate<order, layout, size, cols, transposed>(corner, x, (above + 1) * block + 4, rest);
      return true;
    });
  }
}

/// `solve_blocks` from block `first` to the last of `blocks`, which has no rows below it.
template <arith::SolveOrder order, LowerLayout layout, int size, int cols, bool transposed = false,
          std::size_t rows, class Emit>
__device__ __forceinline__ void solve_columns(const SharedSquare<size>& l, int blocks,
                                              std::array<Floats<cols>, rows>& rest,
                                              const Emit& emit, int first = 0) {
  solve_blocks<order, layout, size, cols, transposed>(l, first, blocks - 1, blocks, rest, emit);
  const int last = (blocks - 1) * arith::solve_block;
  emit(last, sweep_block<layout, size, cols>(&l[last][last], rest));
}

/// One column, in place in memory, by the definition. That is slow. It is for the order that only
/// batches of up to 8 matrices get, unless another is named.
template <LowerLayout layout, int size, arith::SolveOrder order = arith::SolveOrder::dot,
          class Element>
__device__ void solve_column_by_dots(const SharedSquare<size>& l, int rows, const Element& x) {
  struct RowOfL {
    const SharedSquare<size>& l;
    int i;
    __device__ float operator[](int j) const {
      return layout == LowerLayout::by_rows ? l[i][j] : l[j][i];
    }
  };
#pragma unroll 1
  for (int i = 0; i < rows; ++i) {
    x(i) = arith::substitute<float>(order, i, x(i), RowOfL{l, i}, x);
  }
}

}  // namespace lastbit::cuda
