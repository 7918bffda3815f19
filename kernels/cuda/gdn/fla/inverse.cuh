// (I + L)^-1 for one chunk, in a warpgroup's registers, with the steps of
// kernels/cpu/gdn/fla/inverse.cpp. Each warp finds its own 16 rows with `mma.sync`.
#pragma once

#include "kernels/arith/fla_steps.hpp"
#include "kernels/cuda/gdn/fla/hopper.cuh"

namespace lastbit::cuda::fla {

/// A factor for each of the two rows that a thread holds of a Square.
using RowFactors = Floats<2>;

template <class Value>
__device__ __forceinline__ Square square_of(const Value& value) {
  return {value(0), value(1), value(2), value(3), value(4), value(5), value(6), value(7)};
}

/// A Square in a high and a low part. `mma.sync` takes its right operand transposed.
template <class Part>
struct Split {
  Part high;
  Part low;
};

/// Of x's rows times `factors`, which the low part takes unrounded.
__device__ __forceinline__ Split<Square> split_tf32(const Square& x, RowFactors factors = {1, 1}) {
  const Square high =
      square_of([&](int e) { return arith::fla::tf32_high(x[e] * factors[e / 2 % 2]); });
  return {high,
          square_of([&](int e) { return arith::fma_rn(x[e], factors[e / 2 % 2], -high[e]); })};
}

__device__ __forceinline__ Split<PackedSquare> split_bf16(const Square& x,
                                                          RowFactors factors = {1, 1}) {
  using T = arith::BFloat16;
  const PackedSquare packed = pack<T>(square_of([&](int e) { return x[e] * factors[e / 2 % 2]; }));
  const Square high = unpack<T>(packed);
  return {
      packed,
      pack<T>(square_of([&](int e) { return arith::fma_rn(x[e], factors[e / 2 % 2], -high[e]); }))};
}

__device__ __forceinline__ PackedSquare transposed(const PackedSquare& x) {
  return {transposed(x[0]), transposed(x[2]), transposed(x[1]), transposed(x[3])};
}

/// The transpose of a Square whose upper right block is zero. FP32 moves as two 16-bit halves.
__device__ __forceinline__ Square transposed(const Square& x) {
  Square result{};
#pragma unroll
  for (int from = 0; from < 8; from += 2) {
    if (from == 4) continue;
    const int to = from == 2 ? 4 : from;
    const std::uint32_t first = arith::bits_of(x[from]);
    const std::uint32_t second = arith::bits_of(x[from + 1]);
    const std::uint32_t lows = transposed(__byte_perm(first, second, 0x5410));
    const std::uint32_t highs = transposed(__byte_perm(first, second, 0x7632));
    result[to] = arith::from_bits(__byte_perm(lows, highs, 0x5410));
    result[to + 1] = arith::from_bits(__byte_perm(lows, highs, 0x7632));
  }
  return result;
}

__device__ __forceinline__ Split<PackedSquare> transposed(const Split<PackedSquare>& x) {
  return {transposed(x.high), transposed(x.low)};
}

/// c += a b^T in BF16.
__device__ __forceinline__ void add_product(Square& c, const PackedSquare& a,
                                            const PackedSquare& b) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
        "{%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[4 * n]), "+f"(c[4 * n + 1]), "+f"(c[4 * n + 2]), "+f"(c[4 * n + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[n]), "r"(b[n + 2]));
  }
}

/// c += a b^T in TF32. An instruction takes two of the four columns that a thread holds: those of
/// one parity, or those of one half.
template <bool even_then_odd>
__device__ __forceinline__ void add_product(Square& c, const Square& a, const Square& b) {
  using arith::bits_of;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int n = i % 2;
    const int first = even_then_odd ? i / 2 : i / 2 * 4;
    const int second = first + (even_then_odd ? 4 : 1);
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
        "{%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[4 * n]), "+f"(c[4 * n + 1]), "+f"(c[4 * n + 2]), "+f"(c[4 * n + 3])
        : "r"(bits_of(a[first])), "r"(bits_of(a[first + 2])), "r"(bits_of(a[second])),
          "r"(bits_of(a[second + 2])), "r"(bits_of(b[first + 2 * n])),
          "r"(bits_of(b[second + 2 * n])));
  }
}

template <bool even_then_odd>
__device__ __forceinline__ Square multiply(const Split<Square>& a, const Split<Square>& b) {
  Square c{};
  add_product<even_then_odd>(c, a.low, b.high);
  add_product<even_then_odd>(c, a.high, b.low);
  add_product<even_then_odd>(c, a.high, b.high);
  return c;
}

template <std::size_t count>
using Splits = std::array<Split<PackedSquare>, count>;

/// The sum of a[i] b[i]^T.
template <std::size_t count>
__device__ __forceinline__ Square multiply(const Splits<count>& a, const Splits<count>& b) {
  Square c{};
  unrolled<count>([&](int i) { add_product(c, a[i].low, b[i].high); });
  unrolled<count>([&](int i) { add_product(c, a[i].high, b[i].low); });
  unrolled<count>([&](int i) { add_product(c, a[i].high, b[i].high); });
  return c;
}

__device__ __forceinline__ Square negated(const Square& x) {
  return square_of([&](int e) { return -x[e]; });
}

/// The inverse of a 16 x 16 block on the diagonal, of which only the strictly lower part is read.
template <bool even_then_odd>
__device__ __forceinline__ Square invert_diagonal(const Square& decayed, RowFactors beta) {
  const Square minus_l =
      square_of([&](int e) { return arith::mul_rn(-decayed[e], beta[e / 2 % 2]); });
  // Up to blocks of 8, everything lies in the upper left or the lower right 8 x 8.
  const auto between = [](int e, int row, int col, int size) {
    return (e < 2 || e >= 6) && row > col && (row ^ col) / size == 1;
  };
  Square m = square_of([&](int e) {
    if (e >= 2 && e < 6) return 0.0F;
    return row_of(e) == col_of(e) ? 1.0F : between(e, row_of(e), col_of(e), 1) ? minus_l[e] : 0.0F;
  });
  const auto join = [&](const Split<Square>& n_transposed) {
    const Square half = multiply<even_then_odd>(split_tf32(m), n_transposed);
    const Square added = multiply<even_then_odd>(split_tf32(half), split_tf32(transposed(m)));
    m = square_of([&](int e) { return arith::add_rn(added[e], m[e]); });
  };
  const Square upper = transposed(minus_l);
#pragma unroll
  for (int size = 2; size <= 4; size *= 2) {
    join(split_tf32(square_of(
        [&](int e) { return between(e, col_of(e), row_of(e), size) ? upper[e] : 0.0F; })));
  }
  const Split<Square> last = split_tf32({0, 0, -decayed[2], -decayed[3]}, beta);
  const auto corner = [](const Square& x) {
    const Square moved = transposed(x);
    return Square{0, 0, 0, 0, moved[4], moved[5]};
  };
  join({corner(last.high), corner(last.low)});
  return m;
}

/// Right operands that one warp hands to another: split, and transposed.
struct InverseScratch {
  struct Slot {
    std::array<uint4, warp_size> high;
    std::array<uint4, warp_size> low;

    __device__ __forceinline__ void put(const Split<PackedSquare>& x) {
      const Split<PackedSquare> t = transposed(x);
      high[lane_index()] = {t.high[0], t.high[1], t.high[2], t.high[3]};
      low[lane_index()] = {t.low[0], t.low[1], t.low[2], t.low[3]};
    }
    [[nodiscard]] __device__ __forceinline__ Split<PackedSquare> get() const {
      const uint4 h = high[lane_index()];
      const uint4 l = low[lane_index()];
      return {{h.x, h.y, h.z, h.w}, {l.x, l.y, l.z, l.w}};
    }
  };

  std::array<Slot, 3> diagonal;            ///< the inverse's first three blocks of 16 x 16
  Slot below_first;                        ///< and the block under the first of them
  std::array<std::array<Slot, 2>, 2> l21;  ///< L's lower left quarter
};

/// The warp's rows of the inverse, rounded to T. Row i of L is row i of `decayed` times beta[i].
/// The whole warpgroup calls this.
template <class T>
__device__ __forceinline__ Operand invert_chunk(const Accumulator& decayed, RowFactors beta,
                                                bool even_then_odd, InverseScratch& scratch) {
  const int warp = uniform_warp_index() % 4;
  const bool lower_half = warp >= 2;
  const bool odd = warp % 2 == 1;
  // The warp's two squares of the 32 x 32 block on the diagonal.
  const Square left = lower_half ? decayed[2] : decayed[0];
  const Square right = lower_half ? decayed[3] : decayed[1];
  const Square own = odd ? right : left;
  const Square m =
      even_then_odd ? invert_diagonal<true>(own, beta) : invert_diagonal<false>(own, beta);
  const Split<PackedSquare> m_split = split_bf16(m);
  if (warp < 3) scratch.diagonal[warp].put(m_split);
  if (lower_half) {
    unrolled<2>([&](int j) { scratch.l21[warp - 2][j].put(split_bf16(decayed[j], beta)); });
  }
  sync_warpgroup();

  Splits<2> rows{m_split};  // of that block's inverse
  std::array<PackedSquare, 2> rounded{pack<T>(m)};
  if (odd) {
    const Square half = multiply<1>({split_bf16(left, beta)}, {scratch.diagonal[warp - 1].get()});
    const Square below = negated(multiply<1>({m_split}, {transposed(split_bf16(half))}));
    rows = {split_bf16(below), m_split};
    rounded = {pack<T>(below), pack<T>(m)};
    if (!lower_half) scratch.below_first.put(rows[0]);
  }
  sync_warpgroup();
  if (!lower_half) return {rounded[0], rounded[1]};

  Splits<2> half;
  unrolled<2>([&](int j) {
    half[j] = split_bf16(multiply<2>(rows, {scratch.l21[0][j].get(), scratch.l21[1][j].get()}));
  });
  const Square first = multiply<2>(half, {scratch.diagonal[0].get(), scratch.below_first.get()});
  const Square second = multiply<1>({half[1]}, {scratch.diagonal[1].get()});
  return {pack<T>(negated(first)), pack<T>(negated(second)), rounded[0], rounded[1]};
}

}  // namespace lastbit::cuda::fla
