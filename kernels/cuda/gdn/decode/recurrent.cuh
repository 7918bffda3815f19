// The recurrent rule on a GPU. kernels/cpu/gdn/recurrent.cpp defines its result. For each token:
//
//   S = S decay;   delta = (v - S^T k) beta;   S = S + k delta^T;   out = S^T q
//
// The state's columns never mix, so a block keeps some of them in registers for a whole sequence.
// Two kernels give the same bits: decode.cu for a few tokens, where moving the state is the cost,
// and long_sequence.cu for many, where the arithmetic is. This is what they share.
#pragma once

#include "kernels/arith/l2norm.hpp"
#include "kernels/arith/rsqrt.hpp"
#include "kernels/cuda/common/compact.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/gdn/sequences.cuh"

namespace lastbit::cuda {

/// torch sums a column of the state with 16 accumulators, of which number r chains rows r, r + 16,
/// and so on. It then chains accumulators y, y + 4, y + 8 and y + 12 for each y, and folds the
/// four.
inline constexpr int accumulators = 16;
static_assert(arith::state_sum_order.threads == 4 && arith::state_sum_order.load_width == 1);

struct RecurrentParams {
  int key_size;
  int value_size;
  Divisor value_heads;
  Divisor heads_per_key;
  Divisor blocks_per_head;
  float scale;
  Index tokens;
  bool l2norm;
  bool channel_gates;
  bool stores_each_token;
  bool plain;            ///< no packing and no pool, so sequence n is row n of every array
  bool initial_grouped;  ///< whether the state can be moved 4 entries at a time
  bool final_grouped;
  /// q, k and g. A gate with one channel has the stride 0 along K.
  std::array<CompactView, 3> along_k;
  CompactView v;
  CompactView beta;
  CompactView out;
  CompactView initial_state;
  CompactView final_state;

  // The shortest calls read nothing from here on.
  GdnProblem problem;
  arith::GdnPlan plan;
};

RecurrentParams recurrent_params(const GdnProblem& problem, const arith::GdnPlan& plan);

/// A block's share of a call: some columns of one head of one sequence.
struct BlockWork {
  unsigned n;
  unsigned head;
  unsigned first_col;
  Sequence sequence;
  Index slot;  ///< of the initial state

  /// Finds this block's share, which is `cols` columns wide.
  template <bool speculative = false>
  __device__ __forceinline__ void locate(const RecurrentParams& params, int cols) {
    const unsigned matrix = params.blocks_per_head.quotient(blockIdx.x);
    n = params.value_heads.quotient(matrix);
    head = params.value_heads.remainder(matrix);
    first_col = params.blocks_per_head.remainder(blockIdx.x) * cols;
    sequence = {n, 0, params.tokens};
    slot = n;
    if (params.plain) return;
    slot = speculative ? params.problem.restart_slot(n) : params.problem.slot(n);
    sequence = params.problem.sequence(n);
  }

  /// Whether the block has no state to work on. If so, this does all that there is to do.
  __device__ __forceinline__ bool skip(const RecurrentParams& params, int cols) const {
    if (params.plain) return false;
    const GdnProblem& problem = params.problem;
    if (!problem.takes(sequence.length)) return true;
    if (is_in_pool(problem, slot)) return false;
    fill_output(problem, n, head, first_col, cols, missing_output(slot));
    return true;
  }

  /// Where the sequence's token t starts in an input or in the output.
  [[nodiscard]] __device__ char* token(const CompactView& view, Index t, unsigned of_head) const {
    return view.at(static_cast<unsigned>(sequence.row), sequence.start + t, of_head);
  }
};

/// A warp holds a row of q or k, of up to `capacity` entries, as 4 adjacent entries in each lane
/// for each 128. Entries past the row's end are zeros.
template <int capacity>
struct WarpRow {
  static constexpr int each = (capacity + 127) / 128 * 4;
  using Values = Floats<each>;

  /// Which entry of the row is this lane's value i.
  __device__ static unsigned index(int i) { return i / 4 * 128 + 4 * lane_index() + i % 4; }
};

/// `warp_sum` of terms in shared memory, in l2norm's order. It is kept out of line because heads of
/// 128, which nearly all models have, do not come here.
__device__ __noinline__ inline float sum_in_norm_order(const RecurrentParams& params, Index length,
                                                       const float* terms) {
  __syncwarp();
  const float sum = warp_sum(params.plan.orders(params.problem.sizes, length).norm, params.key_size,
                             [terms](int i) { return terms[i]; });
  __syncwarp();
  return sum;
}

/// Applies l2norm, if it is wanted, to several `WarpRow`s at once, so that their shuffles overlap.
/// `length` is the sequence's, and `scratch` is `capacity` floats of the warp's own shared memory.
/// `divides` picks `arith::l2norm_divisor`. `full` says that the rows are known to have `capacity`
/// entries.
template <int capacity, bool full = false, std::size_t count>
__device__ __forceinline__ void normalise(
    const RecurrentParams& params, Index length, bool divides, float* scratch,
    std::array<typename WarpRow<capacity>::Values, count>& rows) {
  using arith::mul_rn;
  using Row = WarpRow<capacity>;
  if (!params.l2norm) return;
  Floats<count> sums;
  if (capacity == 128 && (full || params.key_size == 128)) {
#pragma unroll
    for (std::size_t r = 0; r < count; ++r) {
      const auto& x = rows[r];
      sums[r] = warp_sum_of_128(
          {mul_rn(x[0], x[0]), mul_rn(x[1], x[1]), mul_rn(x[2], x[2]), mul_rn(x[3], x[3])});
    }
  } else {
#pragma unroll
    for (std::size_t r = 0; r < count; ++r) {
#pragma unroll
      for (int i = 0; i < Row::each; ++i) {
        if (Row::index(i) < capacity) scratch[Row::index(i)] = mul_rn(rows[r][i], rows[r][i]);
      }
      sums[r] = sum_in_norm_order(params, length, scratch);
    }
  }
#pragma unroll
  for (std::size_t r = 0; r < count; ++r) {
    if (divides) {
      const float divisor = arith::l2norm_divisor(sums[r]);
#pragma unroll
      for (float& x : rows[r]) x = arith::div_rn(x, divisor);
      continue;
    }
    const float factor = arith::cuda_rsqrt(arith::add_rn(sums[r], arith::l2norm_epsilon));
#pragma unroll
    for (float& x : rows[r]) x = mul_rn(x, factor);
  }
}

void launch_decode(const Launcher& launcher, RecurrentParams params);
void launch_long_sequence(const Launcher& launcher, RecurrentParams params);

}  // namespace lastbit::cuda
