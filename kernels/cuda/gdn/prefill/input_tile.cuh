// One chunk of q, k or v in `prepare`'s shared memory, in its own dtype. The block has one thread
// for each token.
#pragma once

#include "kernels/arith/orders.hpp"
#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/gdn/prefill/record.cuh"

namespace lastbit::cuda {

inline constexpr int input_tile_cols = 128;
inline constexpr int input_tile_stride = input_tile_cols + 16;

/// 128 columns of a chunk, row by row. Wider heads take two tiles, one after the other. The padding
/// makes neighbouring tokens start in different banks.
///
///     token 0    | 128 columns | 16 unused |
///     ...
///     token 63   | 128 columns | 16 unused |
template <class T>
struct alignas(16) InputTile {
  std::array<std::array<T, input_tile_stride>, chunk_rows> rows;
  static_assert(sizeof(rows[0]) % 16 == 0, "rows are filled 16 bytes at a time");
};
static_assert(input_tile_cols % col_multiple == 0 && max_head_size <= 2 * input_tile_cols);

constexpr int input_tiles_for(int cols) { return (cols + input_tile_cols - 1) / input_tile_cols; }

template <class T>
__device__ __forceinline__ T* entry_of(InputTile<T>* tiles, unsigned token, unsigned col) {
  return &tiles[col / input_tile_cols].rows[token][col % input_tile_cols];
}

/// One head's rows in global memory, for the tokens of a chunk.
struct ChunkRows {
  const View& view;
  Index start;
  int tokens;

  /// Fills `tiles`, with zeros past the last token and in the padded columns. T is the view's dtype
  /// or FP32. Some of the copies may still be in flight on return.
  template <class T>
  __device__ __forceinline__ void fetch(bool grouped, InputTile<T>* tiles) const {
    if (grouped && size_of(view.dtype) == sizeof(T)) return fetch_rows(tiles);
    if constexpr (std::is_same_v<T, float>) {
      arith::with_float_type(view.dtype, [&]<class From>(From) { fetch_columns<From>(tiles); });
    } else {
      fetch_columns<T>(tiles);
    }
  }

  /// Brings a transposed view into the L2 cache, since `fetch` has to wait for that kind.
  __device__ __forceinline__ void prefetch_columns() const {
    if (view.strides[1] != 1) return;
#pragma unroll 1
    for (int col = static_cast<int>(threadIdx.x); col < cols(); col += chunk_rows) {
      const Index first = start + col * view.strides[3];
      prefetch(view, first);
      prefetch(view, first + tokens - 1);
    }
  }

 private:
  [[nodiscard]] __device__ int cols() const { return static_cast<int>(view.shape[3]); }

  /// For rows that are contiguous and aligned: neighbouring threads copy neighbouring 16 bytes.
  template <class T>
  __device__ __forceinline__ void fetch_rows(InputTile<T>* tiles) const {
    constexpr int cols_per_copy = 16 / sizeof(T);
    constexpr int threads_per_row = input_tile_cols / cols_per_copy;
    constexpr int rows_per_pass = chunk_rows / threads_per_row;
    const auto token = static_cast<int>(threadIdx.x / threads_per_row);
    const auto within_padding = [this](int col) {
      return col / col_multiple * col_multiple < cols();
    };
#pragma unroll 1
    for (int col = threadIdx.x % threads_per_row * cols_per_copy; within_padding(col);
         col += input_tile_cols) {
      const T* from = elements<const T>(view) + start + token * view.strides[1] + col;
      T* to = entry_of(tiles, token, col);
      const int valid_rows = col < cols() ? tokens - token : 0;
#pragma unroll 16
      for (int row = 0; row < chunk_rows; row += rows_per_pass) {
        copy_async_or_clear(to + row * input_tile_stride, from, row < valid_rows);
        from += rows_per_pass * view.strides[1];
      }
    }
  }

  /// For any strides: each thread loads its own token. That suits HF's layer, whose q, k and v are
  /// transposes of the convolution's output, so that neighbouring tokens are neighbours in memory.
  template <class From, class T>
  __device__ __forceinline__ void fetch_columns(InputTile<T>* tiles) const {
    const auto token = static_cast<int>(threadIdx.x);
    const From* from = elements<const From>(view) + start + token * view.strides[1];
#pragma unroll 1
    for (int col = 0; col < cols(); col += col_multiple) {
      const int valid_cols = token < tokens ? cols() - col : 0;
      Floats<col_multiple> x;
#pragma unroll
      for (int j = 0; j < col_multiple; ++j, from += view.strides[3]) {
        x[j] = arith::widen(j < valid_cols ? *from : From{});
      }
      store_floats(entry_of(tiles, token, col), x);
    }
  }
};

/// `arith::ordered_sum` of the squares of this thread's token.
///
/// All but the smallest calls get an order with 32 of torch's threads. Those orders are written out
/// here, with a register for each of these threads. They add in +0 at other places than the
/// definition does, which changes no sum of squares.
template <class T>
__device__ __forceinline__ float sum_squares(InputTile<T>* tiles, int cols, arith::SumOrder order) {
  using arith::add_rn;
  using arith::mul_rn;
  constexpr int threads = 32;
  static_assert(threads == col_multiple, "a load of 32 columns stays within the padding");
  if (order.threads != threads) {
    return arith::ordered_sum<float>(order, cols, [tiles](int col) {
      const float x = arith::widen(*entry_of(tiles, threadIdx.x, col));
      return mul_rn(x, x);
    });
  }
  const auto squares = [tiles](int col) {
    Floats<threads> x = load_floats<threads>(entry_of(tiles, threadIdx.x, col));
#pragma unroll
    for (float& entry : x) entry = mul_rn(entry, entry);
    return x;
  };
  const auto add_squares = [&squares](Floats<threads>& sums, int col) {
    const Floats<threads> x = squares(col);
#pragma unroll
    for (int j = 0; j < threads; ++j) sums[j] = add_rn(sums[j], x[j]);
  };
  Floats<threads> sums{};
  if (order.load_width == 1) {
    // Under 128 columns, torch's thread t chains columns t, t + 32, and so on.
#pragma unroll 1
    for (int col = 0; col < cols; col += threads) add_squares(sums, col);
  } else {
    // Otherwise it adds column c + 128 to column c, and then chains columns 4t to 4t + 3.
#pragma unroll
    for (int col = 0; col < input_tile_cols; col += threads) {
      Floats<threads> x = squares(col);
      if (col + input_tile_cols < cols) add_squares(x, col + input_tile_cols);
#pragma unroll
      for (int j = 0; j < threads; j += 4) {
        sums[(col + j) / 4] = add_rn(add_rn(add_rn(x[j], x[j + 1]), x[j + 2]), x[j + 3]);
      }
    }
  }
  // The threads' results are folded.
  unrolled<5>([&](auto level) {
    constexpr int half = threads / 2 >> level;
#pragma unroll
    for (int j = 0; j < half; ++j) sums[j] = add_rn(sums[j], sums[j + half]);
  });
  return sums[0];
}

}  // namespace lastbit::cuda
