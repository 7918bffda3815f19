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
#include "kernels/cuda/gdn/segments.cuh"

namespace lastbit::cuda {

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
