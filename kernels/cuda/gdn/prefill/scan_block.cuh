// What the two kinds of warp in a block of `scan` share: who has which columns, the block's memory,
// and its barriers.
#pragma once

#include "kernels/cuda/common/barrier.cuh"
#include "kernels/cuda/common/bulk_copy.cuh"
#include "kernels/cuda/gdn/prefill/prefill.cuh"

namespace lastbit::cuda {

/// Four warps, one for each scheduler, as a `ThreadGrid` with a row for each fragment. A block has
/// one or two warpgroups of state threads, and then one of helpers.
inline constexpr int warpgroup_threads = fragments * ThreadGrid::cols;
static_assert(warpgroup_threads == 4 * warp_size);

/// A form of the block, and one thread's part in it. The block has `columns` columns of the state,
/// and `stage_count` buffers that the operand tiles stream through.
///
/// A thread has a fragment from each half of an operand tile, and one or two *vectors* of adjacent
/// columns. With t0 to t7 the threads of one fragment, the columns are dealt like this:
///
///      16 columns:   | t0 t1 ... t7 |                                   2 columns each
///      32 columns:   | t0 t1 ... t7 |                                   4 columns each
///     128 columns:   | t0 ... t7 | t0 ... t7 | t0 ... t7 | t0 ... t7 |  4 columns each, twice
///                    |    first warpgroup    |   second warpgroup    |
template <int columns, int stage_count>
struct Tiling {
  static constexpr int cols = columns;
  static constexpr int stages = stage_count;
  /// Of rows in shared memory. The padding makes neighbouring rows start in different banks.
  static constexpr int stride = cols + 4;
  static constexpr int vector_cols = cols == 16 ? 2 : 4;
  static constexpr int vectors = cols == widest_scan ? 2 : 1;
  static constexpr int vector_stride = ThreadGrid::cols * vector_cols;
  static constexpr int thread_cols = vectors * vector_cols;
  static constexpr int warpgroup_cols = ThreadGrid::cols * thread_cols;
  static constexpr int state_threads = cols / warpgroup_cols * warpgroup_threads;
  static constexpr int threads = state_threads + warpgroup_threads;
  static_assert(cols % warpgroup_cols == 0 && stages >= 2);

  /// A thread's columns of one row.
  using Row = Floats<thread_cols>;

  int fragment;
  int col;  ///< the thread's first

  __device__ explicit Tiling(unsigned thread)
      : fragment(ThreadGrid(thread % warpgroup_threads).row),
        col(ThreadGrid(thread).col * vector_cols +
            static_cast<int>(thread / warpgroup_threads) * warpgroup_cols) {}

  /// Loads a row from shared memory, given the address of the thread's first column.
  __device__ __forceinline__ static Row load(const float* from) {
    Row row;
#pragma unroll
    for (int v = 0; v < vectors; ++v) {
      const Floats<vector_cols> x = load_in_order<vector_cols>(from + v * vector_stride);
#pragma unroll
      for (int j = 0; j < vector_cols; ++j) row[v * vector_cols + j] = x[j];
    }
    return row;
  }

  __device__ __forceinline__ static Floats<vector_cols> vector_of(const Row& row, int v) {
    Floats<vector_cols> x;
#pragma unroll
    for (int j = 0; j < vector_cols; ++j) x[j] = row[v * vector_cols + j];
    return x;
  }

  __device__ __forceinline__ static void store(float* to, const Row& row) {
#pragma unroll
    for (int v = 0; v < vectors; ++v) store_floats(to + v * vector_stride, vector_of(row, v));
  }
};

/// The start of a block's shared memory. The state's rows follow it:
///
///     | stages of operand tiles | scores | delta | q S | mbarriers | state |
template <class Own>
struct alignas(128) ScanShared {
  std::array<Floats<OperandTile::floats>, Own::stages> stages;
  Floats<ScoreTile::floats> scores;
  Tile<chunk_rows, Own::stride> delta;
  /// q S, on its way from each state thread to a helper: [row and vector][state thread][column].
  std::array<Tile<Own::state_threads, Own::vector_cols>, fragment_rows * Own::vectors> q_state;
  std::array<BulkCopy<warpgroup_threads>, Own::stages> stage_copies;
  BulkCopy<warpgroup_threads> scores_copy;

  static_assert(sizeof(stages[0]) % 128 == 0 && sizeof(scores) % 128 == 0,
                "bulk copies are fastest between addresses that are multiples of 128");
  static_assert(sizeof(delta[0]) % 16 == 0, "rows are moved 16 bytes at a time");

  [[nodiscard]] __device__ Floats<Own::stride>* state() {
    return reinterpret_cast<Floats<Own::stride>*>(this + 1);
  }

  static std::size_t bytes(const Record& layout) {
    return sizeof(ScanShared) + sizeof(float) * layout.state_rows() * Own::stride;
  }
};

/// The block's barriers. Everyone waits at `delta_written` once for each chunk, so nobody comes to
/// a barrier again before all have left it.
template <class Own>
struct Barriers {
  using OfAll = NamedBarrier<Own::threads>;

  /// Among the state threads: the whole state is ready for the next chunk.
  __device__ static NamedBarrier<Own::state_threads> state_written() { return {1}; }
  /// Among the helpers: the scores may be replaced.
  __device__ static NamedBarrier<warpgroup_threads> scores_read() { return {2}; }
  /// The helpers are done with the last chunk's delta and q S.
  __device__ static OfAll delta_read() { return {3}; }
  /// This chunk's delta and q S are ready. It also frees the stage of the last [W; q] tile.
  __device__ static OfAll delta_written() { return {4}; }
  /// The state threads arrive here to free the stage of any other tile of a record.
  __device__ static OfAll tile_read(int tile) { return {5 + tile}; }

  static_assert(5 + Record::of({.key_size = max_head_size}).tile_count() <= 16);
};

}  // namespace lastbit::cuda
