// Matrix products by a block of `prepare` or `finish`. They read rows that other warps own, so
// each function that makes a whole product starts and ends with a barrier of the block.
#pragma once

#include "kernels/cuda/gdn/backward/register_tile.cuh"
#include "kernels/cuda/gdn/backward/shared_matrix.cuh"

namespace lastbit::cuda::backward {

/// A thread's elements of a tile of a^T b: 4 rows, by two groups of 4 columns. A warp has 16 rows
/// of half the columns. Warps w and w + 4 share a scheduler, and so if a is triangular, every
/// scheduler has the same number of terms.
///
///     rows  0-15    | warp 0 | warp 7 |
///     rows 16-31    | warp 1 | warp 6 |
///     rows 32-47    | warp 2 | warp 5 |
///     rows 48-63    | warp 3 | warp 4 |
class Fragment : RegisterTile<1, 2> {
 public:
  static constexpr int warp_rows = 16;

  __device__ static int warp_row() {
    return warp_rows * (warp_index() < 4 ? warp_index() : 7 - warp_index());
  }
  __device__ static int row() { return warp_row() + 4 * ThreadGrid(lane_index()).row; }
  __device__ static int col(int group) {
    return threadIdx.x / 128 % 2 * 64 + 4 * ThreadGrid(lane_index()).col + group * col_step;
  }

  /// `a` and `b` are the first term of the tile's first row and column.
  __device__ __forceinline__ void add_terms(const float& a, const float& b, int count) {
    using Layout = RowLayout<tile_stride>;
    RegisterTile::add_terms<Layout, Layout, 8>(&a + row(), &b + col(0), count);
  }

  /// Calls `emit(row, col, x)` with each 4 adjacent elements, for a tile that starts at
  /// `first_col`. Rounding that down tells the compiler that all the columns are in one tile.
  template <class Emit>
  __device__ __forceinline__ void finish(int first_col, const Emit& emit) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Tile<4, 4> x = group(0, j);
#pragma unroll
      for (int i = 0; i < 4; ++i) emit(row() + i, first_col / tile_cols * tile_cols + col(j), x[i]);
    }
  }
};

/// Transposes each 64 columns of `a` in place. It has a barrier only between its loads and stores.
__device__ __noinline__ inline void transpose_squares(SharedMatrix a, int cols) {
  // Neighbouring lanes take groups along a diagonal, which lie in different banks either way.
  const int row = (threadIdx.x / 16 + threadIdx.x) % 16 * 4;
  const int col = threadIdx.x % 16 * 4;
#pragma unroll 1
  for (int tile = 0; tile * tile_cols < cols; ++tile) {
    const int first = tile * tile_cols;
    const std::array x{load_group(a, row, first + col), load_group(a, row, first + chunk + col)};
    __syncthreads();
    store_group(a, col, first + row, transposed(x[0]));
    store_group(a, col, first + chunk + row, transposed(x[1]));
  }
}

/// to = sign a b over `depth` terms, where b is in global memory. `a` is left as
/// `transpose_squares` leaves it. b streams through the two halves of `stages`, 32 rows at a time:
/// one half is filled while the other is multiplied. It first waits for the block's copies.
__device__ __noinline__ inline void multiply_by_stream(float sign, SharedMatrix a, Matrix b,
                                                       int depth, SharedMatrix stages,
                                                       SharedMatrix to) {
  constexpr int slice = chunk / 2;
  wait_for_block_copies();
#pragma unroll 1
  for (int col = 0; col < b.stride; col += tile_cols) {
    const auto stage = [&](unsigned k) -> float& { return stages(k % chunk, 0); };
    const auto start = [&](int k) { start_tile_copy<slice>(b[k] + col, b.stride, &stage(k)); };
    start(0);
    if (col == 0) transpose_squares(a, depth);
    Fragment fragment;
#pragma unroll 1
    for (int k = 0; k < depth; k += slice) {
      wait_for_block_copies();
      if (k + slice < depth) start(k + slice);
      fragment.add_terms(a(k & (chunk - 1), k & -chunk), stage(k), slice);
    }
    fragment.finish(col, [&](int row, int at, const Floats<4>& x) {
      to.store(row, at, each([=](float p) { return arith::fma_rn(p, sign, 0.0F); }, x));
    });
    __syncthreads();
  }
}

/// A thread's entries of a lower triangular [64, 64] matrix. The threads stand in 16 rows of 16,
/// and thread (r, c) has entry (r + 16i, c + 16j) for each j <= i. So all have the same share:
///
///     rows  0-15    | 0 |
///     rows 16-31    | 1 | 2 |              In the blocks on the diagonal, a thread's entry may lie
///     rows 32-47    | 3 | 4 | 5 |          above the diagonal.
///     rows 48-63    | 6 | 7 | 8 | 9 |
struct Triangle {
  static constexpr int block = 16;

  Floats<triangle_entries> entries{};

  __device__ static int row(int i) { return ThreadGrid(threadIdx.x % 128).row + block * i; }
  __device__ static int col(int j) {
    return threadIdx.x / 128 % 2 * ThreadGrid::cols + ThreadGrid(lane_index()).col + block * j;
  }

  /// Calls `visit(entry, i, j)` for each entry's number and block.
  template <class Visit>
  __device__ __forceinline__ static void for_entries(const Visit& visit) {
    unrolled<chunk / block>([&](auto i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) visit(i * (i + 1) / 2 + j, i, j);
    });
  }

  /// The matrix whose entries are `get(entry, row, col)`.
  template <class Get>
  __device__ __forceinline__ static Triangle of(const Get& get) {
    Triangle x;
    for_entries([&](int entry, int i, int j) { x.entries[entry] = get(entry, row(i), col(j)); });
    return x;
  }

  /// a b^T over `depth` terms. It first waits for the block's copies.
  __device__ __noinline__ static Triangle product(SharedMatrix a, SharedMatrix b, int depth) {
    wait_for_block_copies();
    Floats<triangle_entries> sums{};
#pragma unroll 1
    for (int first = 0; first < depth; first += 16) {
      const float* left = &a(row(0), first);
      const float* right = &b(col(0), first);
#pragma unroll
      for (int k = 0; k < 16; k += 4) {
        Tile<4, 4> rows;
        Tile<4, 4> cols;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          rows[i] = load_floats<4>(left + i * block * tile_stride + k);
          cols[i] = load_floats<4>(right + i * block * tile_stride + k);
        }
#pragma unroll
        for (int term = 0; term < 4; ++term) {
          for_entries([&](int entry, int i, int j) {
            sums[entry] = arith::fma_rn(rows[i][term], cols[j][term], sums[entry]);
          });
        }
      }
    }
    __syncthreads();
    return of([&](int entry, int, int) { return arith::finish_product(sums[entry]); });
  }

  /// Element by element.
  __device__ __forceinline__ Triangle operator*(const Triangle& other) const {
    return of([&](int e, int, int) { return arith::mul_rn(entries[e], other.entries[e]); });
  }

  /// To the first 64 columns of `to`, and transposed to the next 64. It has no barrier, and leaves
  /// the blocks of zeros unwritten.
  __device__ __forceinline__ void store(SharedMatrix to) const {
    float* plain = &to(row(0), col(0));
    float* turned = &to(col(0), chunk + row(0));
    for_entries([&](int entry, int i, int j) {
      plain[block * (i * tile_stride + j)] = entries[entry];
      turned[block * (j * tile_stride + i)] = entries[entry];
    });
  }

  /// In a record, a matrix stays dealt out to the threads.
  __device__ __forceinline__ void store(const Matrix& to) const {
    for_entries([&](int entry, int, int) { to[entry][threadIdx.x] = entries[entry]; });
  }
  __device__ __forceinline__ static Triangle load(const Matrix& from) {
    return of([&](int entry, int, int) { return from[entry][threadIdx.x]; });
  }
};
static_assert(block_threads == Triangle::block * Triangle::block);

/// Which of a b and a^T b.
enum class Form : std::uint8_t { a_b, at_b };

/// A product whose `a` is as `Triangle::store` leaves it. `emit` is that of `Fragment::finish`, and
/// must leave a and b alone.
template <Form form, class Emit>
__device__ __forceinline__ void multiply_by_triangle(SharedMatrix a, SharedMatrix b, int cols,
                                                     const Emit& emit) {
  const int begin = form == Form::a_b ? 0 : Fragment::warp_row();
  const int end = form == Form::a_b ? Fragment::warp_row() + Fragment::warp_rows : chunk;
  __syncthreads();
#pragma unroll 1
  for (int col = 0; col < cols; col += tile_cols) {
    Fragment fragment;
    fragment.add_terms(a(begin, form == Form::a_b ? chunk : 0), b(begin, col), end - begin);
    fragment.finish(col, emit);
  }
  __syncthreads();
}

}  // namespace lastbit::cuda::backward
