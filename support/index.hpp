// Integer helpers for reading Views, on the CPU and the GPU.
#pragma once

#include <cstdint>
#include "lastbit/view.hpp"

namespace lastbit {

using Index = std::int64_t;

constexpr Index ceil_div(Index n, Index divisor) { return (n + divisor - 1) / divisor; }

template <class T>
constexpr T* elements(const View& view) {
  return static_cast<T*>(view.data);
}

/// One element of an int32 or int64 view.
constexpr Index load_index(const View& view, Index offset) {
  return view.dtype == DType::int32 ? elements<const std::int32_t>(view)[offset]
                                    : elements<const std::int64_t>(view)[offset];
}

}  // namespace lastbit
