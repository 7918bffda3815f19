#include "src/common/overlap.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <utility>

namespace lastbit {
namespace {

/// The addresses of a view's lowest and highest bytes.
struct Bounds {
  std::int64_t low;
  std::int64_t high;
};

Bounds bounds_of(const View& view) {
  const auto base = reinterpret_cast<std::intptr_t>(view.data);
  Bounds bounds{base, base + size_of(view.dtype) - 1};
  for (int axis = 0; axis < view.ndim; ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (reach < 0 ? bounds.low : bounds.high) += reach;
  }
  return bounds;
}

/// Byte stride -> the most steps that can be taken along it, widest stride first.
using Steps = std::map<std::int64_t, std::int64_t, std::greater<>>;

/// Whether the steps from `step` on, which together span `reach` bytes, can add up to `target`.
bool reachable(Steps::const_iterator step, Steps::const_iterator end, std::int64_t target,
               std::int64_t reach, int& budget) {
  if (step == end) return target == 0;
  const auto [stride, most] = *step;
  const std::int64_t rest = reach - stride * most;
  for (std::int64_t taken = std::min(most, target / stride);
       taken >= 0 && target - taken * stride <= rest; --taken) {
    if (--budget < 0) return true;
    if (reachable(std::next(step), end, target - taken * stride, rest, budget)) return true;
  }
  return false;
}

}  // namespace

bool may_overlap(const View& a, const View& b) {
  if (a.size() == 0 || b.size() == 0) return false;
  const Bounds of_a = bounds_of(a);
  const Bounds of_b = bounds_of(b);
  if (of_a.high < of_b.low || of_b.high < of_a.low) return false;

  // A shared byte is some steps up from a's lowest and some steps down from b's highest.
  Steps steps;
  for (const View* view : {&a, &b}) {
    steps[1] += size_of(view->dtype) - 1;
    for (int axis = 0; axis < view->ndim; ++axis) {
      const std::int64_t stride = std::abs(view->strides[axis]) * size_of(view->dtype);
      if (stride != 0 && view->shape[axis] > 1) steps[stride] += view->shape[axis] - 1;
    }
  }
  int budget = 100'000;
  return reachable(steps.begin(), steps.end(), of_b.high - of_a.low,
                   (of_a.high - of_a.low) + (of_b.high - of_b.low), budget);
}

bool may_overlap_itself(const View& view) {
  if (view.size() == 0) return false;
  std::array<std::pair<std::int64_t, std::int64_t>, max_dims> axes{};
  for (int axis = 0; axis < view.ndim; ++axis) {
    axes[axis] = {std::abs(view.strides[axis]), view.shape[axis]};
  }
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (size <= 1) continue;
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

}  // namespace lastbit
