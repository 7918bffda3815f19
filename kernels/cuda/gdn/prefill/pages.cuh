// One chunk of q, k or v in shared memory, in its own dtype, for a block with a thread to a token.
#pragma once

#include "kernels/arith/orders.hpp"
#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/gdn/prefill/record.cuh"

namespace lastbit::cuda {

inline constexpr int page_cols = 128;
inline constexpr int page_stride = page_cols + 16;  ///< which spreads the rows over the banks

constexpr int pages_for(int cols) { return (cols + page_cols - 1) / page_cols; }

/// 128 columns of a chunk.
template <class T>
struct alignas(16) Page {
  std::array<std::array<T, page_stride>, chunk_rows> rows;
};

/// An entry of a run of pages.
template <class T>
__device__ __forceinline__ T* entry_of(Page<T>* pages, unsigned token, unsigned col) {
  return &pages[col / page_cols].rows[token][col % page_cols];
}

/// One head's rows for the tokens of a chunk.
struct ChunkRows {
  const View& view;
  Index start;
  int tokens;

  /// Fills whole slices of `pages`, with zeros past the last token and column. T is the view's
  /// dtype or FP32. Some of the copies may still be in flight on return.
  template <class T>
  __device__ __forceinline__ void fetch(bool grouped, Page<T>* pages) const {
    if (grouped && size_of(view.dtype) == sizeof(T)) return fetch_rows(pages);
    if constexpr (std::is_same_v<T, float>) {
      arith::with_float_type(view.dtype, [&]<class From>(From) { fetch_columns<From>(pages); });
    } else {
      fetch_columns<T>(pages);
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

  template <class T>
  __device__ __forceinline__ void fetch_rows(Page<T>* pages) const {
    constexpr int group = 16 / sizeof(T);
    constexpr int across = page_cols / group;
    constexpr int down = chunk_rows / across;
    const auto token = static_cast<int>(threadIdx.x / across);
#pragma unroll 1
    for (int col = threadIdx.x % across * group; col / slice_cols * slice_cols < cols();
         col += page_cols) {
      const T* from = elements<const T>(view) + start + token * view.strides[1] + col;
      T* to = entry_of(pages, token, col);
      const int rows = col < cols() ? tokens - token : 0;
#pragma unroll 16
      for (int row = 0; row < chunk_rows; row += down, from += down * view.strides[1]) {
        copy_async_or_clear(to + row * page_stride, from, row < rows);
      }
    }
  }

  /// A thread to a token, which suits HF's layer: its q, k and v are transposes of the convolution.
  template <class From, class T>
  __device__ __forceinline__ void fetch_columns(Page<T>* pages) const {
    const auto token = static_cast<int>(threadIdx.x);
    const From* from = elements<const From>(view) + start + token * view.strides[1];
#pragma unroll 1
    for (int col = 0; col < cols(); col += slice_cols) {
      const int valid = token < tokens ? cols() - col : 0;
      Floats<slice_cols> x;
#pragma unroll
      for (int j = 0; j < slice_cols; ++j, from += view.strides[3]) {
        x[j] = arith::widen(j < valid ? *from : From{});
      }
      store_floats(entry_of(pages, token, col), x);
    }
  }
};

/// `arith::ordered_sum` of the squares of a thread's own token. The orders that all but the
/// smallest calls get are written out. They add in +0 at other places than the definition does,
/// which changes no sum of squares.
template <class T>
__device__ __forceinline__ float sum_squares(Page<T>* pages, int cols, arith::SumOrder order) {
  using arith::add_rn;
  using arith::mul_rn;
  if (order.threads != slice_cols) {
    return arith::ordered_sum<float>(order, cols, [pages](int col) {
      const float x = arith::widen(*entry_of(pages, threadIdx.x, col));
      return mul_rn(x, x);
    });
  }
  const auto squares = [pages](int col) {
    Floats<slice_cols> x = load_floats<slice_cols>(entry_of(pages, threadIdx.x, col));
#pragma unroll
    for (float& entry : x) entry = mul_rn(entry, entry);
    return x;
  };
  const auto add_squares = [&squares](Floats<slice_cols>& sums, int col) {
    const Floats<slice_cols> x = squares(col);
#pragma unroll
    for (int j = 0; j < slice_cols; ++j) sums[j] = add_rn(sums[j], x[j]);
  };
  Floats<slice_cols> sums{};
  if (order.load_width == 1) {  // under 128 columns, so an accumulator has one term at most
#pragma unroll 1
    for (int col = 0; col < cols; col += slice_cols) add_squares(sums, col);
  } else {
#pragma unroll
    for (int col = 0; col < page_cols; col += slice_cols) {
      Floats<slice_cols> x = squares(col);
      if (col + page_cols < cols) add_squares(x, col + page_cols);
#pragma unroll
      for (int j = 0; j < slice_cols; j += 4) {
        sums[(col + j) / 4] = add_rn(add_rn(add_rn(x[j], x[j + 1]), x[j + 2]), x[j + 3]);
      }
    }
  }
  unrolled<5>([&](auto level) {
    constexpr int half = slice_cols / 2 >> level;
#pragma unroll
    for (int j = 0; j < half; ++j) sums[j] = add_rn(sums[j], sums[j + half]);
  });
  return sums[0];
}

}  // namespace lastbit::cuda
