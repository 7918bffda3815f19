// Triangular inverses, a block of threads to a matrix. Only the lower half of L is read.
#include <bit>

#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/common/substitution.cuh"
#include "kernels/cuda/inverse/inverse.hpp"

namespace lastbit::cuda {
namespace {

using arith::SolveOrder;

constexpr int usual_size = 64;

struct InverseParams {
  View l;
  View out;
  int n;
  bool l_grouped;
  bool out_grouped;
  bool l_usual;

  [[nodiscard]] __device__ static Index start(const View& view) {
    return view.flat_offset(blockIdx.x, view.ndim - 2);
  }
  [[nodiscard]] __device__ static Index row_step(const View& view) {
    return view.strides[view.ndim - 2];
  }
};

/// Every group of 4 columns that reaches below the diagonal, with zeros in the rows from n on.
/// `wait_for_block_copies` ends the load.
template <int size, int threads>
__device__ void load_lower(const InverseParams& params, SharedSquare<size>& l) {
  const View& view = params.l;
  const int col = static_cast<int>(threadIdx.x) % (size / 4) * 4;
  const bool direct = params.l_grouped && view.dtype == DType::float32;
  const Index start = InverseParams::start(view);
#pragma unroll 4
  for (int row = static_cast<int>(threadIdx.x) / (size / 4); row < size;
       row += threads / (size / 4)) {
    const Index offset = start + row * InverseParams::row_step(view);
    if (col >= row) continue;
    if (row >= params.n) {
      store_floats(&l[row][col], Floats<4>{});
    } else if (direct) {
      copy_async(&l[row][col], elements<const float>(view) + offset + col);
    } else {
      store_floats(&l[row][col], load_columns<4>(view, offset, col, params.l_grouped));
    }
  }
}

/// Eager solves with I + L, and that addition turns each -0 into +0. Only the blocks on the
/// diagonal need it: the others' products are taken from values that are never -0.
template <int size, int threads>
__device__ void clear_negative_zeros(SharedSquare<size>& l) {
  static_assert(arith::solve_block == 8);
#pragma unroll
  for (int i = static_cast<int>(threadIdx.x); i < 2 * size; i += threads) {
    const int row = i / 2;
    float* entries = &l[row][row / 8 * 8 + i % 2 * 4];
    Floats<4> x = load_floats<4>(entries);
#pragma unroll
    for (float& entry : x) entry = arith::add_rn(entry, 0.0F);
    store_floats(entries, x);
  }
  __syncthreads();
}

/// A thread's share of the columns: as many as its registers hold.
template <int size>
constexpr int columns_each = size == 64 ? 2 : 1;

template <int size, SolveOrder order>
__global__ void __launch_bounds__(size / columns_each<size>, size == 64 ? 12 : 3)
    substitution_kernel(const __grid_constant__ InverseParams params) {
  constexpr int cols = columns_each<size>;
  auto& l = shared_as<SharedSquare<size>>();
  load_lower<size, size / cols>(params, l);
  wait_for_block_copies();
  if constexpr (order == SolveOrder::blocked) clear_negative_zeros<size, size / cols>(l);
  const View& out = params.out;
  const Index start = InverseParams::start(out);
  const Index step = InverseParams::row_step(out);
  const int col = static_cast<int>(threadIdx.x) * cols;

  if constexpr (order == SolveOrder::dot) {
    for (int c = col; c < std::min(col + cols, params.n); ++c) {
      Floats<size> x{};
      x[c] = 1;
      solve_column_by_dots<LowerLayout::by_rows, size>(l, params.n,
                                                       [&x](int i) -> float& { return x[i]; });
      for (int i = 0; i < params.n; ++i) {
        arith::store(out, start + i * step + c * out.strides[out.ndim - 1], x[i]);
      }
    }
  } else {
    Tile<size, cols> rest;
#pragma unroll
    for (int i = 0; i < size * cols; ++i)
      rest[i / cols][i % cols] = i / cols == col + i % cols ? 1 : 0;
    const int blocks = (params.n + arith::solve_block - 1) / arith::solve_block;
    solve_columns<order, LowerLayout::by_rows, size, cols>(
        l, blocks, rest, [&](int row, const auto& x) {
          store_tile(out, start + row * step, step, col, params.n - row, params.out_grouped, x);
        });
  }
}

/// `load_lower` of a contiguous FP32 matrix of the usual size, by one warp. With every offset a
/// constant, it takes a tenth of the instructions.
__device__ __forceinline__ void load_usual(const float* from, SharedSquare<usual_size>& l) {
  constexpr int half = usual_size / 2;
  const int first_row = static_cast<int>(threadIdx.x) / 8;
  const int col = static_cast<int>(threadIdx.x) % 8 * 4;
  from += first_row * usual_size + col;
#pragma unroll
  for (int i = 0; i < usual_size; i += 4) {
    const int row = first_row + i;
    if (col < row) copy_async(&l[row][col], from + i * usual_size);
    if (col + half < row) copy_async(&l[row][col + half], from + i * usual_size + half);
  }
}

/// The usual call: matrices of 64 x 64, and an FP32 output whose matrices are contiguous. It saves
/// two fifths of the multiply-adds by passing over the inverse's upper right quarter, which is
/// zero. Lane i has column i in the first four blocks of rows, and then column i + 32 too.
template <SolveOrder order>
__global__ void __launch_bounds__(warp_size, 12)
    usual_kernel(const __grid_constant__ InverseParams params) {
  constexpr int size = usual_size;
  constexpr int half = size / 2;
  constexpr int blocks = size / arith::solve_block;
  static_assert(half == warp_size);
  auto& l = shared_as<SharedSquare<size>>();
  if (params.l_usual) {
    load_usual(elements<const float>(params.l) + InverseParams::start(params.l), l);
  } else {
    load_lower<size, warp_size>(params, l);
  }
  // The zeros are stored while L is on its way.
  const auto lane = static_cast<int>(threadIdx.x);
  float* out = elements<float>(params.out) + InverseParams::start(params.out) + lane;
#pragma unroll
  for (int row = 0; row < half; ++row) out[row * size + half] = 0;
  wait_for_block_copies();
  if constexpr (order == SolveOrder::blocked) clear_negative_zeros<size, warp_size>(l);
  const auto store = [out](int row, const auto& x) {
#pragma unroll
    for (int i = 0; i < arith::solve_block; ++i) {
      out[(row + i) * size] = x[i].front();
      if (x[i].size() == 2) out[(row + i) * size + half] = x[i].back();
    }
  };

  Tile<size, 1> left;
#pragma unroll
  for (int i = 0; i < size; ++i) left[i][0] = i < half && i == lane ? 1 : 0;
  solve_blocks<order, LowerLayout::by_rows, size, 1>(l, 0, blocks / 2, blocks, left, store);

  // The zeros stay zeros only if the left half of L is finite. Otherwise column 0 is not finite by
  // now, and the plain way gives the NaNs that 0 x infinity makes.
  Tile<half, 2> both;
  bool finite = true;
#pragma unroll
  for (int i = 0; i < half; ++i) {
    both[i] = {left[i][0], i == lane ? 1.0F : 0.0F};
    finite = finite && isfinite(left[i][0]);
  }
  if (__all_sync(all_lanes, finite)) {
    return solve_columns<order, LowerLayout::by_rows, size, 2>(l, blocks, both, store, blocks / 2);
  }
#pragma unroll 1
  for (int col = 0; col < size; col += half) {
    const auto entry = [=](int i) -> float& { return out[i * size + col]; };
#pragma unroll 1
    for (int i = 0; i < size; ++i) entry(i) = i == lane + col ? 1 : 0;
    solve_column_by_dots<LowerLayout::by_rows, size, order>(l, size, entry);
  }
}

template <int size>
struct DoublingShared {
  SharedSquare<size> x;
  SharedSquare<size / 2> product;  ///< C A^-1 of every pair of blocks, one below the other
};

/// A `tile` x `tile` part of a b, over `depth` terms.
template <int tile>
__device__ Tile<tile, tile> multiply_tile(const float* a, int a_stride, const float* b,
                                          int b_stride, int depth) {
  Tile<tile, tile> sums{};
  for (int k = 0; k < depth; k += tile) {
    Tile<tile, tile> left;
    Tile<tile, tile> right;
#pragma unroll
    for (int i = 0; i < tile; ++i) {
      left[i] = load_floats<tile>(a + i * a_stride + k);
      right[i] = load_floats<tile>(b + (k + i) * b_stride);
    }
#pragma unroll
    for (int step = 0; step < tile; ++step) {
#pragma unroll
      for (int i = 0; i < tile * tile; ++i) {
        float& sum = sums[i / tile][i % tile];
        sum = arith::fma_rn(left[i / tile][step], right[step][i % tile], sum);
      }
    }
  }
  return sums;
}

/// Joins each pair of inverted diagonal blocks of `width`: C becomes -B^-1 (C A^-1).
template <int size, int tile>
__device__ void join_blocks(DoublingShared<size>& shared, int padded, int width) {
  auto& [x, product] = shared;
  const int across = width / tile;
  for (const bool second : {false, true}) {
    for (int item = threadIdx.x; item < padded / 2 / tile * across; item += blockDim.x) {
      const int product_row = item / across * tile;
      const int col = item % across * tile;
      const int a = product_row / width * 2 * width;  // where A starts on the diagonal
      const int row = a + width + product_row % width;
      auto sums = second
                      ? multiply_tile<tile>(&x[row][a + width], size + 4, &product[a / 2][col],
                                            size / 2 + 4, width)
                      : multiply_tile<tile>(&x[row][a], size + 4, &x[a][a + col], size + 4, width);
#pragma unroll
      for (int i = 0; i < tile; ++i) {
#pragma unroll
        for (float& sum : sums[i]) sum = second ? arith::sub_rn(0.0F, sum) : sum;
        store_floats(second ? &x[row + i][a + col] : &product[product_row + i][col], sums[i]);
      }
    }
    __syncthreads();
  }
}

template <int size>
__global__ void __launch_bounds__(2 * size)
    doubling_kernel(const __grid_constant__ InverseParams params) {
  auto& shared = shared_as<DoublingShared<size>>();
  load_lower<size, 2 * size>(params, shared.x);
  wait_for_block_copies();
  for (int i = threadIdx.x; i < size * size; i += 2 * size) {
    if (i % size >= i / size) shared.x[i / size][i % size] = i % size == i / size ? 1 : 0;
  }
  __syncthreads();
  const int padded = 1 << arith::ceil_log2(params.n);
  for (int width = 1; width < padded; width *= 2) {
    if (width < 8) {
      join_blocks<size, 1>(shared, padded, width);
    } else {
      join_blocks<size, 4>(shared, padded, width);
    }
  }
  const Index start = InverseParams::start(params.out);
  const int col = static_cast<int>(threadIdx.x) % (size / 4) * 4;
  for (int row = static_cast<int>(threadIdx.x) / (size / 4); row < params.n; row += 8) {
    store_tile(params.out, start + row * InverseParams::row_step(params.out), 0, col, 1,
               params.out_grouped, Tile<1, 4>{load_floats<4>(&shared.x[row][col])});
  }
}

/// Whether the matrices are FP32, of the usual size, and each contiguous.
bool is_usual(const View& view) {
  const int last = view.ndim - 1;
  return view.dtype == DType::float32 && view.shape[last] == usual_size &&
         view.strides[last] == 1 && view.strides[last - 1] == usual_size;
}

/// Calls `launch(size, params)` with the smallest compiled size that holds the matrices.
template <class Launch>
void with_size(const View& l, const View& out, const Launch& launch) {
  const InverseParams params{l,
                             out,
                             static_cast<int>(l.shape[l.ndim - 1]),
                             moves_in_groups(l, 4),
                             moves_in_groups(out, 4),
                             is_usual(l) && moves_in_groups(l, 4)};
  if (params.n <= 32) return launch(std::integral_constant<int, 32>{}, params);
  if (params.n <= 64) return launch(std::integral_constant<int, 64>{}, params);
  launch(std::integral_constant<int, max_inverse_size>{}, params);
}

}  // namespace

void invert_by_substitution(const View& l, const View& out, Index count, SolveOrder order,
                            const Context& context) {
  with_size(l, out, [&]<class Size>(Size, const InverseParams& params) {
    constexpr int size = Size::value;
    auto* kernel = substitution_kernel<size, SolveOrder::sweep>;
    if (order == SolveOrder::blocked) kernel = substitution_kernel<size, SolveOrder::blocked>;
    if (order == SolveOrder::dot) kernel = substitution_kernel<size, SolveOrder::dot>;
    const bool usual = is_usual(out);
    if (usual && order == SolveOrder::sweep) kernel = usual_kernel<SolveOrder::sweep>;
    if (usual && order == SolveOrder::blocked) kernel = usual_kernel<SolveOrder::blocked>;
    Launcher(l.device, context)
        .launch(kernel, count, size / columns_each<size>, sizeof(SharedSquare<size>), params);
  });
}

void invert_by_doubling(const View& l, const View& out, Index count, const Context& context) {
  with_size(l, out, [&]<class Size>(Size, const InverseParams& params) {
    constexpr int size = Size::value;
    Launcher(l.device, context)
        .launch(doubling_kernel<size>, count, 2 * size, sizeof(DoublingShared<size>), params);
  });
}

}  // namespace lastbit::cuda
