// What the blocks of `prepare` and `finish` share. Each takes one chunk of one head, and works on
// two matrices of 64 rows in shared memory, `x` and `y`. All threads make each call below together,
// and it ends with a barrier unless it says otherwise.
#pragma once

#include "kernels/arith/exp.hpp"
#include "kernels/cuda/common/substitution.cuh"
#include "kernels/cuda/gdn/backward/product.cuh"

namespace lastbit::cuda::backward {

inline constexpr int block_warps = block_threads / warp_size;

/// A thread's elements of a [64, 64] product.
using Square = Fragment<chunk>;

/// Shared memory that each step may use as it likes.
union alignas(16) Workspace {
  Stages stages;
  SharedSquare<chunk> square;
  Tile<block_warps, max_head_size> row_of_warp;
  Floats<arith::StateSumOrder::max_threads> thread_sums;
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
__device__ __forceinline__ Floats<4> negated(const Floats<4>& a) {
  return {-a[0], -a[1], -a[2], -a[3]};
}
__device__ __forceinline__ float chain(const Floats<4>& x) {
  float sum = 0;
  for (const float term : x) sum = arith::add_rn(sum, term);
  return sum;
}
__device__ __forceinline__ float fold(const Floats<4>& x) {
  return arith::add_rn(arith::add_rn(x[0], x[2]), arith::add_rn(x[1], x[3]));
}

/// Calls `put(row, col, get(row, col))` for each 4 adjacent elements of 64 rows of `cols`. A thread
/// gets several before it puts any, so that its loads overlap.
template <class Get, class Put>
__device__ __forceinline__ void for_rows(int cols, const Get& get, const Put& put) {
  constexpr int batch = 8;
#pragma unroll 1
  for (int col = lane_index() * 4; col < cols; col += tile_cols) {
#pragma unroll 1
    for (int first = warp_index() * batch; first < chunk; first += block_warps * batch) {
      std::array<decltype(get(0, 0)), batch> x;
#pragma unroll
      for (int i = 0; i < batch; ++i) x[i] = get(first + i, col);
#pragma unroll
      for (int i = 0; i < batch; ++i) put(first + i, col, x[i]);
    }
  }
  __syncthreads();
}

/// to[row][col] = get(row, col)
template <class Get>
__device__ __forceinline__ void assign(const Matrix& to, int cols, const Get& get) {
  for_rows(cols, get, [&](int row, int col, const Floats<4>& x) { to.store(row, col, x); });
}

__device__ __forceinline__ void copy(const Operand& from, const Matrix& to, int cols) {
  assign(to, cols, [&](int row, int col) { return from.load(row, col); });
}

/// A row for each token, padded with zeros to 64 rows of `cols`. A missing view is all zeros.
__device__ __noinline__ inline void load_tokens(const TokenView& view, Tokens tokens, Matrix to,
                                                int cols) {
  const auto size = static_cast<int>(view.shape[3]);
  const Index first = tokens.offset(view, 0);
  const Index step = view.strides[1];
  if (!view.aligned) {
#pragma unroll 1
    for (int i = threadIdx.x; i < chunk * cols; i += block_threads) {
      const int row = i / cols;
      const int col = i % cols;
      const bool inside = row < tokens.count && col < size;
      to[row][col] = inside ? arith::load(view, first + row * step + col * view.strides[3]) : 0.0F;
    }
    __syncthreads();
    return;
  }
  arith::with_float_type(view.dtype, [&]<class T>(T) {
    const T* from = elements<const T>(view) + first;
    const auto get = [&](int row, int col) {
      const bool inside = row < tokens.count && col < size;
      return inside ? Packed<T, 4>::at(from + row * step + col) : Packed<T, 4>{};
    };
    for_rows(cols, get, [&](int row, int col, const auto& x) { to.store(row, col, x.floats()); });
  });
}

__device__ __noinline__ inline void store_tokens(const TokenView& view, Tokens tokens,
                                                 Operand from) {
  const auto size = static_cast<int>(view.shape[3]);
  const Index first = tokens.offset(view, 0);
  const Index step = view.strides[1];
  if (!view.aligned) {
#pragma unroll 1
    for (int i = threadIdx.x; i < tokens.count * size; i += block_threads) {
      const int row = i / size;
      const int col = i % size;
      const float x = arith::mul_rn(from.matrix[row][col], from.factor(row));
      arith::store(view, first + row * step + col * view.strides[3], x);
    }
    __syncthreads();
    return;
  }
  arith::with_float_type(view.dtype, [&]<class T>(T) {
    T* to = elements<T>(view) + first;
    const auto get = [&](int row, int col) {
      return mul(from.matrix.load(row, col), from.factor(row));
    };
    for_rows(size, get, [&](int row, int col, const Floats<4>& x) {
      if (row >= tokens.count) return;
      using Word = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
      __stwb(reinterpret_cast<Word*>(to + row * step + col),
             __builtin_bit_cast(Word, Packed<T, 4>::of(x)));
    });
  });
}

/// sums[i] is the sum, in `order`, of a[i][j] b[i][j] over the first `size` columns.
__device__ __noinline__ inline void row_dots(arith::SumOrder order, int size, Matrix a, Operand b,
                                             Column& sums, Workspace& workspace) {
  const auto terms = [&](int row, int col) {
    return mul(a.load(row, col), mul(b.matrix.load(row, col), b.factor(row)));
  };
  if (size == tile_cols && order.load_width == arith::order_of_128.load_width) {
    // 8 lanes take a row. Each stands for torch's threads t, t + 8, t + 16 and t + 24, so the first
    // two steps of the fold need no shuffle.
    const int t = threadIdx.x % 8;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = threadIdx.x / 8 + 16 * pass;
      const auto of_thread = [&](int thread) { return chain(terms(row, 4 * thread)); };
      const Floats<4> thread_sums = each(of_thread, std::array{t, t + 8, t + 16, t + 24});
      const float sum = warp_fold<8>(fold(thread_sums));
      if (t == 0) sums[row] = sum;
    }
  } else if (order.load_width == 1 && order.threads == arith::strided_sum_order.threads) {
    // 4 lanes take a row. Lane a holds accumulator a of each of torch's 4 threads. The padding adds
    // zeros, which change no accumulator.
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int row = threadIdx.x / 4 + 32 * pass;
      Floats<4> accumulators{};
#pragma unroll 8
      for (int col = threadIdx.x % 4 * 4; col < size; col += 16) {
        accumulators = add(accumulators, terms(row, col));
      }
      const Floats<4> thread_sums = each(
          [](float accumulator) {
            float sum = 0;
            for (int a = 0; a < 4; ++a)
              sum = arith::add_rn(sum, __shfl_sync(all_lanes, accumulator, a, 4));
            return sum;
          },
          accumulators);
      if (threadIdx.x % 4 == 0) sums[row] = fold(thread_sums);
    }
  } else {
    float* buffer = workspace.row_of_warp[warp_index()].data();
    for (int row = warp_index(); row < chunk; row += block_warps) {
      for (int col = lane_index() * 4; col < size; col += tile_cols) {
        store_floats(buffer + col, terms(row, col));
      }
      __syncwarp();
      // A lane stands for up to 4 of torch's threads. One that is not there brings +0.
      static_assert(arith::most_row_threads == 4 * warp_size);
      const auto of_thread = [&](int thread) {
        if (thread >= order.threads) return 0.0F;
        return arith::thread_sum<float>(order, thread, size, [buffer](int j) { return buffer[j]; });
      };
      const int t = lane_index();
      const float sum = warp_fold(fold(each(of_thread, std::array{t, t + 32, t + 64, t + 96})));
      if (lane_index() == 0) sums[row] = sum;
      __syncwarp();
    }
  }
  __syncthreads();
}

/// The block's place in the work, and its shared memory.
struct Block {
  struct Shared {
    Workspace workspace;
    TokenScalars scalars;
    std::array<Column, 8> sums;
  };

  /// Padding spreads the rows of `x` and `y` over the banks.
  static constexpr int stride(const Record& record) {
    return std::max(record.key_cols, record.value_cols) + 4;
  }
  static constexpr std::size_t shared_bytes(const Record& record) {
    return sizeof(Shared) + 2 * chunk * stride(record) * sizeof(float);
  }

  __device__ Block(const Window& whole, Index n, Index c, Index head)
      : window(whole),
        tokens(window.tokens(n, c, head)),
        record(window.record(c, head)),
        orders(arith::gradient_orders(window.plan, window.problem,
                                      window.problem.sequence(n).length)) {}

  [[nodiscard]] __device__ Tokens key_tokens() const {
    return {tokens.row, tokens.start, window.problem.key_head(tokens.head), tokens.count};
  }

  /// exp(gamma_i - gamma_j) on and below the diagonal, and 0 above it, for j from `col` on.
  [[nodiscard]] __device__ Floats<4> decays(int i, int col) const {
    const Floats<4> gamma = load_floats<4>(&scalars.gamma[col]);
    Floats<4> decay;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      decay[j] = col + j <= i ? arith::cuda_exp(arith::sub_rn(scalars.gamma[i], gamma[j])) : 0.0F;
    }
    return decay;
  }

  /// a b^T for two matrices of 64 rows, in registers.
  [[nodiscard]] __device__ __forceinline__ Square square_product(const Operand& a, const Operand& b,
                                                                 int depth) const {
    return product_tile<Form::a_bt, chunk>(a, b, depth, workspace.stages);
  }

  /// Solves for the K columns of `x` and the V columns of `y` in place, with I + L, or going back
  /// with its transpose. With the tokens in reverse order, that is lower triangular again.
  template <Direction direction>
  __device__ __forceinline__ void solve() const {
    const auto place = [](int i) { return direction == Direction::back ? chunk - 1 - i : i; };
    constexpr auto layout =
        direction == Direction::back ? LowerLayout::by_columns : LowerLayout::by_rows;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = threadIdx.x / 16 + 8 * i;
      const int col = threadIdx.x % 16 * 4;
      Floats<4> l = mul(record.kk().load(row, col), decays(row, col));
      if constexpr (direction == Direction::back) l = {l[3], l[2], l[1], l[0]};
      store_floats(&workspace.square[place(row)][std::min(place(col), place(col + 3))], l);
    }
    __syncthreads();
#pragma unroll 1
    for (int col = threadIdx.x; col < std::max(record.key_cols, record.value_cols);
         col += block_threads) {
      if (orders.solve == arith::SolveOrder::dot) {
        for (const Matrix& b : {x, y}) {
          const auto column = [&](int i) -> float& { return b[place(i)][col]; };
          if constexpr (direction == Direction::forward) {
            solve_column_by_dots<layout, chunk>(workspace.square, chunk, column);
          } else {
#pragma unroll 1
            for (int i = 0; i < chunk; ++i) {
              const auto row = [&](int j) { return workspace.square[j][i]; };
              column(i) =
                  arith::substitute_transposed(arith::SolveOrder::dot, i, column(i), row, column);
            }
          }
        }
        continue;
      }
      Tile<chunk, 2> columns;
#pragma unroll
      for (int i = 0; i < chunk; ++i) columns[i] = {x[place(i)][col], y[place(i)][col]};
      solve_columns<arith::SolveOrder::blocked, layout, chunk, 2, direction == Direction::back>(
          workspace.square, chunk / arith::solve_block, columns,
          [&](int first, const auto& solved) {
#pragma unroll
            for (int i = 0; i < arith::solve_block; ++i) {
              x[place(first + i)][col] = solved[i][0];
              y[place(first + i)][col] = solved[i][1];
            }
          });
    }
    __syncthreads();
  }

  const Window& window;
  Tokens tokens;
  Record record;
  arith::GradientOrders orders;
  int key_size = static_cast<int>(window.problem.sizes.key_size);
  int value_size = static_cast<int>(window.problem.sizes.value_size);

  Shared& shared = shared_as<Shared>();
  Workspace& workspace = shared.workspace;
  TokenScalars& scalars = shared.scalars;
  Matrix x{reinterpret_cast<float*>(&shared + 1), stride(record)};
  Matrix y{x[chunk], x.stride};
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
  launcher.launch(chunk_kernel<Steps>,
                  (window.end - window.begin) * window.problem.sizes.value_heads, block_threads,
                  Block::shared_bytes(window.first_record), window);
}

}  // namespace lastbit::cuda::backward
