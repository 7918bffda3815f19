// The chunked rule on a GPU. kernels/cpu/gdn/chunked.cpp has its equations, and defines its result.
// It runs as two kernels:
//
//     q, k, v, g, beta  --prepare-->  records  --scan-->  output, final state
//
// `prepare` does all that is independent of the state, for every chunk at once, and leaves a
// *record* for each chunk of each head (record.cuh). `scan` then carries the state through the
// records in order. A long call is cut into *segments* that reuse one scratch area, so that memory
// does not grow with the length.
//
// Tensor cores cannot give eager's bits, so both kernels are bound by FP32 multiply-adds.
#pragma once

#include "kernels/arith/plan.hpp"
#include "kernels/cuda/gdn/prefill/record.cuh"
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

struct ChunkedParams {
  GdnProblem problem;
  arith::GdnPlan plan;
  Record record;
  Index chunk_floats;  ///< of the records of all heads
  Segment segment;
  float* records;  ///< [segment's chunks][Hv][record]
  float* carry;    ///< [slots][Hv][key_cols][value_cols]: states between segments
  unsigned heads_per_key;
  // Which arrays can be moved by wide loads and stores: see `moves_in_groups`.
  bool keys_grouped;  ///< both q and k
  bool values_grouped;
  bool out_grouped;
  bool states_grouped;

  [[nodiscard]] constexpr Index record_count() const {
    return segment.records() * problem.sizes.value_heads;
  }
  [[nodiscard]] constexpr float* record_at(Index number) const {
    return records + number * record.floats();
  }
};

/// The most columns of a state that one block of `scan` takes.
inline constexpr int widest_scan = 128;

void launch_prepare(const Launcher& launcher, const ChunkedParams& params);
void launch_scan(const Launcher& launcher, const ChunkedParams& params);

}  // namespace lastbit::cuda
