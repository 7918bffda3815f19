// FLA's chunked rule as two kernels, whose result kernels/cpu/gdn/fla/chunked.cpp defines.
// `prepare` does all that is independent of the state, for every chunk at once, and leaves a record
// for each chunk of each head. `scan` then carries the state through the records in order.
#pragma once

#include "kernels/cuda/gdn/fla/fla.hpp"
#include "kernels/cuda/gdn/fla/hopper.cuh"
#include "kernels/cuda/gdn/segments.cuh"

namespace lastbit::cuda::fla {

using arith::fla::chunk;
static_assert(chunk == tile_size);

/// One chunk of one head whose size is `tiles` tiles. It has the same layout in global and in
/// shared memory, so bulk copies move it. Every row of a tile is a token.
template <int tiles>
struct Record {
  Floats<chunk> gamma;
  Floats<chunk> beta;
  Floats<chunk> from_start;  ///< 2^gamma
  Floats<chunk> to_end;      ///< 2^(gamma_last - gamma)
  std::array<SharedTile, tiles> q;
  std::array<SharedTile, tiles> k;
  std::array<SharedTile, tiles> w;
  SharedTile scores;
  std::array<SharedTile, tiles> u;
};
static_assert(sizeof(Record<2>) == 73 * 1024, "a multiprocessor holds three");

struct ChunkedParams {
  GdnProblem problem;
  arith::fla::Plan plan;
  Segment segment;
  void* records;   ///< [segment's chunks][Hv]
  View carry;      ///< [slots, Hv, K, V]: states between segments
  bool q_grouped;  ///< whether a view's rows move in pieces of 16 bytes
  bool k_grouped;
  bool v_grouped;
  bool out_grouped;
};

/// Calls `visit(T{}, tiles)` with the inputs' type, and the head size in tiles as a constant.
template <class Visit>
void with_shape(const GdnProblem& problem, const Visit& visit) {
  const auto with_size = [&](auto type) {
    if (problem.sizes.key_size == tile_size) return visit(type, std::integral_constant<int, 1>{});
    visit(type, std::integral_constant<int, 2>{});
  };
  if (problem.in.q.dtype == DType::float16) return with_size(arith::Float16{});
  with_size(arith::BFloat16{});
}

void launch_prepare(const Launcher& launcher, const ChunkedParams& params);
void launch_scan(const Launcher& launcher, const ChunkedParams& params);

}  // namespace lastbit::cuda::fla
