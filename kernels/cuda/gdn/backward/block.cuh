// What the blocks of `prepare` and `finish` share. Each takes one chunk of one head, in steps on
// the three matrices of shared_matrix.cuh. A multiprocessor holds two blocks, so that one
// multiplies while the other waits for memory.
#pragma once

#include "kernels/arith/exp.hpp"
#include "kernels/cuda/common/substitution.cuh"
#include "kernels/cuda/gdn/backward/product.cuh"

namespace lastbit::cuda::backward {

enum class Direction : std::uint8_t { forward, back };

/// exp(gamma_i - gamma_j) on and below the diagonal, and 0 above it.
__device__ __noinline__ inline Triangle decays() {
  const Column gamma{static_cast<unsigned>(Scalar::gamma)};
  return Triangle::of([&](int, int row, int col) {
    const float decay = arith::cuda_exp(arith::sub_rn(gamma[row], gamma[col]));
    return col <= row ? decay : 0.0F;
  });
}

/// The block's place in the work, and its shared memory.
struct Block {
  __device__ Block(const Window& whole, Index n, Index c, Index head)
      : window(whole),
        tokens(window.tokens(n, c, head)),
        key_tokens{tokens.row, tokens.start, window.problem.key_head(head), tokens.count},
        record(window.record(c, head)),
        orders(window.orders_of(n)) {}

  /// Calls `visit(in_shared_memory, in_record)` for each `Scalar` of each token, with no barrier.
  template <class Visit>
  __device__ __forceinline__ void for_scalars(const Visit& visit) const {
#pragma unroll
    for (unsigned first = 0; first < scalar_count; first += block_threads / chunk) {
      const unsigned scalar = first + threadIdx.x / chunk;
      const int token = threadIdx.x % chunk;
      if (scalar < scalar_count) visit(Column{scalar}[token], record.scalars()[scalar][token]);
    }
  }

  /// Solves for the V columns of x and the K columns of y in place, with I + L, or going back with
  /// its transpose. With the tokens in reverse order, that is lower triangular again. L passes
  /// through z, which no warp may still be using, and a thread takes one column.
  template <Direction direction>
  __device__ __forceinline__ void solve(const Triangle& l) const {
    constexpr bool back = direction == Direction::back;
    constexpr auto layout = LowerLayout::by_columns;
    const auto place = [](int i) { return back ? chunk - 1 - i : i; };
    Triangle::for_entries([&](int entry, int i, int j) {
      const int later = place(Triangle::row(i));
      const int earlier = place(Triangle::col(j));
      (back ? z(later, earlier) : z(earlier, later)) = l.entries[entry];
    });
    __syncthreads();
    static_assert(sizeof(SharedSquare<tile_cols>::value_type) == sizeof(SharedTile::value_type));
    const auto& square = reinterpret_cast<const SharedSquare<tile_cols>&>(z(0, 0));
    const bool of_x = threadIdx.x < tile_cols;
#pragma unroll 1
    for (int col = threadIdx.x % tile_cols; col < (of_x ? value_size : key_size);
         col += tile_cols) {
      float* first = &SharedMatrix{of_x ? x.number : y.number}(0, col);
      const auto element = [&](int i) -> float& { return first[place(i) * tile_stride]; };
      if (orders.solve == arith::SolveOrder::blocked) {
        Tile<chunk, 1> column;
#pragma unroll
        for (int i = 0; i < chunk; ++i) column[i] = {element(i)};
        solve_columns<arith::SolveOrder::blocked, layout, tile_cols, 1, back>(
            square, chunk / arith::solve_block, column, [&](int row, const auto& solved) {
#pragma unroll
              for (int i = 0; i < arith::solve_block; ++i) element(row + i) = solved[i][0];
            });
      } else if constexpr (back) {
#pragma unroll 1
        for (int i = 0; i < chunk; ++i) {
          const auto row = [&](int j) { return square[j][i]; };
          element(i) =
              arith::substitute_transposed(arith::SolveOrder::dot, i, element(i), row, element);
        }
      } else {
        solve_column_by_dots<layout, tile_cols>(square, chunk, element);
      }
    }
    __syncthreads();
  }

  const Window& window;
  Tokens tokens;
  Tokens key_tokens;
  Record record;
  arith::GradientOrders orders;
  int key_size = static_cast<int>(window.problem.sizes.key_size);
  int value_size = static_cast<int>(window.problem.sizes.value_size);

  SharedMatrix x{0};
  SharedMatrix y{1};
  SharedMatrix z{2};
  Column beta{static_cast<unsigned>(Scalar::beta)};
  Column gamma{static_cast<unsigned>(Scalar::gamma)};
  Column from_start{static_cast<unsigned>(Scalar::from_start)};
  Column to_end{static_cast<unsigned>(Scalar::to_end)};
  Column q_norm{static_cast<unsigned>(Scalar::q_norm)};
  Column k_norm{static_cast<unsigned>(Scalar::k_norm)};
};

/// A kernel that runs `Steps`, a kind of Block, on each chunk of each head of a window.
template <class Steps>
__global__ void __launch_bounds__(block_threads, 2)
    chunk_kernel(const __grid_constant__ Window window) {
  const auto heads = static_cast<unsigned>(window.problem.sizes.value_heads);
  const Index c = window.begin + blockIdx.x / heads;
  const Index n = window.sequence_of(c);
  if (n >= 0 && window.takes(n)) Steps(window, n, c, blockIdx.x % heads).run();
}

template <class Steps>
void launch_on_chunks(const Launcher& launcher, const Window& window) {
  const Record& record = window.first_record;
  const int tiles = shared_matrices * std::max(record.key_cols, record.value_cols) / tile_cols;
  launcher.launch(chunk_kernel<Steps>,
                  (window.end - window.begin) * window.problem.sizes.value_heads, block_threads,
                  tiles * sizeof(SharedTile), window);
}

}  // namespace lastbit::cuda::backward
