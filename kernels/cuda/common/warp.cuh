// Sums and scans across one warp, in the orders that torch adds in. Each gives the bits of the
// function of kernels/arith/orders.hpp that it names, which is the definition.
//
// All 32 lanes must make each call together, and blocks must be one-dimensional.
#pragma once

#include "kernels/arith/orders.hpp"
#include "kernels/cuda/common/vectors.cuh"

namespace lastbit::cuda {

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / warp_size); }

/// `warp_index`, in a form that the compiler knows to be the same in all lanes. After a branch on
/// this, it need not check before each shuffle that the warp is still together.
__device__ __forceinline__ int uniform_warp_index() {
  return __shfl_sync(all_lanes, warp_index(), 0);
}

/// Folds the values of each aligned group of `width` lanes: adds the upper half of the group to its
/// lower half until one value is left. Every lane of the group gets the result, since a + b and
/// b + a have the same bits.
template <int width = warp_size>
__device__ __forceinline__ float warp_fold(float x) {
  static_assert(width <= warp_size && (width & (width - 1)) == 0);
#pragma unroll
  for (int half = width / 2; half > 0; half /= 2) {
    x = arith::add_rn(x, __shfl_xor_sync(all_lanes, x, half));
  }
  return x;
}

/// `arith::ordered_sum` of term(0) to term(count - 1), for any order. Every lane gets the result.
/// A lane may be asked for any term, so the terms are best kept in shared memory.
template <class Term>
__device__ __forceinline__ float warp_sum(arith::SumOrder order, int count, const Term& term) {
  static_assert(arith::SumOrder::max_threads == 2 * warp_size);
  // Lane i stands for torch's threads i and i + 32. A lane that stands for none brings +0, which
  // changes nothing: a chain starts from +0, and so is never -0.
  float sum = 0;
  for (int thread = lane_index(); thread < order.threads; thread += warp_size) {
    sum = arith::add_rn(sum, arith::thread_sum<float>(order, thread, count, term));
  }
  return warp_fold(sum);
}

/// `warp_sum` in `arith::order_of_128`, from registers: lane i holds terms 4i to 4i + 3.
__device__ __forceinline__ float warp_sum_of_128(const Floats<4>& terms) {
  float sum = 0;
#pragma unroll
  for (const float term : terms) sum = arith::add_rn(sum, term);
  return warp_fold(sum);
}

/// Sklansky's inclusive scan of one value in each lane, with `carry` added to the first.
__device__ __forceinline__ float warp_scan(float x, float carry) {
  const int lane = lane_index();
  if (lane == 0) x = arith::add_rn(x, carry);
#pragma unroll
  for (int half = 1; half < warp_size; half *= 2) {
    // In each group of 2 half lanes, the upper half takes the last value of the lower half.
    const float lower = __shfl_sync(all_lanes, x, (lane & -half) - 1);
    if ((lane & half) != 0) x = arith::add_rn(x, lower);
  }
  return x;
}

/// `arith::ordered_scan` of 64 values, with a `width` of 32 or more. Lane i holds values i and
/// i + 32, and gets those two sums.
__device__ __forceinline__ Floats<2> warp_scan_of_64(const Floats<2>& x, int width) {
  const float low = warp_scan(x[0], 0.0F);
  const float middle = __shfl_sync(all_lanes, low, warp_size - 1);
  if (width <= warp_size) return {low, warp_scan(x[1], middle)};
  // One scan of 64 adds the first half's total last. A carry of -0 changes no value.
  return {low, arith::add_rn(warp_scan(x[1], -0.0F), middle)};
}

}  // namespace lastbit::cuda
