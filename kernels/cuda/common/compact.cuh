// Kernel parameters for calls so short that their set-up shows in their time, as a decode step's
// does at batch 1. The host does what it can beforehand, and the rest takes few instructions.
#pragma once

#include <bit>

#include "kernels/cuda/common/vectors.cuh"

namespace lastbit::cuda {

/// A View of up to 4 axes, in a third of the bytes. Its strides count bytes.
struct CompactView {
  char* data = nullptr;
  std::array<Index, 4> strides{};
  DType dtype = DType::float32;

  static CompactView of(const View& view) {
    CompactView compact{.data = elements<char>(view), .dtype = view.dtype};
    for (int axis = 0; axis < view.ndim; ++axis) {
      compact.strides[axis] = view.strides[axis] * size_of(view.dtype);
    }
    return compact;
  }

  /// The address of the given leading indices. Unsigned 32-bit ones are the cheapest.
  template <class... Indices>
  [[nodiscard]] constexpr char* at(Indices... indices) const {
    int axis = 0;
    char* address = data;
    ((address += static_cast<Index>(indices) * strides[axis++]), ...);
    return address;
  }

  /// `cuda::load_bits` of the element at `address`.
  [[nodiscard]] __device__ std::uint32_t load_bits(const char* address) const {
    return dtype == DType::float32 ? *reinterpret_cast<const std::uint32_t*>(address)
                                   : *reinterpret_cast<const std::uint16_t*>(address);
  }

  __device__ void store(char* address, float x) const {
    arith::with_float_type(
        dtype, [&]<class T>(T) { *reinterpret_cast<T*>(address) = arith::narrow<T>(x); });
  }
};

/// Divides numbers under 2^31 by a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  unsigned value;
  int shift;
  unsigned multiplier;

  constexpr explicit Divisor(Index divisor = 1)
      : value(static_cast<unsigned>(divisor)),
        shift(31 + static_cast<int>(std::bit_width(value - 1))),
        multiplier(static_cast<unsigned>((std::uint64_t{1} << shift) / value + 1)) {}

  [[nodiscard]] constexpr unsigned quotient(unsigned x) const {
    return static_cast<unsigned>(std::uint64_t{x} * multiplier >> shift);
  }
  [[nodiscard]] constexpr unsigned remainder(unsigned x) const { return x - quotient(x) * value; }
};
static_assert(Divisor{1}.quotient(0x7FFFFFFF) == 0x7FFFFFFF && Divisor{48}.remainder(95) == 47);
static_assert(Divisor{7}.quotient(0x7FFFFFFD) == 0x7FFFFFFD / 7);

}  // namespace lastbit::cuda
