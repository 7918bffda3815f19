// The backward pass, whose bits kernels/cpu/gdn/backward.cpp defines, runs as four kernels:
//
//   prepare        for every chunk at once, all that depends on neither the state nor its gradient
//   scan forward   carries the state from the first chunk to the last
//   scan back      carries the state's gradient from the last chunk to the first
//   finish         for every chunk at once, the gradients of its tokens
//
// They pass a *record* for each chunk of each head through scratch memory. To bound that memory,
// the chunks of all sequences are laid end to end and cut into *windows*, which take turns with it
// from the last to the first. Where a sequence crosses into a window, the window needs its state
// there. A first pass of `prepare` and the forward scan finds those *checkpoints*.
#pragma once

#include "kernels/arith/gdn_backward.hpp"
#include "kernels/cuda/common/vectors.cuh"
#include "support/problems/gdn_backward.hpp"

namespace lastbit::cuda::backward {

inline constexpr int chunk = arith::gradient_chunk;
inline constexpr int block_threads = 128;

/// Rows of K or V floats are padded with zeros to a multiple of this, the width of a product's
/// tile.
inline constexpr int tile_cols = 128;

/// A row-major FP32 matrix in global or shared memory, whose rows are aligned to 16 bytes.
struct Matrix {
  float* data;
  int stride;

  [[nodiscard]] __device__ float* operator[](int row) const { return data + row * stride; }
  [[nodiscard]] __device__ Floats<4> load(int row, int col) const {
    return load_floats<4>((*this)[row] + col);
  }
  __device__ void store(int row, int col, const Floats<4>& x) const {
    float* to = (*this)[row] + col;
    if (__isShared(data) != 0) return store_floats(to, x);
    // nvcc splits many plain stores to global memory into one for each float, but never this.
    __stwb(reinterpret_cast<float4*>(to), float4{x[0], x[1], x[2], x[3]});
  }
};

/// One number for each of a chunk's tokens.
using Column = Floats<chunk>;

/// What `prepare` finds for each token.
struct alignas(16) TokenScalars {
  Column beta;
  Column gamma;
  Column from_start;  ///< exp(gamma)
  Column to_end;      ///< exp(gamma_last - gamma)
  Column q_norm;      ///< l2norm's factors
  Column k_norm;
};

/// Where the matrices of one chunk of one head lie. A name after an arrow takes the place of the
/// one before it.
struct Record {
  float* data;
  int key_cols;
  int value_cols;

  // [64, K]
  [[nodiscard]] constexpr Matrix q() const { return like_k(0); }
  [[nodiscard]] constexpr Matrix k() const { return like_k(1); }
  [[nodiscard]] constexpr Matrix k_to_end() const { return like_k(2); }  ///< -> d_k, if grouped
  [[nodiscard]] constexpr Matrix w() const { return like_k(3); }         ///< -> d_q, if grouped
  // [64, V]
  [[nodiscard]] constexpr Matrix u() const { return like_v(0); }  ///< -> v
  [[nodiscard]] constexpr Matrix delta() const { return like_v(1); }
  [[nodiscard]] constexpr Matrix d_out() const { return like_v(2); }
  /// The term of d_delta that comes from d_out -> d_delta
  [[nodiscard]] constexpr Matrix d_delta() const { return like_v(3); }
  // [K, V]
  [[nodiscard]] constexpr Matrix state() const { return like_v(4); }  ///< before the chunk
  /// The term of d_state that comes from d_out -> the gradient of the state after the chunk
  [[nodiscard]] constexpr Matrix d_state() const { return like_v(4 + key_cols / chunk); }
  // [64, 64]
  [[nodiscard]] constexpr Matrix kk() const { return square(0); }  ///< -> d_kk
  [[nodiscard]] constexpr Matrix qk() const { return square(1); }  ///< -> d_qk
  [[nodiscard]] constexpr Matrix scores() const { return square(2); }

  [[nodiscard]] __device__ TokenScalars& scalars() const {
    return *reinterpret_cast<TokenScalars*>(data + squares_start() + 3 * chunk * chunk);
  }

  [[nodiscard]] constexpr Index floats() const {
    return squares_start() + 3 * chunk * chunk + Index{sizeof(TokenScalars) / sizeof(float)};
  }

  [[nodiscard]] constexpr Matrix like_k(int i) const {
    return {data + i * chunk * key_cols, key_cols};
  }
  [[nodiscard]] constexpr Matrix like_v(int i) const {
    return {data + chunk * (4 * key_cols + i * value_cols), value_cols};
  }
  [[nodiscard]] constexpr int squares_start() const {
    return 4 * chunk * (key_cols + value_cols) + 2 * key_cols * value_cols;
  }
  [[nodiscard]] constexpr Matrix square(int i) const {
    return {data + squares_start() + i * chunk * chunk, chunk};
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
  /// [windows, Hv, K, V]: for the sequence that crosses into each window, its state there, and
  /// later the gradient of that state.
  View checkpoints;
  const Index* chunk_starts = nullptr;  ///< each sequence's first chunk, if packed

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

enum class Direction : std::uint8_t { forward, back };

void launch_prepare(const Launcher& launcher, const Window& window);
void launch_scan(const Launcher& launcher, const Window& window, Direction direction);
void launch_finish(const Launcher& launcher, const Window& window);

}  // namespace lastbit::cuda::backward
