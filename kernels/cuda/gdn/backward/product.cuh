// Matrix products by one block. Every element is `arith::dot_chain` and `arith::finish_product`.
//
// This is the usual FP32 GEMM. The block makes one tile of the result at a time, 64 rows by 64 or
// 128 columns, and each thread keeps 8 x 4 or 8 x 8 of it in registers. The operands pass through
// shared memory in slices of 16 along k, in two stages: the next slice is read into registers while
// this one is multiplied.
#pragma once

#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/gdn/backward/window.cuh"

namespace lastbit::cuda::backward {

inline constexpr int slice_depth = 16;

/// A slice of one operand, as [k][row or column of the result].
template <int size>
using Slice = Tile<slice_depth, size + 4>;

struct alignas(16) Stages {
  std::array<Slice<chunk>, 2> left;
  std::array<Slice<tile_cols>, 2> right;
};

/// A matrix whose row i is to be multiplied by scale[i] first, if there is a scale.
struct Operand {
  Matrix matrix;
  const float* scale = nullptr;

  // NOLINTNEXTLINE(misc-explicit-constructor): a matrix is an operand as it is
  __device__ Operand(const Matrix& plain) : matrix(plain) {}
  __device__ Operand(const Matrix& rows, const Column& by) : matrix(rows), scale(by.data()) {}

  [[nodiscard]] __device__ Floats<4> scaled(int row, Floats<4> x) const {
    if (scale == nullptr) return x;
    for (float& element : x) element = arith::mul_rn(element, scale[row]);
    return x;
  }
  /// For code that does not know whether there is a scale, and would branch between its loads.
  [[nodiscard]] __device__ float factor(int row) const {
    return scale == nullptr ? 1.0F : scale[row];
  }
  [[nodiscard]] __device__ Floats<4> load(int row, int col) const {
    return scaled(row, matrix.load(row, col));
  }
};

/// Which of a b, a^T b and a b^T.
enum class Form : std::uint8_t { a_b, at_b, a_bt };

/// A thread's share of a slice, on its way to shared memory. The operand's rows run along k if
/// `along_k`, and then the slice is transposed as it is stored.
template <int size, bool along_k>
class SliceInFlight {
 public:
  /// The slice from `k` on, for the result's rows or columns from `first` on.
  __device__ void load(const Operand& operand, int first, int k) {
#pragma unroll
    for (int i = 0; i < groups; ++i) {
      x_[i] = along_k ? operand.matrix.load(first + row(i), k + col())
                      : operand.matrix.load(k + row(i), first + col());
    }
  }

  template <class To>
  __device__ void store(const Operand& operand, int first, int k, To& slice) const {
#pragma unroll
    for (int i = 0; i < groups; ++i) {
      const Floats<4> x = operand.scaled((along_k ? first : k) + row(i), x_[i]);
      if constexpr (along_k) {
#pragma unroll
        for (int j = 0; j < 4; ++j) slice[col() + j][row(i)] = x[j];
      } else {
        store_floats(&slice[row(i)][col()], x);
      }
    }
  }

 private:
  static constexpr int groups = size * slice_depth / 4 / block_threads;
  static constexpr int threads_per_row = (along_k ? slice_depth : size) / 4;

  __device__ static int row(int i) { return (threadIdx.x + i * block_threads) / threads_per_row; }
  __device__ static int col() { return threadIdx.x % threads_per_row * 4; }

  Tile<groups, 4> x_;
};

/// Calls `use(load(i))` for i from 0 to count - 1, in a loop of `unroll` steps, with each load one
/// step early. A scheduler has only two warps here, too few to hide the latency of shared memory.
template <int count, int unroll, class Load, class Use>
__device__ __forceinline__ void run_ahead(const Load& load, const Use& use) {
  static_assert(count % unroll == 0);
  auto next = load(0);
#pragma unroll 1
  for (int first = 0; first < count; first += unroll) {
#pragma unroll
    for (int i = 1; i <= unroll; ++i) {
      const auto now = next;
      next = load(i < unroll ? first + i : std::min(first + i, count - 1));
      use(now);
    }
  }
}

/// A thread's elements of a tile: two groups of 4 rows, by one or two groups of 4 columns.
template <int cols>
struct Fragment {
  static constexpr int col_groups = cols / 64;
  Tile<8, 4 * col_groups> x{};

  // The threads stand in 8 rows of 16, and each warp in 4 rows of 8.
  __device__ static int row(int i) {
    return (ThreadGrid(threadIdx.x % 64).row * 4) + i / 4 * 32 + i % 4;
  }
  __device__ static int col(int group) {
    return (ThreadGrid(threadIdx.x).col + threadIdx.x / 64 * 8) * 4 + group * 64;
  }

  [[nodiscard]] __device__ Floats<4> at(int i, int group) const {
    return {x[i][4 * group], x[i][4 * group + 1], x[i][4 * group + 2], x[i][4 * group + 3]};
  }

  __device__ void add_products(const Slice<chunk>& left, const Slice<tile_cols>& right) {
    struct Factors {
      Tile<2, 4> a;
      Tile<col_groups, 4> b;
    };
    const auto load = [&](int k) {
      Factors factors;
#pragma unroll
      for (int i = 0; i < 2; ++i) factors.a[i] = load_in_order<4>(&left[k][row(4 * i)]);
#pragma unroll
      for (int j = 0; j < col_groups; ++j) factors.b[j] = load_in_order<4>(&right[k][col(j)]);
      return factors;
    };
    run_ahead<slice_depth, 4>(load, [&](const Factors& factors) {
#pragma unroll
      for (int step = 0; step < 32 * col_groups; ++step) {
        const auto [i, j] = serpentine(step, 4 * col_groups);
        x[i][j] = arith::fma_rn(factors.a[i / 4][i % 4], factors.b[j / 4][j % 4], x[i][j]);
      }
    });
  }
};

/// The tile of the product at (first_row, first_col), over `depth` terms and the zeros that pad
/// them. The operands must be ready for every thread. On return no thread reads them any more.
template <Form form, int cols>
__device__ __forceinline__ Fragment<cols> product_tile(const Operand& a, const Operand& b,
                                                       int depth, Stages& stages, int first_row = 0,
                                                       int first_col = 0) {
  SliceInFlight<chunk, form != Form::at_b> left;
  SliceInFlight<cols, form == Form::a_bt> right;
  Fragment<cols> tile;
  left.load(a, first_row, 0);
  right.load(b, first_col, 0);
#pragma unroll 1
  for (int k = 0, stage = 0; k < depth; k += slice_depth, stage ^= 1) {
    left.store(a, first_row, k, stages.left[stage]);
    right.store(b, first_col, k, stages.right[stage]);
    __syncthreads();
    if (k + slice_depth < depth) {
      left.load(a, first_row, k + slice_depth);
      right.load(b, first_col, k + slice_depth);
    }
    tile.add_products(stages.left[stage], stages.right[stage]);
  }
  __syncthreads();
  for (auto& row : tile.x) {
    for (float& x : row) x = arith::finish_product(x);
  }
  return tile;
}

/// Calls `emit(row, col, x)` with each 4 adjacent elements of a product of `rows` by `cols`, and
/// waits for the block.
template <Form form, class Emit>
__device__ __forceinline__ void product(const Operand& a, const Operand& b, int rows, int cols,
                                        int depth, Stages& stages, const Emit& emit) {
#pragma unroll 1
  for (int row = 0; row < rows; row += chunk) {
#pragma unroll 1
    for (int col = 0; col < cols; col += tile_cols) {
      const auto tile = product_tile<form, tile_cols>(a, b, depth, stages, row, col);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        emit(row + Fragment<tile_cols>::row(i / 2), col + Fragment<tile_cols>::col(i % 2),
             tile.at(i / 2, i % 2));
      }
    }
  }
  __syncthreads();
}

}  // namespace lastbit::cuda::backward
