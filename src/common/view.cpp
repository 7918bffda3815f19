#include "lastbit/view.hpp"

#include <algorithm>

#include "src/common/checks.hpp"

namespace lastbit {

std::string_view name_of(DType dtype) {
  constexpr auto names = names_of(DType{});
  const auto number = static_cast<std::size_t>(dtype);
  return number < names.size() ? names[number] : "an unknown dtype";
}

View View::contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                      int device) {
  if (shape.size() > max_dims) fail("shape: got ", shape.size(), " axes, wanted at most 8");
  View view{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  std::uint64_t stride = 1;  // unsigned: an absurd shape is refused when it is used
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    view.strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(view.shape[axis]);
  }
  return view;
}

}  // namespace lastbit
