// The backward pass, whose bits kernels/cpu/gdn/backward.cpp defines, runs as three kernels:
//
//   prepare   for every chunk at once, all that depends on neither the state nor its gradient
//   scan      carries the state from the first chunk to the last, and its gradient the other way
//   finish    for every chunk at once, the gradients of its tokens
//
// They pass a *record* for each chunk of each head through scratch memory. To bound that memory,
// the chunks of all sequences are laid end to end and cut into *windows*, which take turns with it
// from the last to the first. Where a sequence crosses into a window, the window needs its state
// there. A first pass of `prepare` and `scan` finds those *checkpoints*.
#pragma once

#include "kernels/arith/gdn_backward.hpp"
#include "kernels/cuda/common/vectors.cuh"
#include "support/problems/gdn_backward.hpp"

namespace lastbit::cuda::backward {

inline constexpr int chunk = arith::gradient_chunk;

/// Of a block of `prepare` or `finish`.
inline constexpr int block_threads = 256;

/// Rows of K or V floats are padded with zeros to a multiple of this, the width of a *tile*.
inline constexpr int tile_cols = 128;

/// A row-major FP32 matrix in global memory, whose rows are aligned to 16 bytes.
struct Matrix {
  float* data;
  int stride;

  [[nodiscard]] __device__ float* operator[](int row) const { return data + row * stride; }
  [[nodiscard]] __device__ Floats<4> load(int row, int col) const {
    return load_floats<4>((*this)[row] + col);
  }
  __device__ void store(int row, int col, const Floats<4>& x) const {
    // nvcc splits many plain stores to global memory into one for each float, but never this.
    __stwb(reinterpret_cast<float4*>((*this)[row] + col), float4{x[0], x[1], x[2], x[3]});
  }
};

/// The 4 x 4 elements of a matrix from (row, col) on.
template <class From>
__device__ __forceinline__ Tile<4, 4> load_group(From&& from, int row, int col) {
  return {from.load(row, col), from.load(row + 1, col), from.load(row + 2, col),
          from.load(row + 3, col)};
}

template <class To>
__device__ __forceinline__ void store_group(To&& to, int row, int col, const Tile<4, 4>& x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to.store(row + i, col, x[i]);
}

__device__ __forceinline__ Tile<4, 4> transposed(const Tile<4, 4>& x) {
  const auto column = [&](int j) { return Floats<4>{x[0][j], x[1][j], x[2][j], x[3][j]}; };
  return {column(0), column(1), column(2), column(3)};
}

/// What `prepare` finds for each token.
enum class Scalar : std::uint8_t {
  beta,
  gamma,
  from_start,  ///< exp(gamma)
  to_end,      ///< exp(gamma_last - gamma)
  q_norm,      ///< l2norm's factors
  k_norm,
};
inline constexpr int scalar_count = 6;

/// A thread's share of a lower triangular [64, 64] matrix. See `Triangle`.
inline constexpr int triangle_entries = 10;

/// Where the matrices of one chunk of one head lie. A name after an arrow takes the place of the
/// one before it.
struct Record {
  float* data;
  int key_cols;
  int value_cols;

  // [64, K]
  [[nodiscard]] constexpr Matrix k_to_end() const { return like_k(0); }
  [[nodiscard]] constexpr Matrix w() const { return like_k(1); }
  // [64, V]
  [[nodiscard]] constexpr Matrix u() const { return like_v(0); }
  [[nodiscard]] constexpr Matrix delta() const { return like_v(1); }
  /// The term of d_delta that comes from d_out -> d_delta
  [[nodiscard]] constexpr Matrix d_delta() const { return like_v(2); }
  // [V, K]: these two are transposed, which is how `finish` multiplies by them.
  [[nodiscard]] constexpr Matrix state() const { return like_state(0); }  ///< before the chunk
  /// The term of d_state that comes from d_out -> the gradient of the state after the chunk
  [[nodiscard]] constexpr Matrix d_state() const { return like_state(1); }
  // [64, K], for `finish`, in the place of matrices that are no longer needed.
  [[nodiscard]] constexpr Matrix d_q() const { return k_to_end(); }
  [[nodiscard]] constexpr Matrix d_k() const { return d_state(); }
  // [triangle_entries, block_threads]
  [[nodiscard]] constexpr Matrix kk() const { return triangle(0); }
  [[nodiscard]] constexpr Matrix qk() const { return triangle(1); }
  /// [scalar_count, 64]
  [[nodiscard]] constexpr Matrix scalars() const { return {triangle(2).data, chunk}; }

  [[nodiscard]] constexpr Index floats() const {
    return triangles_start() + 2 * triangle_entries * block_threads + scalar_count * chunk;
  }

  [[nodiscard]] constexpr Matrix like_k(int i) const {
    return {data + i * chunk * key_cols, key_cols};
  }
  [[nodiscard]] constexpr Matrix like_v(int i) const {
    return {data + chunk * (2 * key_cols + i * value_cols), value_cols};
  }
  [[nodiscard]] constexpr Matrix like_state(int i) const {
    return {like_v(3).data + i * key_cols * value_cols, key_cols};
  }
  [[nodiscard]] constexpr int triangles_start() const {
    return chunk * (2 * key_cols + 3 * value_cols) + 2 * key_cols * value_cols;
  }
  [[nodiscard]] constexpr Matrix triangle(int i) const {
    return {data + triangles_start() + i * triangle_entries * block_threads, block_threads};
  }
};

/// One head's tokens within one chunk.
struct Tokens {
  Index row;
  Index start;
  Index head;
  int count;

  [[nodiscard]] __device__ Index offset(const View& view, int i) const {
    return view.offset(row, start + i, head);
  }
};

/// A view, and whether its rows can be moved 4 elements at a time.
struct TokenView : View {
  bool aligned;

  // NOLINTNEXTLINE(misc-explicit-constructor): it only adds what the view implies
  TokenView(const View& view) : View(view), aligned(moves_in_groups(view, 4)) {}
};

/// The kernels' argument.
struct Window {
  GdnBackwardProblem problem;
  arith::GdnPlan plan;
  TokenView q, k, v, d_out, d_q, d_k, d_v;
  Record first_record;  ///< the records are [the window's chunks][Hv]
  /// [windows + 1, Hv, K, V]. For the sequence that crosses into window n, entry n has its state
  /// there, and entry n + 1 later gets the gradient of that state.
  View checkpoints;
  const Index* chunk_starts = nullptr;  ///< each sequence's first chunk, if packed
  arith::GradientOrders orders{};       ///< of every sequence, unless they are packed

  Index number = 0;
  Index begin = 0;  ///< the window's chunks
  Index end = 0;
  Index first_sequence = 0;  ///< a range that includes the window's sequences
  Index sequences = 0;
  /// The first pass, which works only on the sequence that goes on past the window's end.
  bool for_checkpoint = false;

  [[nodiscard]] constexpr Index first_chunk_of(Index n) const {
    return chunk_starts != nullptr ? chunk_starts[n] : n * ceil_div(problem.sizes.tokens, chunk);
  }

  [[nodiscard]] __device__ bool takes(Index n) const {
    return !for_checkpoint || (first_chunk_of(n) < end && first_chunk_of(n + 1) > end);
  }

  /// The sequence that has chunk c. It is -1 past the last chunk: the host knows only a limit to
  /// the number of packed chunks.
  [[nodiscard]] __device__ Index sequence_of(Index c) const {
    Index low = first_sequence;
    Index high = first_sequence + sequences;
    if (c >= first_chunk_of(high)) return -1;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      (first_chunk_of(middle) <= c ? low : high) = middle;
    }
    return low;
  }

  [[nodiscard]] __device__ arith::GradientOrders orders_of(Index n) const {
    if (chunk_starts == nullptr) return orders;
    return arith::gradient_orders(plan, problem, problem.sequence(n).length);
  }

  [[nodiscard]] __device__ Tokens tokens(Index n, Index c, Index head) const {
    const Sequence sequence = problem.sequence(n);
    const Index before = (c - first_chunk_of(n)) * chunk;
    return {sequence.row, sequence.start + before, head,
            static_cast<int>(std::min(sequence.length - before, Index{chunk}))};
  }

  [[nodiscard]] __device__ Record record(Index c, Index head) const {
    Record record = first_record;
    record.data += ((c - begin) * problem.sizes.value_heads + head) * record.floats();
    return record;
  }
};

void launch_prepare(const Launcher& launcher, const Window& window);
void launch_scan(const Launcher& launcher, const Window& window);
void launch_finish(const Launcher& launcher, const Window& window);

}  // namespace lastbit::cuda::backward
