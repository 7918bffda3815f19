#include "src/common/call.hpp"
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include "src/common/checks.hpp"
#include "support/index.hpp"
#include "support/parallel.hpp"

namespace lastbit {
namespace {

bool has_cpu_elements(const View& view) {
  return view.given() && view.device == cpu_device && view.size() > 0;
}

/// Copies elements [begin, end), in row-major order, between two views of one shape and dtype.
void copy_elements(const View& from, const View& to, Index begin, Index end) noexcept {
  const int last = std::max(from.ndim - 1, 0);
  const Index width = from.ndim == 0 ? 1 : from.shape[last];
  const Index size = size_of(from.dtype);
  const bool dense = from.strides[last] == 1 && to.strides[last] == 1;
  for (Index flat = begin; flat < end;) {
    const Index run = dense ? std::min(width - flat % width, end - flat) : 1;
    std::memcpy(elements<char>(to) + size * to.flat_offset(flat, to.ndim),
                elements<const char>(from) + size * from.flat_offset(flat, from.ndim), run * size);
    flat += run;
  }
}

}  // namespace

Call::~Call() {
  if (saved_.empty() || std::uncaught_exceptions() == exceptions_) return;
  for (const Saved& saved : saved_) copy_elements(saved.copy, saved.array, 0, saved.array.size());
}

void Call::protect(const View& output) {
  if (!context_.disposable_outputs && has_cpu_elements(output)) save(output);
}

void Call::protect(std::initializer_list<View> outputs) {
  for (const View& output : outputs) protect(output);
}

View Call::protect_update(const View& input, const View& output) {
  if (has_cpu_elements(output) && same_view(input, output)) return save(output);
  protect(output);
  return input;
}

View Call::save(const View& array) {
  std::array<int, max_dims> axes{};
  std::iota(axes.begin(), axes.end(), 0);
  const auto step = [&](int axis) {
    return array.shape[axis] == 1 ? INT64_MAX : std::abs(array.strides[axis]);
  };
  std::stable_sort(axes.begin(), axes.begin() + array.ndim,
                   [&](int a, int b) { return step(a) > step(b); });

  Saved saved{array, array, decltype(Saved::memory)(new char[array.size() * size_of(array.dtype)])};
  View copy = array;
  copy.data = saved.copy.data = saved.memory.get();
  Index stride = 1;
  for (int place = array.ndim - 1; place >= 0; --place) {
    const int axis = axes[place];
    saved.array.shape[place] = saved.copy.shape[place] = array.shape[axis];
    saved.array.strides[place] = array.strides[axis];
    saved.copy.strides[place] = copy.strides[axis] = stride;
    stride *= array.shape[axis];
  }
  parallel_for(
      array.size(), 1, {.threads = context_.threads},
      [&](Index begin, Index end, Ticker&) { copy_elements(saved.array, saved.copy, begin, end); });
  saved_.push_back(std::move(saved));
  return copy;
}

}  // namespace lastbit
