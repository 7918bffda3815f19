// Which orders a sequence gets. torch picks its launches from the shape of the whole tensor, so
// eager's bits for a row depend on how many rows ride with it. The choice is made for each
// sequence, on the device too, because packed lengths live there.
#pragma once

#include <algorithm>

#include "kernels/arith/products.hpp"
#include "support/problems/gdn.hpp"

namespace lastbit::arith {

inline constexpr float l2norm_epsilon = 1e-6F;

/// The count of rows or matrices whose orders a batch-invariant profile gives to every call.
inline constexpr Index mid_sized_batch = 1024;

LASTBIT_HD int ceil_log2(Index n) {
  if (n <= 1) return 0;
  return 64 - LASTBIT_DEVICE_OR_HOST(__clzll(n - 1),
                                     std::countl_zero(static_cast<std::uint64_t>(n - 1)));
}

LASTBIT_HD int floor_power_of_two(Index n, int cap) {
  return n >= cap ? cap : 1 << (ceil_log2(std::max<Index>(n, 1) + 1) - 1);
}

/// A sum over the last axis of `rows` rows. A block has 512 threads: a warp for each row, or more
/// when there are fewer than 16 rows. Rows of 128 and more are read 16 bytes at a time.
LASTBIT_HD SumOrder row_sum_order(Index size, Index rows, DType dtype) {
  const int load_width = size >= 128 ? 16 / static_cast<int>(size_of(dtype)) : 1;
  return {floor_power_of_two(size / load_width, rows < 16 ? 64 : 32), load_width};
}

/// A cumsum over the last axis of `rows` rows. A block of 512 threads takes the tensor's own aspect
/// ratio, within limits; for very many rows torch's unsigned exponent wraps around to the widest.
LASTBIT_HD int scan_width(Index size, Index rows) {
  const int twice_log_threads = 9 + ceil_log2(size) - ceil_log2(rows);
  return 2 << (twice_log_threads < 0 ? 9 : std::min(std::max(twice_log_threads / 2, 4), 9));
}

LASTBIT_HD SolveOrder solve_order(Index matrices) {
  return matrices <= 8 ? SolveOrder::dot : SolveOrder::blocked;
}

struct SequenceOrders {
  SumOrder norm;
  int scan_width;
  SolveOrder solve;
};

/// The arithmetic of one GDN call.
struct GdnPlan {
  int chunk = 64;
  float scale = 1;
  bool norm_in_input_dtype = false;  ///< l2norm rounds each step to q's and k's dtype
  bool inverse_by_rows = false;      ///< U and W come from an explicit inverse, not from solves
  bool invariant = false;            ///< every sequence gets the orders of a mid-sized batch
  ProductChoices products{};

  [[nodiscard]] LASTBIT_HD SequenceOrders orders(const GdnSizes& sizes, Index length,
                                                 DType input = DType::float32) const {
    const Index heads = sizes.batch * sizes.value_heads;  // HF expands the key heads first
    const Index rows = invariant ? mid_sized_batch : heads * length;
    const Index matrices = invariant ? mid_sized_batch : heads * ceil_div(length, chunk);
    return {row_sum_order(sizes.key_size, rows, norm_in_input_dtype ? input : DType::float32),
            scan_width(chunk, matrices), solve_order(matrices)};
  }
};

}  // namespace lastbit::arith
