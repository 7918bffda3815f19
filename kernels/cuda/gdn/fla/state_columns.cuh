// The work that depends on the state. The state's columns never mix, so a warpgroup takes 64 of
// them through one sequence's records. It works on transposes:
//
//   delta^T = U^T - S^T W^T;   out^T = S^T q^T + delta^T scores^T;   S^T = S^T + delta^T k
//
// That makes the state and delta left operands, which stay in registers from chunk to chunk.
#pragma once

#include "kernels/cuda/gdn/fla/chunked.cuh"

namespace lastbit::cuda::fla {

using arith::mul_rn;

/// One head of one sequence, within a segment.
struct HeadWork {
  Index n;
  Index head;
  Sequence sequence;
  Span span;

  /// `number` counts heads within the segment's sequences.
  __device__ HeadWork(const ChunkedParams& params, unsigned number)
      : n(params.segment.first_sequence + params.heads.quotient(number)),
        head(params.heads.remainder(number)),
        sequence(params.problem.sequence(n)),
        span(params.segment.span(n)) {}

  /// Whether there is a state to move, as there is even with no tokens. If the sequence has no
  /// slot, the block fills these columns of its output.
  [[nodiscard]] __device__ bool has_state(const ChunkedParams& params, int col, int cols) const {
    const bool first_segment = params.segment.first_chunk == 0;
    if (!params.problem.takes(sequence.length)) return false;
    if (has_slot(params.problem, n))
      return span.chunks > 0 || (sequence.length == 0 && first_segment);
    if (first_segment) fill_missing_output(params.problem, n, head, col, cols);
    return false;
  }
};

template <class T, int tiles>
class StateColumns {
 public:
  __device__ StateColumns(const ChunkedParams& params, const HeadWork& work, int column_tile)
      : params_(params), work_(work), column_tile_(column_tile) {}

  __device__ __forceinline__ void load() {
    const bool starts = work_.span.first_chunk == 0;
    load_state(starts ? params_.problem.in.initial_state : params_.carry,
               starts ? params_.problem.slot(work_.n) : work_.span.carry_in);
  }

  /// Takes the state through the sequence's chunk `number`, and writes its output. It overwrites
  /// the record's U, and calls `release` once it is done with the record.
  template <class Release>
  __device__ __forceinline__ void step(Record<tiles>& record, Index number,
                                       const Release& release) {
    const int tokens = tokens_of_chunk(work_.sequence, number);
    // The warp transposes its 16 columns of the output through its own columns of U.
    SharedTile& tile = record.u[column_tile_];
    store_operand<true>(tile, multiply(record, tokens));
    __syncwarp();
    const int token = lane_index() / 2;
    const int piece = 2 * warp_in_group() + lane_index() % 2;
    std::array<uint4, 4> pieces;
    unrolled<4>([&](int i) { pieces[i] = tile.piece(token + 16 * i, piece); });
    release();

    const View& view = params_.problem.out.out;
    const Index first = work_.sequence.start + number * chunk + token;
    T* to = elements<T>(view) + view.offset(work_.sequence.row, first, work_.head,
                                            column_tile_ * tile_size + 8 * piece);
    unrolled<4>([&](int i) {
      if (token + 16 * i < tokens) store_piece(to + 16 * i * view.strides[1], pieces[i]);
    });
  }

  __device__ __forceinline__ void store() {
    const bool ends = (work_.span.first_chunk + work_.span.chunks) * chunk >= work_.sequence.length;
    store_state(ends ? params_.problem.out.final_state : params_.carry,
                ends ? params_.problem.slot(work_.n) : work_.span.carry_out);
  }

 private:
  /// Calls `visit(value, offset)` for this thread's share of a state in `view`.
  template <class Visit>
  __device__ __forceinline__ void for_state(const View& view, Index slot, const Visit& visit) {
    const Index first = view.offset(slot, work_.head, col_of(0),
                                    column_tile_ * tile_size + 16 * warp_in_group() + row_of(0));
#pragma unroll
    for (int i = 0; i < 32 * tiles; ++i) {
      const int key = i / 4 * 8 + i % 2;
      visit(state_[i / 32][i / 8 % 4][i % 8],
            first + key * view.strides[2] + (i & 2) * 4 * view.strides[3]);
    }
  }

  __device__ __forceinline__ void load_state(const View& view, Index slot) {
    state_ = {};
    if (!view.given()) return;
    arith::with_float_type(view.dtype, [&]<class Stored>(Stored) {
      for_state(view, slot, [&](float& x, Index offset) {
        x = arith::add_rn(arith::widen(elements<const Stored>(view)[offset]), 0);
      });
    });
  }

  __device__ __forceinline__ void store_state(const View& view, Index slot) {
    if (!view.given()) return;
    for_state(view, slot, [&](float x, Index offset) { elements<float>(view)[offset] = x; });
  }

  /// Each element of x, whose columns are tokens, becomes `value(element, its token's factor)`.
  template <class Value>
  __device__ __forceinline__ static void scale_tokens(Accumulator& x, const Floats<chunk>& factors,
                                                      const Value& value) {
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const Floats<2> pair = load_floats<2>(&factors[2 * i + col_of(0)]);
#pragma unroll
      for (int j = i; j < i + 4; ++j) x[j / 8][j % 8] = value(x[j / 8][j % 8], pair[j % 2]);
    }
  }

  /// Returns the output. Each batch of products runs while
  /// the threads work on the batch before.
  __device__ __forceinline__ Operand multiply(Record<tiles>& record, int tokens) {
    const Operand u = load_operand<true>(record.u[column_tile_]);
    std::array<Operand, tiles> rounded_state;
    unrolled<tiles>([&](int i) { rounded_state[i] = pack<T>(state_[i]); });
    const auto start_reading = [&](Accumulator& c, const std::array<SharedTile, tiles>& rows) {
      begin_batch(rounded_state);
      unrolled<tiles>(
          [&](int i) { start_product<T, Right::transposed>(c, rounded_state[i], rows[i], i > 0); });
      end_batch();
    };
    Accumulator delta;
    start_reading(delta, record.w);
    const float decay = record.from_start[tokens - 1];
#pragma unroll
    for (int i = 0; i < 32 * tiles; ++i) {
      float& x = state_[i / 32][i / 8 % 4][i % 8];
      x = mul_rn(x, decay);
    }
    wait_for_batches(delta);

    Accumulator out;
    start_reading(out, record.q);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      delta[i / 8][i % 8] = arith::sub_rn(unpack<T>(u[i / 8])[i % 8], delta[i / 8][i % 8]);
    }
    Operand rounded_delta = pack<T>(delta);
    scale_tokens(delta, record.to_end, [](float x, float factor) { return mul_rn(x, factor); });
    Operand decayed_delta = pack<T>(delta);
    wait_for_batches(out, decayed_delta, rounded_delta);

    begin_batch(state_);
    unrolled<tiles>([&](int i) {
      start_product<T, Right::as_stored>(state_[i], decayed_delta, record.k[i], true);
    });
    end_batch();
    scale_tokens(out, record.from_start, [scale = params_.plan.scale](float x, float factor) {
      return mul_rn(mul_rn(x, factor), scale);
    });
    begin_batch(rounded_delta, out);
    start_product<T, Right::transposed>(out, rounded_delta, record.scores, true);
    end_batch();
    wait_for_batches(out, state_);
    return pack<T>(out);
  }

  __device__ __forceinline__ void store_piece(T* to, uint4 piece) const {
    if (params_.out_grouped) return __stcs(reinterpret_cast<uint4*>(to), piece);
    const auto values = std::bit_cast<std::array<T, 8>>(piece);
    unrolled<8>([&](int j) { to[j * params_.problem.out.out.strides[3]] = values[j]; });
  }

  const ChunkedParams& params_;
  const HeadWork& work_;
  int column_tile_;
  std::array<Accumulator, tiles> state_;  // transposed: 64 of V by K
};

}  // namespace lastbit::cuda::fla
