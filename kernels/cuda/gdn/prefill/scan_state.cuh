// The state warps of `scan`. For each chunk they do the two products that the next one waits for:
// [W; q] S, which gives delta, and k^T delta, which gives the new state. In both, an operand tile
// is on the left, and a thread has 8 rows of the result.
//
// A scheduler has only one or two of these warps, so every instruction here that is not a
// multiply-add leaves the units idle. That is why each term's operands are loaded a term ahead.
#pragma once

#include "kernels/cuda/gdn/prefill/scan_block.cuh"

namespace lastbit::cuda {

template <class Own>
class StateThread {
 public:
  /// `last_update_term` is the zero that ends each chain of k^T delta.
  __device__ StateThread(const ChunkedParams& params, float last_update_term)
      : params_(params), last_update_term_(last_update_term) {}

  __device__ __forceinline__ void run(const float* record, int chunks, int first_col) {
    const Record& layout = params_.record;
    const float* own_u =
        record + layout.u() + OperandTile::upper(own_.fragment, first_col + own_.col);
    const float* own_decay = record + Record::decay + threadIdx.x % warp_size;
#pragma unroll 1
    for (; chunks > 0; --chunks) {
      // The decay and U come straight from global memory, while the first product runs.
      const float decay = *own_decay;
      find_delta(load_u(own_u));
      own_decay += params_.chunk_floats;
      own_u += params_.chunk_floats;
      update_state(decay);
      Barriers<Own>::state_written().sync();
    }
  }

 private:
  using Row = Own::Row;
  static constexpr int rows = 2 * fragment_rows;
  static constexpr int cols = Own::thread_cols;
  /// The upper fragment's rows, and then the lower one's.
  using Sums = Tile<rows, cols>;

  /// Waits for the next operand tile. It also asks after the one to follow, so that the answer is
  /// there when it is needed.
  __device__ __forceinline__ const float* next_tile() {
    if (!arrived_) shared_.stage_copies[stage_].wait(round_);
    const float* tile = shared_.stages[stage_].data();
    if (++stage_ == Own::stages) {
      stage_ = 0;
      ++round_;
    }
    arrived_ = shared_.stage_copies[stage_].arrived(round_);
    return tile;
  }

  /// This thread's fragment of U, column by column.
  [[nodiscard]] __device__ __forceinline__ Tile<cols, fragment_rows> load_u(
      const float* from) const {
    Tile<cols, fragment_rows> u;
#pragma unroll
    for (int j = 0; j < cols; ++j) {
      const int col = j / Own::vector_cols * Own::vector_stride + j % Own::vector_cols;
      u[j] = load_floats<fragment_rows>(from + OperandTile::upper(0, col));
    }
    return u;
  }

  /// The operands of one term of a product.
  struct Term {
    Row right;
    Floats<fragment_rows> upper;
    Floats<fragment_rows> lower;
  };

  /// Adds the first `terms` terms of tile x right to `sums`. `right` points at the thread's first
  /// column of the state or of delta.
  __device__ __forceinline__ void add_terms(const float* tile, const float* right, int terms,
                                            Sums& sums) const {
    constexpr int unrolled_terms = cols == 8 ? 8 : 16;
    static_assert(col_multiple % unrolled_terms == 0);
    const float* upper = tile + OperandTile::upper(own_.fragment, 0);
    const float* lower = tile + OperandTile::lower(own_.fragment, 0);
    const auto load = [&](int k) {
      return Term{Own::load(right + k * Own::stride),
                  load_in_order<fragment_rows>(upper + OperandTile::upper(0, k)),
                  load_in_order<fragment_rows>(lower + k * chunk_rows)};
    };
    const auto advance = [&](int by) {
      upper += by * chunk_rows;
      lower += by * chunk_rows;
      right += by * Own::stride;
    };
    Term next = load(0);
#pragma unroll 1
    do {
      terms -= unrolled_terms;
#pragma unroll
      for (int k = 1; k <= unrolled_terms; ++k) {
        const Term term = next;
        // After the last term an earlier one is loaded again, which is cheaper than a branch.
        if (k == unrolled_terms) advance(terms > 0 ? unrolled_terms : 0);
        next = load(k % unrolled_terms);
#pragma unroll
        for (int step = 0; step < rows * cols; ++step) {
          const auto [i, j] = serpentine(step, cols);
          const float left = (i < fragment_rows ? term.upper : term.lower)[i % fragment_rows];
          sums[i][j] = arith::fma_rn(left, term.right[j], sums[i][j]);
        }
      }
    } while (terms > 0);
  }

  /// Leaves delta = U - W S in shared memory, and q S for the helpers.
  __device__ __forceinline__ void find_delta(const Tile<cols, fragment_rows>& u) {
    Sums sums{};  // W S above q S
    const float* right = &shared_.state()[0][own_.col];
    int terms_left = params_.record.key_cols;
#pragma unroll 1
    for (int tile = 0;; ++tile) {
      add_terms(next_tile(), right,
                terms_left < OperandTile::terms ? terms_left : OperandTile::terms, sums);
      if (terms_left <= OperandTile::terms) break;
      Barriers<Own>::tile_read(tile).arrive();
      right += OperandTile::terms * Own::stride;
      terms_left -= OperandTile::terms;
    }
    Barriers<Own>::delta_read().sync();
#pragma unroll
    for (int i = 0; i < fragment_rows; ++i) {
      // Finishing q S here also helps speed: sums that are stored as they are must sit in adjacent
      // registers, which then clash with the operands' banks.
      Row q_state;
#pragma unroll
      for (int j = 0; j < cols; ++j) q_state[j] = arith::finish_product(sums[fragment_rows + i][j]);
#pragma unroll
      for (int v = 0; v < Own::vectors; ++v) {
        store_floats(shared_.q_state[i * Own::vectors + v][threadIdx.x].data(),
                     Own::vector_of(q_state, v));
      }
      Row delta;
#pragma unroll
      for (int j = 0; j < cols; ++j) {
        delta[j] = arith::sub_rn(u[j][i], arith::finish_product(sums[i][j]));
      }
      Own::store(&shared_.delta[fragment_rows * own_.fragment + i][own_.col], delta);
    }
    Barriers<Own>::delta_written().sync();
  }

  /// S = S decay + k^T delta, 128 rows at a time.
  __device__ __forceinline__ void update_state(float decay) {
    // The old state is loaded before the product if there are registers to hold it, and otherwise
    // after it, a fragment at a time.
    constexpr bool load_early = cols <= 4;
    float* first = &shared_.state()[KeyTile::row(own_.fragment, 0)][own_.col];
    const auto row = [&first](int i) { return first + KeyTile::row(0, i) * Own::stride; };
    int tile = params_.record.wq_tiles;
#pragma unroll 1
    do {
      Sums state;
      const auto load_fragment = [&](int first_row) {
#pragma unroll
        for (int i = first_row; i < first_row + fragment_rows; ++i) state[i] = Own::load(row(i));
      };
      if constexpr (load_early) {
        load_fragment(0);
        load_fragment(fragment_rows);
      }
      Sums sums{};
      add_terms(next_tile(), &shared_.delta[0][own_.col], chunk_rows, sums);
      Barriers<Own>::tile_read(tile).arrive();
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        if (!load_early && i % fragment_rows == 0) load_fragment(i);
#pragma unroll
        for (int j = 0; j < cols; ++j) {
          const float update = arith::add_rn(sums[i][j], last_update_term_);
          state[i][j] = arith::add_rn(arith::mul_rn(state[i][j], decay), update);
        }
        Own::store(row(i), state[i]);
      }
      first += OperandTile::rows * Own::stride;
    } while (++tile < params_.record.tile_count());
  }

  const ChunkedParams& params_;
  float last_update_term_;
  ScanShared<Own>& shared_ = shared_as<ScanShared<Own>>();
  Own own_{threadIdx.x};
  int stage_ = 0;
  unsigned round_ = 0;    ///< how often all the stages have been used
  bool arrived_ = false;  ///< whether the tile in `stage_` is known to be there
};

}  // namespace lastbit::cuda
