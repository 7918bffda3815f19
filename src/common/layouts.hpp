// How arrays lie in memory. torch picks some of its kernels by that.
#pragma once

#include "support/index.hpp"

namespace lastbit {

/// `view` with axes of size 1 put in front, so that it has `ndim` axes.
constexpr View with_ndim(const View& view, int ndim) {
  View padded = view;
  const int added = ndim - view.ndim;
  padded.ndim = ndim;
  for (int axis = 0; axis < ndim; ++axis) {
    padded.shape[axis] = axis < added ? 1 : view.shape[axis - added];
    padded.strides[axis] = axis < added ? 0 : view.strides[axis - added];
  }
  return padded;
}

/// Whether the axes have ever smaller strides.
constexpr bool in_row_major_order(const View& view) {
  Index previous = 0;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (view.strides[axis] <= previous) return false;
    previous = view.strides[axis];
  }
  return true;
}

/// Broadcast axes do not count.
constexpr bool has_last_axis_innermost(const View& view) {
  const Index last = view.strides[view.ndim - 1];
  for (int axis = 0; axis + 1 < view.ndim; ++axis) {
    const Index stride = view.strides[axis];
    if (view.shape[axis] > 1 && stride != 0 && stride <= last) return false;
  }
  return last > 0;
}

constexpr bool is_broadcast(const View& view) {
  for (int axis = 0; axis < view.ndim; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] == 0) return true;
  }
  return false;
}

}  // namespace lastbit
