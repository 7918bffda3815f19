// What the two kinds of warp in a block of `scan` share: its memory, its barriers, and who has
// which columns.
#pragma once

#include "kernels/cuda/common/barrier.cuh"
#include "kernels/cuda/common/bulk_copy.cuh"
#include "kernels/cuda/gdn/prefill/prefill.cuh"

namespace lastbit::cuda {

/// One warp for each scheduler: 16 quads by 8 threads. A block has one team of helpers, after one
/// or two teams of state threads.
inline constexpr int team_threads = 8 * quads;

/// A form of the block: its columns of the state, and the slots in the ring that panels stream
/// through. A thread has a quad of rows from each half of a panel, and one or two *runs* of
/// adjacent columns.
template <int columns, int slots>
struct Tiling {
  static constexpr int cols = columns;
  static constexpr int ring_size = slots;
  /// Of rows in shared memory, with padding that spreads them over the banks.
  static constexpr int stride = cols + 4;
  static constexpr int run = cols == 16 ? 2 : 4;
  static constexpr int runs = cols == widest_scan ? 2 : 1;
  static constexpr int width = runs * run;
  static constexpr int state_threads = quads * cols / width;
  static constexpr int threads = state_threads + team_threads;
  static constexpr int run_gap = 8 * run;

  using Row = Floats<width>;

  int quad;
  int col;

  __device__ explicit Tiling(unsigned thread)
      : quad(ThreadGrid(thread % team_threads).row),
        col(ThreadGrid(thread).col * run + static_cast<int>(thread / team_threads) * 8 * width) {}

  /// A thread's columns of a row in shared memory, given the address of the first.
  __device__ __forceinline__ static Row load(const float* from) {
    Row row;
#pragma unroll
    for (int r = 0; r < runs; ++r) {
      const Floats<run> x = load_in_order<run>(from + r * run_gap);
#pragma unroll
      for (int j = 0; j < run; ++j) row[r * run + j] = x[j];
    }
    return row;
  }

  __device__ __forceinline__ static Floats<run> run_of(const Row& row, int r) {
    Floats<run> x;
#pragma unroll
    for (int j = 0; j < run; ++j) x[j] = row[r * run + j];
    return x;
  }

  __device__ __forceinline__ static void store(float* to, const Row& row) {
#pragma unroll
    for (int r = 0; r < runs; ++r) store_floats(to + r * run_gap, run_of(row, r));
  }
};

/// The state's rows follow.
template <class Own>
struct alignas(128) ScanShared {
  std::array<Floats<Panel::floats>, Own::ring_size> ring;
  Floats<Scores::floats> scores;
  Tile<chunk_rows, Own::stride> delta;
  /// q S, by a state thread's row and run, for the helpers.
  std::array<Tile<Own::state_threads, Own::run>, 4 * Own::runs> past;
  std::array<BulkCopy<team_threads>, Own::ring_size> panel_copies;
  BulkCopy<team_threads> scores_copy;

  [[nodiscard]] __device__ Floats<Own::stride>* state() {
    return reinterpret_cast<Floats<Own::stride>*>(this + 1);
  }

  static std::size_t bytes(const Record& layout) {
    return sizeof(ScanShared) + sizeof(float) * layout.state_rows() * Own::stride;
  }
};

/// All meet at `delta_written`, so nobody comes to a barrier again before all have left it.
template <class Own>
struct Barriers {
  using OfAll = NamedBarrier<Own::threads>;

  __device__ static NamedBarrier<Own::state_threads> state_written() { return {1}; }
  __device__ static NamedBarrier<team_threads> scores_read() { return {2}; }
  /// The helpers are done with the last chunk's delta and q S.
  __device__ static OfAll delta_read() { return {3}; }
  /// It also says that the last of the read panels is done with.
  __device__ static OfAll delta_written() { return {4}; }
  /// The state threads pass this once they are done with any other panel of a record.
  __device__ static OfAll panel_read(int panel) { return {5 + panel}; }
};

}  // namespace lastbit::cuda
