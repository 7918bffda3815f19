// The one array type of the API: a strided view of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "lastbit/names.hpp"

namespace lastbit {

enum class DType : std::int32_t { bfloat16, float16, float32, float64, int32, int64 };
constexpr auto names_of(DType /*any*/) {
  return name_table("bfloat16", "float16", "float32", "float64", "int32", "int64");
}

[[nodiscard]] constexpr std::int64_t size_of(DType dtype) {
  if (dtype == DType::bfloat16 || dtype == DType::float16) return 2;
  return dtype == DType::float32 || dtype == DType::int32 ? 4 : 8;
}

[[nodiscard]] std::string_view name_of(DType dtype);

/// `View::device` of host memory. CUDA devices go by their ordinal.
inline constexpr int cpu_device = -1;
inline constexpr int max_dims = 8;

/// Strides count elements and may be zero or negative. A default View means "not given".
struct View {
  void* data = nullptr;
  DType dtype = DType::float32;
  int device = cpu_device;
  int ndim = 0;
  std::array<std::int64_t, max_dims> shape{};
  std::array<std::int64_t, max_dims> strides{};

  /// A row-major view. lastbit writes only through the views that an op names as its outputs.
  [[nodiscard]] static View contiguous(const void* data, DType dtype,
                                       std::initializer_list<std::int64_t> shape,
                                       int device = cpu_device);

  [[nodiscard]] constexpr bool given() const { return data != nullptr || ndim != 0; }

  [[nodiscard]] constexpr std::int64_t size() const {
    std::int64_t count = 1;
    for (int axis = 0; axis < ndim; ++axis) count *= shape[axis];
    return count;
  }

  /// The offset, in elements, of the given leading indices.
  template <class... Index>
  [[nodiscard]] constexpr std::int64_t offset(Index... index) const {
    int axis = 0;
    std::int64_t total = 0;
    ((total += static_cast<std::int64_t>(index) * strides[axis++]), ...);
    return total;
  }

  /// The offset of item number `flat`, counted in row-major order over the first `axes` axes.
  [[nodiscard]] constexpr std::int64_t flat_offset(std::int64_t flat, int axes) const {
    std::int64_t total = 0;
    for (int axis = axes - 1; axis > 0; --axis) {
      total += flat % shape[axis] * strides[axis];
      flat /= shape[axis];
    }
    return axes > 0 ? total + flat * strides[0] : 0;
  }
};

}  // namespace lastbit
