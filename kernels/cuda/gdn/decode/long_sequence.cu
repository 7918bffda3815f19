// The recurrent rule for many tokens. Eager's bits take 7 unfused operations for each entry of the
// state and token, and each token waits for the one before. So the aim is that some warp on every
// scheduler issues one of those operations in nearly every cycle.
//
// A block has 32 columns of a state, and two warpgroups:
// - The *state warps* keep the columns in registers, and meet only through shuffles.
// - The *helper warps* load and normalise the tokens, and store the outputs.
// They work on two *stages* of 16 tokens in shared memory, and swap them at a barrier:
//
//     state warps:                | tokens 0-15  | tokens 16-31            | tokens 32-47 ...
//     helper warps:   | load 0-15 | load 16-31   | store 0-15, load 32-47  | ...
#include "kernels/arith/exp.hpp"
#include "kernels/cuda/common/barrier.cuh"
#include "kernels/cuda/gdn/decode/recurrent.cuh"

namespace lastbit::cuda {
namespace {

using arith::add_rn;
using arith::mul_rn;

constexpr int block_cols = 32;
constexpr int stage_tokens = 16;
/// A column is dealt to 4 threads, as torch deals it. Thread y, its *part* of the column, has rows
/// y, y + 4, y + 8, and so on, which are accumulators y, y + 4, y + 8 and y + 12 by turns.
constexpr int parts = arith::state_sum_order.threads;
constexpr int state_warps = parts * block_cols / warp_size;
constexpr int helper_warps = 4;
constexpr int block_threads = (state_warps + helper_warps) * warp_size;

__device__ __forceinline__ void swap_stages() { NamedBarrier<block_threads>{0}.sync(); }

template <class T>
__device__ __forceinline__ T& as(void* address) {
  return *static_cast<T*>(address);
}

/// q or k, sorted by part so that a thread loads 4 of its rows at once. The padding puts the parts
/// in different banks.
///
///     | rows 0 4 8 ... | 4 unused | rows 1 5 9 ... | 4 unused | rows 2 6 ... | ... |
template <int capacity>
using SortedRow = Tile<parts, capacity / parts + 4>;

template <int capacity>
struct alignas(16) StagedToken {
  SortedRow<capacity> q;
  SortedRow<capacity> k;
  Floats<block_cols> v;
  Tile<block_cols, parts> out_parts;  ///< each part's share of S^T q
  float decay;
  float beta;
};

template <int capacity>
using Stage = std::array<StagedToken<capacity>, stage_tokens>;

/// Folds the four parts of a sum. The chains here start from their first term and not from +0,
/// which matters only if every term is -0. The last addition makes up for it.
__device__ __forceinline__ float fold_parts(const Floats<parts>& x) {
  return add_rn(add_rn(add_rn(x[0], x[2]), add_rn(x[1], x[3])), 0.0F);
}

/// A warp has 8 columns. Lanes 0 to 7 have their part 0, lanes 8 to 15 their part 1, and so on.
template <int capacity>
class StateThread {
 public:
  __device__ StateThread(const RecurrentParams& params, const BlockWork& work)
      : params_(params), work_(work) {}

  __device__ __forceinline__ void run(std::array<Stage<capacity>, 2>& stages) {
    for_each_entry(params_.initial_state,
                   [](float& entry, const auto& stored) { entry = arith::widen(stored); });
    int stage = 0;
#pragma unroll 1
    for (Index left = work_.sequence.length; left > 0; left -= stage_tokens, stage ^= 1) {
      swap_stages();
      run_stage(stages[stage].data(), static_cast<int>(std::min<Index>(left, stage_tokens)));
    }
    swap_stages();
    for_each_entry(params_.final_state,
                   []<class T>(float entry, T& stored) { stored = arith::narrow<T>(entry); });
  }

 private:
  static constexpr int rows = capacity / parts;
  using Column = Floats<rows>;

  /// Calls `visit(entry, stored)` with each of the thread's entries and its place in `view`.
  template <class Visit>
  __device__ __forceinline__ void for_each_entry(const CompactView& view, const Visit& visit) {
    const int col = work_.first_col + col_;
    if (view.data == nullptr || col >= params_.value_size) return;
    arith::with_float_type(view.dtype, [&]<class T>(T) {
      char* stored = view.at(work_.slot, work_.head, part_, col);
#pragma unroll
      for (int i = 0; i < rows; ++i, stored += parts * view.strides[2]) {
        if (part_ + i * parts < params_.key_size) visit(state_[i], as<T>(stored));
      }
    });
  }

  [[nodiscard]] __device__ __forceinline__ Column load(const SortedRow<capacity>& row) const {
    return load_floats<rows>(row[part_].data());
  }

  /// This part's share of the sum of x times weights.
  __device__ __forceinline__ static float part_of_sum(const Column& x, const Column& weights) {
    Floats<4> sums;
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      const float product = mul_rn(x[i], weights[i]);
      sums[i % 4] = i < 4 ? product : add_rn(sums[i % 4], product);
    }
    return add_rn(add_rn(add_rn(sums[0], sums[1]), sums[2]), sums[3]);
  }

  /// Nothing in a token's own step can go on while its sum crosses the lanes. So the output of the
  /// token before is computed in that gap, from the state that has not been replaced yet.
  __device__ __forceinline__ void run_stage(StagedToken<capacity>* tokens, int count) {
    // The first token has none before it. It stands in for one, and its output is overwritten.
    StagedToken<capacity>* before = tokens;
#pragma unroll 1
    for (StagedToken<capacity>* token = tokens; token < tokens + count; before = token++) {
      const float decay = token->decay;
      const Column k = load(token->k);
      Column decayed;
#pragma unroll
      for (int i = 0; i < rows; ++i) decayed[i] = mul_rn(state_[i], decay);
      const float own = part_of_sum(decayed, k);
      // Each lane gets the parts in another order, but the same pairs, and so the same sum.
      const Floats<parts> known{own, __shfl_xor_sync(all_lanes, own, 8),
                                __shfl_xor_sync(all_lanes, own, 16),
                                __shfl_xor_sync(all_lanes, own, 24)};
      const float out = part_of_sum(state_, load(before->q));
      const float delta = mul_rn(arith::sub_rn(token->v[col_], fold_parts(known)), token->beta);
#pragma unroll
      for (int i = 0; i < rows; ++i) state_[i] = add_rn(decayed[i], mul_rn(k[i], delta));
      before->out_parts[col_][part_] = out;
    }
    before->out_parts[col_][part_] = part_of_sum(state_, load(before->q));
  }

  const RecurrentParams& params_;
  const BlockWork& work_;
  int part_ = lane_index() / 8;
  int col_ = warp_index() * 8 + lane_index() % 8;
  Column state_{};
};

/// Each helper warp looks after 4 tokens of a stage. T is the dtype of q, k, v and the output.
template <int capacity, class T>
class HelperThread {
 public:
  __device__ HelperThread(const RecurrentParams& params, const BlockWork& work)
      : params_(params), work_(work) {}

  __device__ __forceinline__ void run(std::array<Stage<capacity>, 2>& stages) const {
    const Index length = work_.sequence.length;
    const int first_own = (warp_index() - state_warps) * own_tokens;
    int stage = 0;
    // A stage's outputs are stored when its turn comes again, which is two rounds later.
#pragma unroll 1
    for (Index start = 0; start < length + 2 * stage_tokens; start += stage_tokens, stage ^= 1) {
      StagedToken<capacity>* own = &stages[stage][first_own];
      if (start >= 2 * stage_tokens) store_outputs(own, start - 2 * stage_tokens + first_own);
      if (start + first_own < length) load_tokens(own, start + first_own);
      if (start < length + stage_tokens) swap_stages();
    }
  }

 private:
  using Row = WarpRow<capacity>;
  static constexpr int own_tokens = stage_tokens / helper_warps;
  static_assert(block_cols == warp_size, "a lane looks after a column of v and of the output");

  [[nodiscard]] __device__ int tokens_from(Index first) const {
    return static_cast<int>(std::min<Index>(work_.sequence.length - first, own_tokens));
  }

  __device__ __forceinline__ void load_tokens(StagedToken<capacity>* to, Index first) const {
    const int count = tokens_from(first);
    const int lane = lane_index();

    // All the loads come first, so that they overlap.
    std::array<std::array<T, Row::each>, 2 * own_tokens> raw{};  // the rows of q, then those of k
#pragma unroll
    for (int is_k = 0; is_k < 2; ++is_k) {
      const CompactView& view = params_.along_k[is_k];
      char* row = work_.token(view, first, key_head_);
#pragma unroll
      for (int i = 0; i < Row::each; ++i) {
        char* from = row + Row::index(i) * view.strides[3];
        const int valid = Row::index(i) < params_.key_size ? count : 0;
#pragma unroll
        for (int t = 0; t < own_tokens; ++t, from += view.strides[1]) {
          if (t < valid) raw[is_k * own_tokens + t][i] = as<T>(from);
        }
      }
    }
    std::array<T, own_tokens> v{};
    char* from = column_of(params_.v, first);
#pragma unroll
    for (int t = 0; t < own_tokens; ++t, from += params_.v.strides[1]) {
      if (t < count && col_ < params_.value_size) v[t] = as<T>(from);
    }
    if (lane < count) {
      const CompactView& g = params_.along_k[2];
      const CompactView& beta = params_.beta;
      const std::uint32_t g_bits = g.load_bits(work_.token(g, first + lane, work_.head));
      const std::uint32_t beta_bits = beta.load_bits(work_.token(beta, first + lane, work_.head));
      to[lane].decay = arith::cuda_exp(widen_bits(g.dtype, g_bits));
      to[lane].beta = widen_bits(beta.dtype, beta_bits);
    }

    std::array<typename Row::Values, 2 * own_tokens> rows;
#pragma unroll
    for (int r = 0; r < 2 * own_tokens; ++r) {
#pragma unroll
      for (int i = 0; i < Row::each; ++i) rows[r][i] = arith::widen(raw[r][i]);
    }
    normalise<capacity>(params_, work_.sequence.length, /*divides=*/false,
                        reinterpret_cast<float*>(&to->q), rows);
#pragma unroll
    for (int t = 0; t < own_tokens; ++t) {
      to[t].v[lane] = arith::widen(v[t]);
#pragma unroll
      for (int i = 0; i < Row::each; ++i) {
        if (capacity < 128 && Row::index(i) >= capacity) continue;
        const int place = i / parts * warp_size + lane;  // within part i % 4
        to[t].q[i % parts][place] = mul_rn(rows[t][i], params_.scale);
        to[t].k[i % parts][place] = rows[own_tokens + t][i];
      }
    }
  }

  __device__ __forceinline__ void store_outputs(const StagedToken<capacity>* from,
                                                Index first) const {
    const int count = col_ < params_.value_size ? tokens_from(first) : 0;
    char* to = column_of(params_.out, first);
#pragma unroll
    for (int t = 0; t < own_tokens; ++t, to += params_.out.strides[1]) {
      if (t >= count) break;
      as<T>(to) =
          arith::narrow<T>(fold_parts(load_floats<parts>(from[t].out_parts[lane_index()].data())));
    }
  }

  /// This lane's entry of token t in v or in the output.
  [[nodiscard]] __device__ char* column_of(const CompactView& view, Index t) const {
    return work_.token(view, t, work_.head) + col_ * view.strides[3];
  }

  const RecurrentParams& params_;
  const BlockWork& work_;
  unsigned key_head_ = params_.heads_per_key.quotient(work_.head);
  int col_ = work_.first_col + lane_index();
};

template <int capacity>
__global__ void __launch_bounds__(block_threads, capacity > 128 ? 1 : 2)
    long_sequence_kernel(const __grid_constant__ RecurrentParams params) {
  BlockWork work;
  work.locate(params, block_cols);
  if (work.skip(params, block_cols)) return;
  auto& stages = shared_as<std::array<Stage<capacity>, 2>>();
  if (uniform_warp_index() < state_warps) return StateThread<capacity>(params, work).run(stages);
  arith::with_float_type(params.v.dtype,
                         [&]<class T>(T) { HelperThread<capacity, T>(params, work).run(stages); });
}

template <int capacity>
void launch_for(const Launcher& launcher, const RecurrentParams& params) {
  const GdnSizes& sizes = params.problem.sizes;
  launcher.launch(long_sequence_kernel<capacity>,
                  sizes.sequences * sizes.value_heads * params.blocks_per_head.value, block_threads,
                  2 * sizeof(Stage<capacity>), params);
}

}  // namespace

void launch_long_sequence(const Launcher& launcher, RecurrentParams params) {
  params.blocks_per_head = Divisor(ceil_div(params.value_size, block_cols));
  if (params.key_size <= 64) return launch_for<64>(launcher, params);
  if (params.key_size <= 128) return launch_for<128>(launcher, params);
  launch_for<max_head_size>(launcher, params);
}

}  // namespace lastbit::cuda
