// The chunked rule's `prepare` kernel leaves a record for each chunk of each head, which its `scan`
// kernel reads. A long call is cut into *segments* whose records reuse one scratch area.
#pragma once

#include "kernels/cuda/gdn/sequences.cuh"

namespace lastbit::cuda {

/// One sequence's part of a segment.
struct Span {
  Index first_chunk = 0;  ///< counted within the sequence
  Index chunks = 0;
  Index first_record = 0;  ///< counted within the segment, in units of Hv records
  Index carry_in = 0;      ///< the carry slot that its state comes from, unless it starts here
  Index carry_out = 0;     ///< the carry slot that its state goes to, unless it ends here
};

/// The chunks that one launch of each kernel works on. In a batch, a segment is a rectangle of
/// sequences by chunks, and each of its sequences has a carry slot:
///
///     sequence 0   | segment 0 | segment 1 |
///     sequence 1   | segment 0 | segment 1 |
///     sequence 2   | segment 2 | segment 3 |
///
/// Packed sequences' chunks are laid end to end, and a segment is a range of them. Only one
/// sequence then crosses into the next segment, so two carry slots take turns:
///
///     | sequence 0 | sequence 1     | sequence 2 |
///     | segment 0          | segment 1           |
struct Segment {
  Index first_sequence = 0;
  Index sequences = 0;
  Index first_chunk = 0;
  Index chunks = 0;
  const Index* chunk_starts = nullptr;  ///< null unless packed
  Index parity = 0;                     ///< which of a packed call's two carry slots comes in

  /// How many records each head has.
  [[nodiscard]] constexpr Index records() const {
    return chunk_starts == nullptr ? sequences * chunks : chunks;
  }

  [[nodiscard]] __device__ Span span(Index n) const {
    const Index place = n - first_sequence;
    if (chunk_starts == nullptr) return {first_chunk, chunks, place * chunks, place, place};
    const Index begin = std::max(chunk_starts[n], first_chunk);
    const Index end = std::min(chunk_starts[n + 1], first_chunk + chunks);
    return {begin - chunk_starts[n], std::max<Index>(end - begin, 0), begin - first_chunk, parity,
            1 - parity};
  }

  /// The sequence that a record belongs to, or -1 for one past the last packed chunk.
  [[nodiscard]] __device__ Index sequence_of(Index record) const {
    if (chunk_starts == nullptr) return first_sequence + record / chunks;
    if (first_chunk + record >= chunk_starts[sequences]) return -1;
    // A binary search for the last sequence that starts at or before the chunk.
    Index low = 0;
    Index high = sequences;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      if (chunk_starts[middle] <= first_chunk + record) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

/// The size of the even pieces, `most` at most, that `count` splits into.
constexpr Index even_piece(Index count, Index most) {
  return count == 0 ? 1 : ceil_div(count, ceil_div(count, std::max<Index>(most, 1)));
}

/// How a call is cut into segments.
struct Cut {
  Index chunks;          ///< of a sequence, or of all packed sequences together
  Index sequences_each;  ///< in a segment, at most
  Index chunks_each;
  Index records;  ///< of each head, in a segment
  Index carry_slots;

  /// Calls `launch` with each segment in turn. With no tokens, one empty segment still turns
  /// initial states into final ones.
  template <class Launch>
  void for_each_segment(Index sequences, const Index* chunk_starts, const Launch& launch) const {
    for (Index n = 0; n < sequences; n += sequences_each) {
      for (Index c = 0; c < std::max<Index>(chunks, 1); c += chunks_each) {
        launch(Segment{n, std::min(sequences_each, sequences - n), c,
                       std::min(chunks_each, chunks - c), chunk_starts, c / chunks_each % 2});
      }
    }
  }
};

/// A segment holds `most_records` of each head at most. `scan`'s widest block takes `scan_cols`
/// columns of a state.
inline Cut cut_work(const GdnProblem& problem, int chunk, Index most_records, int scan_cols) {
  const GdnSizes& sizes = problem.sizes;
  if (problem.in.cu_seqlens.given()) {
    // The lengths are on the GPU; each sequence can add at most one partial chunk.
    const Index chunks = std::min(sizes.tokens, sizes.tokens / chunk + sizes.sequences);
    const Index each = even_piece(chunks, most_records);
    return {chunks, sizes.sequences, each, each, each < chunks ? 2 : 0};
  }
  // Moving a state between segments costs time, so a segment cuts its sequences short only to hold
  // enough of them for `scan`'s widest blocks to fill the GPU.
  const Index chunks = ceil_div(sizes.tokens, chunk);
  const Index filling = multiprocessor_count(problem.in.q.device) /
                        (sizes.value_heads * ceil_div(sizes.value_size, scan_cols));
  const Index wanted = std::max(filling, most_records / std::max<Index>(chunks, 1));
  const Index sequences = std::max<Index>(std::min({wanted, sizes.sequences, most_records}), 1);
  const Index each = even_piece(chunks, most_records / sequences);
  return {chunks, sequences, each, sequences * each, each < chunks ? sequences : 0};
}

}  // namespace lastbit::cuda
