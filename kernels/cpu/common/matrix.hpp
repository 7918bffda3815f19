// The twins' working storage: FP32 matrices, and rows moved in and out of the caller's views.
#pragma once

#include <vector>

#include "kernels/cpu/common/lanes.hpp"
#include "lastbit/simulate.hpp"
#include "support/index.hpp"

namespace lastbit::cpu {

using simulate::Format;

/// A window onto a Matrix.
struct Block {
  float* data;
  int rows;
  int cols;
  Index stride;

  float* operator[](int row) const { return data + row * stride; }

  [[nodiscard]] Block part(int row, int col, int part_rows, int part_cols) const {
    return {(*this)[row] + col, part_rows, part_cols, stride};
  }
};

/// Starts as zeros. Rows start on cache lines, and are padded to a whole number of Lanes.
class Matrix : public Block {
 public:
  Matrix(Index row_count, Index col_count)
      : Block{nullptr, static_cast<int>(row_count), static_cast<int>(col_count),
              stride_for(col_count)},
        storage_(static_cast<std::size_t>(row_count * stride + line_floats)) {
    const auto misplaced =
        reinterpret_cast<std::uintptr_t>(storage_.data()) / sizeof(float) % line_floats;
    data = storage_.data() + (line_floats - misplaced);
  }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;

  void clear() { std::ranges::fill(storage_, 0.0F); }

 private:
  static constexpr int line_floats = 16;

  /// An odd number of lines spreads a column over all the sets of a cache.
  static constexpr Index stride_for(Index col_count) {
    return ceil_div(col_count, lane_count) * lane_count + line_floats;
  }

  std::vector<float> storage_;
};

/// `count` elements from `offset` on, `stride` apart.
void load_row(const View& view, Index offset, Index stride, Index count, float* to);
void store_row(const View& view, Index offset, Index stride, Index count, const float* from);

/// The last two axes of `view`, from `offset` on.
void load_block(const View& view, Index offset, const Block& to);
void store_block(const View& view, Index offset, const Block& from);

void copy(const Block& from, const Block& to);
void transpose(const Block& from, const Block& to);
void round_in_place(Format format, const Block& block);

/// How a what-if study narrows a matrix product.
struct ProductFormats {
  Format operands = Format::float32;
  Format accumulate = Format::float32;
  simulate::Product product = simulate::Product::fma_chain;
};

/// c = a b, each element being an `arith::dot_chain` unless `formats` says otherwise.
void multiply(const Block& a, const Block& b, const Block& c, ProductFormats formats = {});

}  // namespace lastbit::cpu
