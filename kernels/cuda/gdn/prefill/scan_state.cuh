// The state warps of `scan`. With one or two to a scheduler, every instruction here that is not a
// multiply-add leaves the units idle, so each term's operands are loaded a term ahead.
#pragma once

#include "kernels/cuda/gdn/prefill/scan_block.cuh"

namespace lastbit::cuda {

template <class Own>
class StateThread {
 public:
  __device__ explicit StateThread(const ChunkedParams& params) : params_(params) {}

  __device__ __forceinline__ void run(const float* record, int chunks, int first_col) {
    const Record& layout = params_.record;
    const float* own_u = record + layout.u() + Panel::upper(own_.quad, first_col + own_.col);
    const float* own_decay = record + Record::decays + threadIdx.x % warp_size;
#pragma unroll 1
    for (; chunks > 0; --chunks) {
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
  static constexpr int width = Own::width;

  /// It also asks after the panel to follow, so that the answer is there when it is needed.
  __device__ __forceinline__ const float* next_panel() {
    if (!arrived_) shared_.panel_copies[slot_].wait(round_);
    const float* panel = shared_.ring[slot_].data();
    if (++slot_ == Own::ring_size) {
      slot_ = 0;
      ++round_;
    }
    arrived_ = shared_.panel_copies[slot_].arrived(round_);
    return panel;
  }

  [[nodiscard]] __device__ __forceinline__ Tile<width, 4> load_u(const float* from) const {
    Tile<width, 4> u;
#pragma unroll
    for (int j = 0; j < width; ++j) {
      u[j] = load_floats<4>(from + Panel::upper(0, j / Own::run * Own::run_gap + j % Own::run));
    }
    return u;
  }

  struct Term {
    Row right;
    Floats<4> upper;
    Floats<4> lower;
  };

  __device__ __forceinline__ void add_terms(const float* panel, const float* right, int terms,
                                            Tile<8, width>& sums) const {
    constexpr int unrolled_terms = width == 8 ? 8 : 16;
    const float* upper = panel + Panel::upper(own_.quad, 0);
    const float* lower = panel + Panel::lower(own_.quad, 0);
    const auto load = [&](int k) {
      return Term{Own::load(right + k * Own::stride), load_in_order<4>(upper + Panel::upper(0, k)),
                  load_in_order<4>(lower + k * chunk_rows)};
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
        // With no next term, an earlier one is loaded again: that is cheaper than not to load.
        if (k == unrolled_terms) advance(terms > 0 ? unrolled_terms : 0);
        next = load(k % unrolled_terms);
#pragma unroll
        for (int step = 0; step < 8 * width; ++step) {
          const auto [i, j] = serpentine(step, width);
          sums[i][j] =
              arith::fma_rn((i < 4 ? term.upper : term.lower)[i % 4], term.right[j], sums[i][j]);
        }
      }
    } while (terms > 0);
  }

  __device__ __forceinline__ void find_delta(const Tile<width, 4>& u) {
    Tile<8, width> sums{};  // W S above q S
    const float* right = &shared_.state()[0][own_.col];
#pragma unroll 1
    for (int panel = 0, terms = params_.record.key_cols;; ++panel, terms -= Panel::depth) {
      add_terms(next_panel(), right, terms < Panel::depth ? terms : Panel::depth, sums);
      if (terms <= Panel::depth) break;
      Barriers<Own>::panel_read(panel).arrive();
      right += Panel::depth * Own::stride;
    }
    Barriers<Own>::delta_read().sync();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Storing the sums as they are would tie them to registers in the operands' banks.
      Row past;
#pragma unroll
      for (int j = 0; j < width; ++j) past[j] = arith::finish_product(sums[4 + i][j]);
#pragma unroll
      for (int r = 0; r < Own::runs; ++r) {
        store_floats(shared_.past[i * Own::runs + r][threadIdx.x].data(), Own::run_of(past, r));
      }
      Row delta;
#pragma unroll
      for (int j = 0; j < width; ++j) delta[j] = arith::sub_rn(u[j][i], sums[i][j]);
      Own::store(&shared_.delta[4 * own_.quad + i][own_.col], delta);
    }
    Barriers<Own>::delta_written().sync();
  }

  __device__ __forceinline__ void update_state(float decay) {
    // The old rows are loaded before the product if there are registers to hold them.
    constexpr bool early = width <= 4;
    float* first = &shared_.state()[Record::key_row(own_.quad, 0)][own_.col];
    const auto row = [&first](int i) { return first + Record::key_row(0, i) * Own::stride; };
    int panel = params_.record.read_panels;
#pragma unroll 1
    do {
      Tile<8, width> old;
#pragma unroll
      for (int i = 0; i < 8 && early; ++i) old[i] = Own::load(row(i));
      Tile<8, width> sums{};
      add_terms(next_panel(), &shared_.delta[0][own_.col], chunk_rows, sums);
      Barriers<Own>::panel_read(panel).arrive();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int j = i; !early && i % 4 == 0 && j < i + 4; ++j) old[j] = Own::load(row(j));
#pragma unroll
        for (int j = 0; j < width; ++j) {
          old[i][j] =
              arith::add_rn(arith::mul_rn(old[i][j], decay), arith::finish_product(sums[i][j]));
        }
        Own::store(row(i), old[i]);
      }
      first += Panel::rows * Own::stride;
    } while (++panel < params_.record.panel_count());
  }

  const ChunkedParams& params_;
  ScanShared<Own>& shared_ = shared_as<ScanShared<Own>>();
  Own own_{threadIdx.x};
  int slot_ = 0;
  unsigned round_ = 0;
  bool arrived_ = false;
};

}  // namespace lastbit::cuda
