// A block of `prepare`: the chunk that it works on, and its shared memory.
#pragma once

#include "kernels/cuda/common/substitution.cuh"
#include "kernels/cuda/gdn/prefill/input_tile.cuh"
#include "kernels/cuda/gdn/prefill/prefill.cuh"

namespace lastbit::cuda {

/// Where the tokens of one record lie in the inputs.
struct Chunk {
  unsigned number = 0;  ///< of the record in the segment
  unsigned head = 0;
  int tokens = 0;  ///< none past the segment's end
  Index row = 0;
  Index start = 0;
  Index sequence_length = 0;

  /// Record `number`, or the next of this block's records that is needed. A block's records are a
  /// grid's size apart, and a padding sequence needs none. With `lone`, only a lone record is
  /// needed.
  template <bool lone>
  __device__ __forceinline__ static Chunk find(const ChunkedParams& params, unsigned number) {
    const GdnProblem& problem = params.problem;
    const auto heads = static_cast<unsigned>(problem.sizes.value_heads);
#pragma unroll 1
    for (; number < params.record_count(); number += gridDim.x) {
      const unsigned chunk = number / heads;  // counted within the segment
      const Index n = params.segment.sequence_of(chunk);
      if (n < 0 || !has_slot(problem, n)) continue;
      const Span span = params.segment.span(n);
      const Sequence sequence = problem.sequence(n);
      const Index done = (span.first_chunk + chunk - span.first_record) * params.plan.chunk;
      const Index batch_head = params.problem.batch_head(sequence.row, number % heads);
      if (lone &&
          !params.plan.products.is_lone_chunk(batch_head, done / chunk_rows, sequence.length)) {
        continue;
      }
      const auto tokens =
          static_cast<int>(std::min<Index>(params.plan.chunk, sequence.length - done));
      return {number, number % heads, tokens, sequence.row, sequence.start + done, sequence.length};
    }
    return {};
  }

  [[nodiscard]] __device__ ChunkRows rows(const View& view, unsigned of_head) const {
    return {view, view.offset(row, start, of_head), tokens};
  }
};

/// Where a token lies in a column that is stored as strided fragments:
///
///     | 0 16 32 48 | 1 17 33 49 | ... | 15 31 47 63 |
constexpr int strided_position(int token) {
  return token % fragments * fragment_rows + token / fragments;
}
static_assert(strided_position(16) == 1 && strided_position(1) == 4 && strided_position(63) == 63);

/// One value for each token, at its `strided_position`.
using TokenValues = Floats<chunk_rows>;

/// What a token's rows are multiplied by: l2norm's two factors, beta, exp(gamma), and
/// exp(gamma_last - gamma).
enum Factor : std::uint8_t { q_norm, k_norm, beta, from_start, to_end, factor_count };

/// 16 columns of q, k or beta k in FP32, as the products of scores read them: column by column,
/// each as `TokenValues`. Four neighbouring threads write the same tokens of columns that are 4
/// apart, and the padding puts them in different banks.
///
///     | columns 0-3 | 8 unused | columns 4-7 | 8 unused | ... | one more column |
///
/// The last column is there for the load that runs ahead of the products, and is never used.
struct ColumnTile {
  static constexpr int cols = 16;
  static constexpr int offset(int col) { return col * chunk_rows + col / 4 * 8; }

  Floats<(cols + 1) * chunk_rows + cols / 4 * 8> floats;
};
static_assert(sizeof(ColumnTile) >=
              sizeof(float) * (ColumnTile::offset(ColumnTile::cols) + chunk_rows));
static_assert(sizeof(ColumnTile) % 16 == 0);

/// The start of a block's shared memory. The input tiles follow it:
///
///     | operands, then L | factors | gamma | tiles of k | tiles of q, then of v |
struct alignas(16) PrepareShared {
  struct Operands {
    ColumnTile q;
    ColumnTile k;
    ColumnTile beta_k;
  };
  union {
    Operands operands;
    SharedSquare<chunk_rows> l_transposed;
  };
  std::array<TokenValues, factor_count> factors;
  TokenValues gamma;
};
static_assert(4 * (sizeof(PrepareShared) + 2 * sizeof(InputTile<arith::BFloat16>) + 1024) <=
                  228 * 1024,
              "a Hopper multiprocessor holds four blocks with BF16 heads of 128");

}  // namespace lastbit::cuda
