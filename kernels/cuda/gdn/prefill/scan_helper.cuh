// The helper warps of `scan`. They do all that the next chunk does not wait for, in the state
// warps' gaps: they refill each stage once it is free, add scores delta to q S, and store the
// output.
#pragma once

#include "kernels/cuda/gdn/prefill/scan_block.cuh"

namespace lastbit::cuda {

template <class Own>
class HelperThread {
 public:
  __device__ HelperThread(const ChunkedParams& params, const float* record, int chunks,
                          int first_col)
      : params_(params),
        first_col_(first_col),
        record_(record),
        chunks_(chunks),
        source_(record + Record::tiles),
        records_to_fetch_(chunks) {}

  /// Follows the state warps from tile to tile.
  __device__ __forceinline__ void run(Index out_offset, Index tokens_left) {
    const Record& layout = params_.record;
#pragma unroll 1
    for (int stage = 0; stage < Own::stages; ++stage) fetch_tile();
    if (chunks_ > 0) fetch_scores(record_);
#pragma unroll 1
    for (int c = 0; c < chunks_; ++c) {
      record_ += params_.chunk_floats;  // It is now the next chunk's.
      // The state thread whose outputs this helper writes next. There is none until delta is ready.
      int peer = Own::state_threads;
#pragma unroll 1
      for (int tile = 0; tile < layout.tile_count(); ++tile) {
        const bool ends_with_delta = tile + 1 == layout.wq_tiles;
        if (ends_with_delta) Barriers<Own>::delta_read().sync();
        (ends_with_delta ? Barriers<Own>::delta_written() : Barriers<Own>::tile_read(tile)).sync();
        fetch_tile();
        if (ends_with_delta) {
          shared_.scores_copy.wait(c);
          peer = thread_;
        }
        // The outputs of only one warpgroup are written for each tile, so that no stage stands
        // empty for long.
        if (peer >= Own::state_threads) continue;
        write_outputs(peer, out_offset,
                      static_cast<int>(std::min<Index>(params_.plan.chunk, tokens_left)));
        peer += warpgroup_threads;
        const bool all_written = peer >= Own::state_threads;
        if (all_written && c + 1 < chunks_) fetch_scores(record_);
      }
      tokens_left -= params_.plan.chunk;
      out_offset += params_.plan.chunk * params_.problem.out.out.strides[1];
    }
  }

 private:
  using Row = Own::Row;
  static constexpr int cols = Own::thread_cols;

  __device__ __forceinline__ void fetch_scores(const float* record) {
    Barriers<Own>::scores_read().sync();
    shared_.scores_copy.start(thread_, shared_.scores.data(), record + params_.record.scores(),
                              ScoreTile::floats);
  }

  /// Starts to copy the next operand tile, if there is one, into the next stage.
  __device__ __forceinline__ void fetch_tile() {
    if (records_to_fetch_ == 0) return;
    shared_.stage_copies[stage_].start(thread_, shared_.stages[stage_].data(),
                                       source_ + tile_ * OperandTile::floats, OperandTile::floats);
    if (++stage_ == Own::stages) stage_ = 0;
    if (++tile_ == params_.record.tile_count()) {
      tile_ = 0;
      source_ += params_.chunk_floats;
      --records_to_fetch_;
    }
  }

  /// scores delta, for a strided fragment of tokens. The terms come in `ScoreTile`'s four columns
  /// of blocks, and the fragment's row i has none after block i.
  [[nodiscard]] __device__ __forceinline__ Tile<fragment_rows, cols> multiply_scores(
      const Own& own) const {
    Tile<fragment_rows, cols> sums{};
    unrolled<fragment_rows>([&](auto block) {
      // Unrolled, a 32-column block's code would not fit in the 32 KB instruction cache. Nor does
      // the widest one's, but it has warps to hide the misses, and needs its helpers to keep up.
      constexpr int copies = cols == 4 ? 1 : 4;
#pragma unroll copies
      for (int group = 0; group < ScoreTile::block / 4; ++group) {  // of 4 terms
        const int first_term = block * ScoreTile::block + 4 * group;
        Tile<fragment_rows, 4> left;
#pragma unroll
        for (int i = block; i < fragment_rows; ++i) {
          const int in_block = ScoreTile::offset(own.fragment, i, block * ScoreTile::block);
          left[i] =
              load_in_order<4>(&shared_.scores[in_block + group * ScoreTile::offset(0, 0, 4)]);
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const Row right = Own::load(&shared_.delta[first_term + k][own.col]);
#pragma unroll
          for (int step = block * cols; step < fragment_rows * cols; ++step) {
            const auto [i, j] = serpentine(step, cols);
            sums[i][j] = arith::fma_rn(left[i][k], right[j], sums[i][j]);
          }
        }
      }
    });
    return sums;
  }

  /// out = q S + scores delta, for the entries whose q S came from the state thread `peer`.
  __device__ __forceinline__ void write_outputs(int peer, Index offset, int tokens) const {
    const View& out = params_.problem.out.out;
    const Own own(peer);
    const Tile<fragment_rows, cols> from_chunk = multiply_scores(own);
    const int valid_rows = (tokens - own.fragment + fragments - 1) / fragments;
#pragma unroll
    for (int v = 0; v < Own::vectors; ++v) {
      Tile<fragment_rows, Own::vector_cols> values;
#pragma unroll
      for (int i = 0; i < fragment_rows; ++i) {
        values[i] =
            load_floats<Own::vector_cols>(shared_.q_state[i * Own::vectors + v][peer].data());
#pragma unroll
        for (int j = 0; j < Own::vector_cols; ++j) {
          const float product = arith::finish_product(from_chunk[i][v * Own::vector_cols + j]);
          values[i][j] = arith::add_rn(values[i][j], product);
        }
      }
      store_tile(out, offset + own.fragment * out.strides[1], fragments * out.strides[1],
                 first_col_ + own.col + v * Own::vector_stride, valid_rows, params_.out_grouped,
                 values);
    }
  }

  const ChunkedParams& params_;
  ScanShared<Own>& shared_ = shared_as<ScanShared<Own>>();
  int thread_ = static_cast<int>(threadIdx.x) - Own::state_threads;
  int first_col_;
  const float* record_;
  int chunks_;
  // The fetches run ahead of the rest, and so keep their own place.
  const float* source_;  ///< the tiles of the record that is being fetched
  int records_to_fetch_;
  int tile_ = 0;
  int stage_ = 0;
};

}  // namespace lastbit::cuda
