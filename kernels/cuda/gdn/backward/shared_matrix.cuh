// The shared memory of a block of `prepare` or `finish`, and the steps that go through it row by
// row. It holds three matrices of 64 rows, x, y and z, each as one or two tiles of 128 columns:
//
//     | x | y | z | and for heads of more than 128, | more of x | more of y | more of z |
//
// A tile's rows are padded with 4 floats, so that neighbouring rows start in different banks. The
// padding of the first three tiles holds twelve `Column`s, of one number for each token.
//
// All threads make each call below together. A warp *owns* 8 adjacent rows of every matrix and
// column, and these steps touch no others, so they need no barrier of the block between them.
//
// The larger steps are not inlined, so that a kernel's code fits the instruction cache.
#pragma once

#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/gdn/backward/window.cuh"

namespace lastbit::cuda::backward {

inline constexpr int block_warps = block_threads / warp_size;
inline constexpr int shared_matrices = 3;
inline constexpr int tile_padding = 4;
inline constexpr int tile_stride = tile_cols + tile_padding;

using SharedTile = Tile<chunk, tile_stride>;
static_assert(shared_matrices * sizeof(SharedTile) <= 99 * 1024,
              "heads of 128 fit every supported GPU, and a Hopper multiprocessor holds two blocks");

__device__ __forceinline__ SharedTile& shared_tile(unsigned number) {
  return (&shared_as<SharedTile>())[number];
}

struct SharedMatrix {
  unsigned number;

  [[nodiscard]] __device__ float& operator()(unsigned row, unsigned col) const {
    return shared_tile(number + col / tile_cols * shared_matrices)[row][col % tile_cols];
  }
  [[nodiscard]] __device__ Floats<4> load(int row, int col) const {
    return load_floats<4>(&(*this)(row, col));
  }
  __device__ void store(int row, int col, const Floats<4>& x) const {
    store_floats(&(*this)(row, col), x);
  }
};

/// One number for each token. The first columns are those of `Scalar`.
struct Column {
  static constexpr unsigned count = shared_matrices * tile_padding;

  unsigned number = count;  ///< by default none

  [[nodiscard]] __device__ float& operator[](int token) const {
    return shared_tile(number / tile_padding)[token][tile_cols + number % tile_padding];
  }
  [[nodiscard]] __device__ bool given() const { return number < count; }
};

/// `step` applied to the elements of its arguments, side by side.
template <class Step, class... Groups>
__device__ __forceinline__ Floats<4> each(const Step& step, const Groups&... x) {
  return {step(x[0]...), step(x[1]...), step(x[2]...), step(x[3]...)};
}
__device__ __forceinline__ Floats<4> add(const Floats<4>& a, const Floats<4>& b) {
  return each([](float x, float y) { return arith::add_rn(x, y); }, a, b);
}
__device__ __forceinline__ Floats<4> mul(const Floats<4>& a, const Floats<4>& b) {
  return each([](float x, float y) { return arith::mul_rn(x, y); }, a, b);
}
__device__ __forceinline__ Floats<4> mul(const Floats<4>& a, float b) {
  return mul(a, {b, b, b, b});
}
__device__ __forceinline__ float chain(const Floats<4>& x) {
  float sum = 0;
  for (const float term : x) sum = arith::add_rn(sum, term);
  return sum;
}
__device__ __forceinline__ float fold(const Floats<4>& x) {
  return arith::add_rn(arith::add_rn(x[0], x[2]), arith::add_rn(x[1], x[3]));
}

inline constexpr int own_rows = chunk / block_warps;

__device__ __forceinline__ int first_own_row() { return warp_index() * own_rows; }

/// Calls `put(row, col, get(row, col))` for each 4 adjacent elements of 64 rows of `cols`. A thread
/// gets all that it has of a tile before it puts any, so that its loads overlap.
template <class Get, class Put>
__device__ __forceinline__ void for_rows(int cols, const Get& get, const Put& put) {
#pragma unroll 1
  for (int col = lane_index() * 4; col < cols; col += tile_cols) {
    std::array<decltype(get(0, 0)), own_rows> x;
#pragma unroll
    for (int i = 0; i < own_rows; ++i) x[i] = get(first_own_row() + i, col);
#pragma unroll
    for (int i = 0; i < own_rows; ++i) put(first_own_row() + i, col, x[i]);
  }
  __syncwarp();
}

/// to[row][col] = get(row, col), in shared or in global memory.
template <class To, class Get>
__device__ __forceinline__ void assign(const To& to, int cols, const Get& get) {
  for_rows(cols, get, [&](int row, int col, const Floats<4>& x) { to.store(row, col, x); });
}

__device__ __forceinline__ void copy(SharedMatrix from, const Matrix& to) {
  assign(to, to.stride, [&](int row, int col) { return from.load(row, col); });
}

/// Row i of `to` becomes that of `from` times factors[i].
__device__ __noinline__ inline void scale_rows(SharedMatrix from, Column factors, SharedMatrix to,
                                               int cols) {
  assign(to, cols, [&](int row, int col) { return mul(from.load(row, col), factors[row]); });
}

/// Starts to copy `rows` rows of one tile, an equal share by each warp. `wait_for_block_copies`
/// ends it.
template <int rows>
__device__ __forceinline__ void start_tile_copy(const float* from, int from_stride, float* to) {
  constexpr int share = rows / block_warps;
  from += warp_index() * share * from_stride + lane_index() * 4;
  to += warp_index() * share * tile_stride + lane_index() * 4;
#pragma unroll
  for (int row = 0; row < share; ++row)
    copy_async(to + row * tile_stride, from + row * from_stride);
}

/// Likewise for a whole matrix of 64 rows.
__device__ __noinline__ inline void start_copy(Matrix from, SharedMatrix to) {
#pragma unroll 1
  for (int col = 0; col < from.stride; col += tile_cols) {
    start_tile_copy<chunk>(from.data + col, from.stride, &to(0, col));
  }
}

/// The rows of an input or a gradient for one head's tokens. A missing view has none.
struct TokenRows {
  char* first;
  Index step;
  Index col_step;
  int count;
  int size;
  DType dtype;
  bool aligned;

  __device__ TokenRows(const TokenView& view, const Tokens& tokens)
      : first(static_cast<char*>(view.data) + tokens.offset(view, 0) * size_of(view.dtype)),
        step(view.strides[1]),
        col_step(view.strides[3]),
        count(view.given() ? tokens.count : 0),
        size(static_cast<int>(view.shape[3])),
        dtype(view.dtype),
        aligned(view.aligned) {}
};

/// Row i of `to` becomes (token i's row times factors[i]) times `scale`. Zeros pad it to 64 rows of
/// `cols`.
__device__ __noinline__ inline void load_tokens(TokenRows from, SharedMatrix to, int cols,
                                                Column factors = {}, float scale = 1) {
  const int first_row = first_own_row();
  Floats<own_rows> own_factors{};
#pragma unroll
  for (int i = 0; i < own_rows; ++i) {
    if (factors.given()) own_factors[i] = factors[first_row + i];
  }
#pragma unroll 1
  for (int col = lane_index() * 4; col < cols; col += tile_cols) {
    const int rows = col < from.size ? from.count - first_row : 0;
    Tile<own_rows, 4> x;
    arith::with_float_type(from.dtype, [&]<class T>(T) {
      const T* first = reinterpret_cast<const T*>(from.first) + first_row * from.step;
      __builtin_assume(__isGlobal(first));
      std::array<Packed<T, 4>, own_rows> groups{};
      if (from.aligned) {
        first += col;
#pragma unroll
        for (int i = 0; i < own_rows; ++i, first += from.step) {
          if (i < rows) groups[i] = Packed<T, 4>::at(first);
        }
#pragma unroll
        for (int i = 0; i < own_rows; ++i) x[i] = groups[i].floats();
        return;
      }
#pragma unroll 1
      for (int j = col; j < col + 4; ++j) {
#pragma unroll
        for (int i = 0; i < own_rows; ++i) {
          const bool inside = i < rows && j < from.size;
          to(first_row + i, j) =
              arith::widen(inside ? first[i * from.step + j * from.col_step] : T{});
        }
      }
#pragma unroll
      for (int i = 0; i < own_rows; ++i) x[i] = to.load(first_row + i, col);
    });
    if (factors.given()) {
#pragma unroll
      for (int i = 0; i < own_rows; ++i) x[i] = mul(x[i], own_factors[i]);
    }
    if (scale != 1) {
#pragma unroll
      for (int i = 0; i < own_rows; ++i) x[i] = mul(x[i], scale);
    }
#pragma unroll
    for (int i = 0; i < own_rows; ++i) to.store(first_row + i, col, x[i]);
  }
  __syncwarp();
}

/// Token i's row becomes row i of `from`.
__device__ __noinline__ inline void store_tokens(SharedMatrix from, TokenRows to) {
  const int first_row = first_own_row();
  const int rows = to.count - first_row;
  arith::with_float_type(to.dtype, [&]<class T>(T) {
    T* first = reinterpret_cast<T*>(to.first) + first_row * to.step;
    if (!to.aligned) {
#pragma unroll 1
      for (int i = 0; i < std::min(rows, int{own_rows}); ++i) {
#pragma unroll 1
        for (int col = lane_index(); col < to.size; col += warp_size) {
          first[i * to.step + col * to.col_step] = arith::narrow<T>(from(first_row + i, col));
        }
      }
      return;
    }
#pragma unroll 1
    for (int col = lane_index() * 4; col < to.size; col += tile_cols) {
      std::array<Packed<T, 4>, own_rows> groups;
#pragma unroll
      for (int i = 0; i < own_rows; ++i)
        groups[i] = Packed<T, 4>::of(from.load(first_row + i, col));
      T* next = first + col;
#pragma unroll
      for (int i = 0; i < own_rows; ++i, next += to.step) {
        using Word = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
        if (i < rows) __stwb(reinterpret_cast<Word*>(next), __builtin_bit_cast(Word, groups[i]));
      }
    }
  });
  __syncwarp();
}

/// The sum in `arith::strided_sum_order` of a row's first `size` terms, of which `terms(col)` gives
/// 4. Four lanes take the row, and lane a holds accumulator a of each of torch's 4 threads. Terms
/// past `size` must be zeros, which change no accumulator.
template <class Terms>
__device__ __forceinline__ float strided_sum(int size, const Terms& terms) {
  Floats<4> accumulators{};
#pragma unroll 4
  for (int col = threadIdx.x % 4 * 4; col < size; col += 16) {
    accumulators = add(accumulators, terms(col));
  }
  const auto of_thread = [](float accumulator) {
    const auto of_lane = [=](int a) { return __shfl_sync(all_lanes, accumulator, a, 4); };
    return chain(each(of_lane, std::array{0, 1, 2, 3}));
  };
  return fold(each(of_thread, accumulators));
}

/// sums[i] is the sum, in `order`, of a[i][j] (b[i][j] factors[i]) over the first `size` columns.
/// Only `arith::strided_sum_order` takes factors.
__device__ __noinline__ inline void row_dots(arith::SumOrder order, int size, SharedMatrix a,
                                             SharedMatrix b, Column sums, Column factors = {}) {
  if (size == tile_cols && order.load_width == arith::order_of_128.load_width) {
    // 8 lanes take a row. Each stands for torch's threads t, t + 8, t + 16 and t + 24, so the first
    // two steps of the fold need no shuffle.
    const unsigned t = threadIdx.x % 8;
    const int first_row = first_own_row() + lane_index() / 8;
    Floats<2> lane_sums;
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const auto of_thread = [&](unsigned thread) {
        const int row = first_row + 4 * pass;
        return chain(mul(a.load(row, 4 * thread), b.load(row, 4 * thread)));
      };
      lane_sums[pass] = fold(each(of_thread, std::array{t, t + 8, t + 16, t + 24}));
    }
    const Floats<2> sum{warp_fold<8>(lane_sums[0]), warp_fold<8>(lane_sums[1])};
    if (t < 2) sums[first_row + 4 * t] = t == 0 ? sum[0] : sum[1];
  } else if (order.load_width == 1 && order.threads == arith::strided_sum_order.threads) {
    const int row = threadIdx.x / 4;
    const float factor = factors.given() ? factors[row] : 1.0F;
    const float sum = strided_sum(
        size, [&](int col) { return mul(a.load(row, col), mul(b.load(row, col), factor)); });
    if (threadIdx.x % 4 == 0) sums[row] = sum;
  } else {
    // A lane stands for up to 4 of torch's threads. One that is not there brings +0.
    static_assert(arith::most_row_threads == 4 * warp_size);
#pragma unroll 1
    for (int row = first_own_row(); row < first_own_row() + own_rows; ++row) {
      const auto term = [&](int j) { return arith::mul_rn(a(row, j), b(row, j)); };
      const auto of_thread = [&](int thread) {
        return thread < order.threads ? arith::thread_sum<float>(order, thread, size, term) : 0.0F;
      };
      const int t = lane_index();
      const float sum = warp_fold(fold(each(of_thread, std::array{t, t + 32, t + 64, t + 96})));
      if (t == 0) sums[row] = sum;
    }
  }
  __syncwarp();
}

}  // namespace lastbit::cuda::backward
