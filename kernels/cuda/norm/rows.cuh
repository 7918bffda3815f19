// What the norms' kernels share. Each has two forms.
//
// The general form gives a row to a warp, and takes any dtypes, strides and order of the sum.
//
// The fast form takes 16-bit rows of 128 or 256 elements. It gives a row to half a warp, whose
// lanes each hold 8 adjacent elements, 16 bytes, of every 128:
//
//     lane           0      1           15      0           15
//     elements     0..7   8..15  ...  120..127  128..135 ... 248..255
//     vector       <------------ 0 ----------->  <-------- 1 -------->
#pragma once

#include <climits>

#include "kernels/arith/norm_step.hpp"
#include "kernels/cuda/common/compact.cuh"
#include "kernels/cuda/common/warp.cuh"

namespace lastbit::cuda::norm {

inline constexpr int block_threads = 256;

/// The general form's row, which is past the last in the warps that have none.
__device__ __forceinline__ Index row_of_warp() {
  return Index{blockIdx.x} * (block_threads / warp_size) + warp_index();
}

inline Index blocks_of_warps(Index rows) { return ceil_div(rows, block_threads / warp_size); }

/// `NormPlan::factor` of the row that starts at `start`, for the whole warp.
__device__ __forceinline__ float row_factor(const arith::NormPlan& plan, const View& x,
                                            Index start) {
  return plan.factor(warp_sum(plan.order, static_cast<int>(x.shape[3]), [&](int i) {
    const float value = arith::load(x, start + i * x.strides[3]);
    return arith::mul_rn(value, value);
  }));
}

inline constexpr int row_lanes = 16;
inline constexpr int vector_size = 8;
inline constexpr int vector_span = row_lanes * vector_size;
static_assert(vector_span == arith::order_of_128.threads * arith::order_of_128.load_width,
              "a lane stands for two of torch's threads, in every vector");

template <class T, int vectors>
using RowPart = std::array<Packed<T, vector_size>, vectors>;

/// Whether the fast form can take the rows of x, and write them to `out`.
inline bool has_fast_rows(const View& x, const View& out, const arith::NormPlan& plan) {
  const bool torch_warp = plan.order.threads == arith::order_of_128.threads &&
                          plan.order.load_width == arith::order_of_128.load_width;
  return size_of(x.dtype) == 2 && (x.shape[3] == vector_span || x.shape[3] == 2 * vector_span) &&
         torch_warp && row_count(x) < INT_MAX && moves_in_groups(x, vector_size) &&
         moves_in_groups(out, vector_size);
}

/// Calls `visit` with x's storage type and the number of vectors in a lane, as constants.
template <class Visit>
void with_fast_shape(const View& x, const Visit& visit) {
  const auto with_vectors = [&](auto type) {
    if (x.shape[3] == vector_span) return visit(type, std::integral_constant<int, 1>{});
    return visit(type, std::integral_constant<int, 2>{});
  };
  if (x.dtype == DType::bfloat16) return with_vectors(arith::BFloat16{});
  return with_vectors(arith::Float16{});
}

/// A row's indices along the three leading axes.
struct RowPlace {
  unsigned outer;
  unsigned middle;
  unsigned inner;

  /// Where this lane's first vector of the row lies.
  template <class T>
  [[nodiscard]] __device__ T* in(const View& view) const {
    return elements<T>(view) + view.offset(outer, middle, inner) + first_column();
  }

  __device__ static int first_column() {
    return static_cast<int>(threadIdx.x % row_lanes) * vector_size;
  }
};

/// Finds the rows of an array by their numbers, with no division.
struct RowFinder {
  Divisor middle{1};
  Divisor inner{1};

  static RowFinder of(const View& x) {
    return {Divisor(std::max<Index>(x.shape[1], 1)), Divisor(std::max<Index>(x.shape[2], 1))};
  }

  [[nodiscard]] __device__ RowPlace place(unsigned row) const {
    const unsigned rest = inner.quotient(row);
    return {middle.quotient(rest), middle.remainder(rest), inner.remainder(row)};
  }
};

template <int vectors, class T>
__device__ __forceinline__ RowPart<T, vectors> load_part(const T* from) {
  RowPart<T, vectors> part;
#pragma unroll
  for (int v = 0; v < vectors; ++v) part[v] = Packed<T, vector_size>::at(from + v * vector_span);
  return part;
}

/// This lane's weights.
template <int vectors>
__device__ __forceinline__ Tile<vectors, vector_size> load_weights(const View& weight) {
  Tile<vectors, vector_size> weights;
#pragma unroll
  for (int v = 0; v < vectors; ++v) {
    weights[v] = load_floats<vector_size>(weight, v * vector_span + RowPlace::first_column());
  }
  return weights;
}

/// `NormPlan::factor` of a row. Both halves of the warp must call it together.
template <class T, int vectors>
__device__ __forceinline__ float fast_row_factor(const arith::NormPlan& plan,
                                                 const RowPart<T, vectors>& part) {
  // Each of torch's threads has 4 accumulators, one for each element of its 16-byte loads.
  Floats<vector_size> accumulators;
#pragma unroll
  for (int v = 0; v < vectors; ++v) {
    const Floats<vector_size> x = part[v].floats();
#pragma unroll
    for (int i = 0; i < vector_size; ++i) {
      const float square = arith::mul_rn(x[i], x[i]);
      accumulators[i] = v == 0 ? square : arith::add_rn(accumulators[i], square);
    }
  }
  // A lane holds torch's threads 2 lane and 2 lane + 1. The fold joins such neighbours last.
  Floats<2> threads{accumulators[0], accumulators[4]};
#pragma unroll
  for (int i = 1; i < 4; ++i) {
    threads = {arith::add_rn(threads[0], accumulators[i]),
               arith::add_rn(threads[1], accumulators[4 + i])};
  }
  return plan.factor(
      arith::add_rn(warp_fold<row_lanes>(threads[0]), warp_fold<row_lanes>(threads[1])));
}

/// The weighted norm of a row. Both halves of the warp must call it together.
template <class T, int vectors>
__device__ __forceinline__ Tile<vectors, vector_size> normalise(
    const arith::NormPlan& plan, const RowPart<T, vectors>& part,
    const Tile<vectors, vector_size>& weights) {
  const float factor = fast_row_factor<T, vectors>(plan, part);
  Tile<vectors, vector_size> x;
#pragma unroll
  for (int v = 0; v < vectors; ++v) {
    x[v] = part[v].floats();
#pragma unroll
    for (int i = 0; i < vector_size; ++i)
      x[v][i] = plan.weighted<T>(x[v][i], factor, weights[v][i]);
  }
  return x;
}

inline constexpr int fast_threads = 128;
/// How many rows a block of the fast form works on at a time.
inline constexpr int rows_together = fast_threads / row_lanes;

/// This half warp's row in group number `group` of `rows_together`.
__device__ __forceinline__ unsigned fast_row(unsigned group) {
  return group * rows_together + threadIdx.x / row_lanes;
}

}  // namespace lastbit::cuda::norm
