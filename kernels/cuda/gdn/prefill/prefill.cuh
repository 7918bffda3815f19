// The chunked rule runs as two kernels, which kernels/cpu/gdn/chunked.cpp defines the result of.
// `prepare` does all that is independent of the state, for every chunk at once, and leaves a record
// for each chunk of each head. `scan` then carries the state through the records in order. Work is
// cut into segments that reuse one scratch area, so memory does not grow with the length.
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
  Index carry_in = 0;      ///< the carry slots that it comes from and goes to, unless it starts or
  Index carry_out = 0;     ///< ends here
};

/// A batch's segment is a rectangle of sequences by chunks. A packed one is a range of all the
/// sequences' chunks laid end to end, so that only one sequence crosses into the next.
struct Segment {
  Index first_sequence = 0;
  Index sequences = 0;
  Index first_chunk = 0;
  Index chunks = 0;
  const Index* chunk_starts = nullptr;  ///< null unless packed
  Index parity = 0;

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
    Index low = 0;
    for (Index high = sequences; high - low > 1;) {
      const Index middle = (low + high) / 2;
      (chunk_starts[middle] <= first_chunk + record ? low : high) = middle;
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
  bool keys_grouped;  ///< whether q and k, v, the output and the states move in groups
  bool values_grouped;
  bool out_grouped;
  bool states_grouped;

  [[nodiscard]] constexpr Index record_count() const {
    return segment.records() * problem.sizes.value_heads;
  }
  [[nodiscard]] constexpr float* record_of(Index chunk, Index head) const {
    return records + chunk * chunk_floats + head * record.floats();
  }
};

/// The most columns of a state that one block of `scan` takes.
inline constexpr int widest_scan = 128;

void launch_prepare(const Launcher& launcher, const ChunkedParams& params);
void launch_scan(const Launcher& launcher, const ChunkedParams& params);

}  // namespace lastbit::cuda
