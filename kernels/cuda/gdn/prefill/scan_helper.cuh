// The helper warps of `scan`. They do all that the next chunk does not wait for, in the state
// warps' gaps: they keep the ring full, add scores delta to q S, and store the output.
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
        source_(record + Record::panels),
        records_to_fetch_(chunks) {}

  __device__ __forceinline__ void run(Index out_offset, Index tokens_left) {
    const Record& layout = params_.record;
#pragma unroll 1
    for (int slot = 0; slot < Own::ring_size; ++slot) fetch_panel();
    if (chunks_ > 0) fetch_scores(record_);
#pragma unroll 1
    for (int c = 0; c < chunks_; ++c) {
      record_ += params_.chunk_floats;
      int peer = Own::state_threads;
#pragma unroll 1
      for (int panel = 0; panel < layout.panel_count(); ++panel) {
        const bool has_delta = panel + 1 == layout.read_panels;
        if (has_delta) Barriers<Own>::delta_read().sync();
        (has_delta ? Barriers<Own>::delta_written() : Barriers<Own>::panel_read(panel)).sync();
        fetch_panel();
        if (has_delta) {
          shared_.scores_copy.wait(c);
          peer = thread_;
        }
        // One team's outputs for each panel, so that no fetch is long overdue.
        if (peer >= Own::state_threads) continue;
        write_outputs(peer, out_offset,
                      static_cast<int>(std::min<Index>(params_.plan.chunk, tokens_left)));
        peer += team_threads;
        if (peer >= Own::state_threads && c + 1 < chunks_) fetch_scores(record_);
      }
      tokens_left -= params_.plan.chunk;
      out_offset += params_.plan.chunk * params_.problem.out.out.strides[1];
    }
  }

 private:
  using Row = Own::Row;
  static constexpr int width = Own::width;

  __device__ __forceinline__ void fetch_scores(const float* record) {
    Barriers<Own>::scores_read().sync();
    shared_.scores_copy.start(thread_, shared_.scores.data(), record + params_.record.scores(),
                              Scores::floats);
  }

  __device__ __forceinline__ void fetch_panel() {
    if (records_to_fetch_ == 0) return;
    shared_.panel_copies[slot_].start(thread_, shared_.ring[slot_].data(),
                                      source_ + panel_ * Panel::floats, Panel::floats);
    if (++slot_ == Own::ring_size) slot_ = 0;
    if (++panel_ == params_.record.panel_count()) {
      panel_ = 0;
      source_ += params_.chunk_floats;
      --records_to_fetch_;
    }
  }

  /// scores delta, for a spread quad of tokens. Its row i has terms up to the end of block i.
  [[nodiscard]] __device__ __forceinline__ Tile<4, width> multiply_scores(const Own& own) const {
    Tile<4, width> sums{};
    unrolled<4>([&](auto block) {
      // Unrolled, a 32-column block's code would not fit in the 32 KB instruction cache. Nor does
      // the widest one's, but it has warps to hide the misses, and needs its helpers to keep up.
      constexpr int copies = width == 4 ? 1 : 4;
#pragma unroll copies
      for (int group = 0; group < quads / 4; ++group) {
        const int first = block * quads + 4 * group;
        Tile<4, 4> left;
#pragma unroll
        for (int i = block; i < 4; ++i) {
          left[i] = load_in_order<4>(
              &shared_.scores[Scores::at(own.quad, i, block * quads) + group * chunk_rows]);
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const Row right = Own::load(&shared_.delta[first + k][own.col]);
#pragma unroll
          for (int step = block * width; step < 4 * width; ++step) {
            const auto [i, j] = serpentine(step, width);
            sums[i][j] = arith::fma_rn(left[i][k], right[j], sums[i][j]);
          }
        }
      }
    });
    return sums;
  }

  /// The outputs whose q S came from the state thread `peer`.
  __device__ __forceinline__ void write_outputs(int peer, Index offset, int tokens) const {
    const View& out = params_.problem.out.out;
    const Own own(peer);
    const Tile<4, width> now = multiply_scores(own);
#pragma unroll
    for (int r = 0; r < Own::runs; ++r) {
      Tile<4, Own::run> values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = load_floats<Own::run>(shared_.past[i * Own::runs + r][peer].data());
#pragma unroll
        for (int j = 0; j < Own::run; ++j) {
          values[i][j] =
              arith::add_rn(values[i][j], arith::finish_product(now[i][r * Own::run + j]));
        }
      }
      store_tile(out, offset + own.quad * out.strides[1], quads * out.strides[1],
                 first_col_ + own.col + r * Own::run_gap, (tokens - own.quad + quads - 1) / quads,
                 params_.out_grouped, values);
    }
  }

  const ChunkedParams& params_;
  ScanShared<Own>& shared_ = shared_as<ScanShared<Own>>();
  int thread_ = static_cast<int>(threadIdx.x) - Own::state_threads;
  int first_col_;
  const float* record_;
  int chunks_;
  const float* source_;  ///< the panels of the record that is being fetched
  int records_to_fetch_;
  int panel_ = 0;
  int slot_ = 0;
};

}  // namespace lastbit::cuda
