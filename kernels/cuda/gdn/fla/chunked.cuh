// FLA's chunked rule, whose result kernels/cpu/gdn/fla/chunked.cpp defines. For each chunk of each
// head, a *record* is built of all that is independent of the state (record_builder.cuh). The state
// is then taken through the records in order (state_columns.cuh).
//
// With many heads, one kernel does both (fused.cu). With few, that would leave most of the GPU
// idle, so prepare.cu builds all records at once, and passes them to scan.cu through memory. A
// long call has several segments, and each is prepared while the one before it is scanned:
//
//     prepare 0 | prepare 1 | prepare 2 |
//               | scan 0    | scan 1    | scan 2
#pragma once

#include "kernels/cuda/common/compact.cuh"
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
static_assert(sizeof(Record<2>) == 73 * 1024);

/// How many records a multiprocessor has room for.
inline constexpr int stages = 3;

__device__ __forceinline__ int tokens_of_chunk(const Sequence& sequence, Index number) {
  return static_cast<int>(std::min<Index>(sequence.length - number * chunk, Index{chunk}));
}

struct ChunkedParams {
  GdnProblem problem;
  arith::fla::Plan plan;
  Divisor heads;
  Divisor heads_per_key;
  Segment segment;
  void* records{};  ///< [segment's chunks][Hv]
  View carry;       ///< [slots, Hv, K, V]: states between segments
  bool q_grouped;   ///< whether a view's rows move in pieces of 16 bytes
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

void launch_fused(const Launcher& launcher, const ChunkedParams& params);
/// With `beside_scan`, it runs beside the scan that was launched just before, and ends after it.
void launch_prepare(const Launcher& launcher, const ChunkedParams& params, bool beside_scan);
void launch_scan(const Launcher& launcher, const ChunkedParams& params);

}  // namespace lastbit::cuda::fla
