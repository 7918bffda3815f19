// A block of `prepare`: the chunk that it works on, and its shared memory.
#pragma once

#include "kernels/cuda/common/substitution.cuh"
#include "kernels/cuda/gdn/prefill/pages.cuh"
#include "kernels/cuda/gdn/prefill/prefill.cuh"

namespace lastbit::cuda {

/// Where a record's chunk lies in the inputs.
struct Chunk {
  unsigned number = 0;  ///< of the record in the segment
  unsigned head = 0;
  int tokens = 0;  ///< none past the segment's end
  Index row = 0;
  Index start = 0;
  Index sequence_length = 0;

  /// The first that needs a record among `number`, `number` + the grid's size, and so on.
  __device__ __forceinline__ static Chunk find(const ChunkedParams& params, unsigned number) {
    const GdnProblem& problem = params.problem;
    const auto heads = static_cast<unsigned>(problem.sizes.value_heads);
#pragma unroll 1
    for (; number < params.record_count(); number += gridDim.x) {
      const Index n = params.segment.sequence_of(number / heads);
      if (n < 0 || !has_slot(problem, n)) continue;
      const Span span = params.segment.span(n);
      const Sequence sequence = problem.sequence(n);
      const Index done =
          (span.first_chunk + number / heads - span.first_record) * params.plan.chunk;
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

/// A token's place among tokens that lie in spread quads.
constexpr int spread(int token) { return token % quads * 4 + token / quads; }

using TokenFactors = Floats<chunk_rows>;  ///< in spread quads

/// What a token's rows are multiplied by: l2norm's factors, beta, exp(gamma), and
/// exp(gamma_last - gamma).
enum Factor : std::uint8_t { q_norm, k_norm, beta, from_start, to_end, factor_count };

/// 16 columns of an operand, one after the other, in spread quads. A thread fills 4 columns of one
/// quad, and the padding keeps those threads in different banks.
struct Strip {
  static constexpr int cols = 16;
  static constexpr int at(int col) { return col * chunk_rows + col / 4 * 8; }

  /// One column more, for the load that runs ahead of the last.
  Floats<(cols + 1) * (chunk_rows + 2) + 2> floats;
};

/// Pages for k follow, and then those for q, which v takes over.
struct alignas(16) PrepareShared {
  struct Operands {
    Strip q;
    Strip k;
    Strip beta_k;
  };
  union {
    Operands operands;
    SharedSquare<chunk_rows> l_transposed;
  };
  std::array<TokenFactors, factor_count> factors;
  TokenFactors gamma;
};

}  // namespace lastbit::cuda
