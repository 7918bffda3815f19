// Loads and stores of several adjacent elements at once, in global or shared memory.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "kernels/arith/formats.hpp"
#include "kernels/cuda/common/runtime.cuh"

namespace lastbit::cuda {

template <int count>
using Floats = std::array<float, count>;

template <int rows, int cols>
using Tile = std::array<Floats<cols>, rows>;

/// Calls `step(i)` for i from 0 to count - 1, as constants. Triangular loops need it: under
/// `#pragma unroll` nvcc leaves their arrays in local memory.
template <int count, class Step>
__device__ __forceinline__ void unrolled(const Step& step) {
  [&]<int... i>(std::integer_sequence<int, i...>) {
    (step(std::integral_constant<int, i>{}), ...);
  }(std::make_integer_sequence<int, count>{});
}

/// `unrolled`, until a step returns false.
template <int count, class Step>
__device__ __forceinline__ void unrolled_while(const Step& step) {
  [&]<int... i>(std::integer_sequence<int, i...>) {
    static_cast<void>((step(std::integral_constant<int, i>{}) && ...));
  }(std::make_integer_sequence<int, count>{});
}

/// The row and column of a tile's element number `step`, with every other row taken backwards. In
/// this order each multiply-add shares an operand with the one before, and so reads only two
/// registers, which is all that the register file delivers in a cycle.
constexpr std::array<int, 2> serpentine(int step, int cols) {
  const int row = step / cols;
  return {row, row % 2 == 0 ? step % cols : cols - 1 - step % cols};
}

/// `count` elements as they lie in memory. Moving one takes the widest instructions that fit, so
/// its address must be a multiple of its size, or of 16 bytes if that is less.
template <class T, int count>
struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Packed {
  static constexpr bool in_pairs = sizeof(T) == 2 && count > 1;
  std::conditional_t<in_pairs, std::uint32_t, T> words[in_pairs ? count / 2 : count];

  __device__ static Packed at(const T* from) { return *reinterpret_cast<const Packed*>(from); }

  __device__ void put(T* to) const { *reinterpret_cast<Packed*>(to) = *this; }

  __device__ static Packed of(const Floats<count>& x) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < count; i += in_pairs ? 2 : 1) {
      if constexpr (in_pairs) {
        packed.words[i / 2] = arith::narrow_pair<T>(x[i], x[i + 1]);
      } else {
        packed.words[i] = arith::narrow<T>(x[i]);
      }
    }
    return packed;
  }

  [[nodiscard]] __device__ Floats<count> floats() const {
    Floats<count> x;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (in_pairs) {
        x[i] = arith::widen(T{static_cast<std::uint16_t>(words[i / 2] >> (i % 2 * 16))});
      } else {
        x[i] = arith::widen(words[i]);
      }
    }
    return x;
  }
};

template <int count, class T>
__device__ __forceinline__ Floats<count> load_floats(const T* from) {
  return Packed<T, count>::at(from).floats();
}

template <class T, std::size_t count>
__device__ __forceinline__ void store_floats(T* to, const std::array<float, count>& x) {
  Packed<T, count>::of(x).put(to);
}

template <int count>
__device__ __forceinline__ Floats<count> load_floats(const View& view, Index offset) {
  return arith::with_float_type(
      view.dtype, [&]<class T>(T) { return load_floats<count>(elements<const T>(view) + offset); });
}

/// An element as it is stored. Widening it at once would wait for the load, so a load that is meant
/// to run ahead keeps the bits, and calls `widen_bits` when it needs the value.
__device__ __forceinline__ std::uint32_t load_bits(const View& view, Index offset) {
  return view.dtype == DType::float32 ? elements<const std::uint32_t>(view)[offset]
                                      : elements<const std::uint16_t>(view)[offset];
}

__device__ __forceinline__ float widen_bits(DType dtype, std::uint32_t bits) {
  if (dtype == DType::float32) return arith::from_bits(bits);
  const auto low = static_cast<std::uint16_t>(bits);
  return dtype == DType::bfloat16 ? arith::widen(arith::BFloat16{low})
                                  : arith::widen(arith::Float16{low});
}

/// Whether `view` can be moved in aligned groups of `count` along its last axis.
inline bool moves_in_groups(const View& view, int count) {
  if (!view.given()) return true;
  const int last = view.ndim - 1;
  const Index multiple = std::min<Index>(count, 16 / size_of(view.dtype));
  bool aligned =
      reinterpret_cast<std::uintptr_t>(view.data) % (multiple * size_of(view.dtype)) == 0;
  for (int axis = 0; axis < last; ++axis) {
    aligned = aligned && (view.shape[axis] == 1 || view.strides[axis] % multiple == 0);
  }
  return aligned && view.strides[last] == 1 && view.shape[last] % count == 0;
}

/// Columns [col, col + count) of the row at `offset`; zeros past the row's end. `grouped` is
/// `moves_in_groups(view, count)`.
template <int count>
__device__ __forceinline__ Floats<count> load_columns(const View& view, Index offset, int col,
                                                      bool grouped) {
  const Index size = view.shape[view.ndim - 1];
  Floats<count> x{};
  if (grouped) return col < size ? load_floats<count>(view, offset + col) : x;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if (col + i < size) x[i] = arith::load(view, offset + (col + i) * view.strides[view.ndim - 1]);
  }
  return x;
}

/// `rows` rows of columns [col, col + count), `step` elements apart, as far as they lie within the
/// view's last axis and the first `valid_rows` rows.
template <class T, std::size_t count, std::size_t rows>
__device__ __forceinline__ void store_tile_as(const View& view, Index offset, Index step, int col,
                                              int valid_rows, bool grouped,
                                              const std::array<std::array<float, count>, rows>& x) {
  const Index size = view.shape[view.ndim - 1];
  if (col >= size) return;
  T* to = elements<T>(view) + offset;
  if (grouped) {
#pragma unroll
    for (int row = 0; row < static_cast<int>(rows); ++row) {
      if (row < valid_rows) store_floats(to + row * step + col, x[row]);
    }
    return;
  }
  // A loop over a copy keeps this rare path's code short, and `x` in registers.
  const auto copy = x;
  const auto cols = static_cast<int>(std::min<Index>(count, size - col));
#pragma unroll 1
  for (int i = 0; i < std::min<int>(valid_rows, rows) * cols; ++i) {
    to[i / cols * step + (col + i % cols) * view.strides[view.ndim - 1]] =
        arith::narrow<T>(copy[i / cols][i % cols]);
  }
}

/// `store_tile_as` the view's own dtype.
template <class... Arguments>
__device__ __forceinline__ void store_tile(const View& view, const Arguments&... arguments) {
  arith::with_float_type(view.dtype, [&]<class T>(T) { store_tile_as<T>(view, arguments...); });
}

/// A pointer into shared memory, as PTX takes it.
__device__ __forceinline__ unsigned shared_address(const void* shared) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared));
}

/// `load_floats` from shared memory. The compiler keeps these in their order, so that a load which
/// is meant to run ahead does.
template <int count>
__device__ __forceinline__ Floats<count> load_in_order(const float* shared) {
  const unsigned address = shared_address(shared);
  Floats<count> x;
  if constexpr (count == 2) {
    asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(x[0]), "=f"(x[1])
                 : "r"(address)
                 : "memory");
  } else {
    static_assert(count == 4);
    asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                 : "r"(address)
                 : "memory");
  }
  return x;
}

/// A thread's coordinates in a grid of threads that is 8 wide, for products from shared memory.
/// A 16-byte load serves a half-warp at once only if lanes i and i ^ 1, or lanes i and i ^ 2, read
/// the same address. So the first pair shares a row, and the second a column:
///
///     row 0:   0  1  4  5  8  9 12 13
///     row 1:   2  3  6  7 10 11 14 15      and so on, 16 threads for each two rows
struct ThreadGrid {
  static constexpr int cols = 8;

  int row;
  int col;

  constexpr explicit ThreadGrid(unsigned thread)
      : row(static_cast<int>((thread >> 1 & 1U) | (thread >> 4 << 1))),
        col(static_cast<int>((thread & 1U) | (thread >> 1 & 6U))) {}
};
static_assert(ThreadGrid(7).row == 1 && ThreadGrid(7).col == 3);
static_assert(ThreadGrid(28).row == 2 && ThreadGrid(28).col == 6);

/// The block's dynamic shared memory, as a T.
template <class T>
__device__ __forceinline__ T& shared_as() {
  extern __shared__ float4 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

}  // namespace lastbit::cuda
