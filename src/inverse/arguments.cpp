#include "src/inverse/arguments.hpp"

namespace lastbit {

Index check_matrices(const Argument& l, Index max_size, Floats floats) {
  require_given({l});
  require_floats({l}, floats);
  const View& view = l.view;
  if (view.ndim < 2 || view.shape[view.ndim - 1] != view.shape[view.ndim - 2]) {
    fail(l.name, ": got shape ", shape_of(view), ", wanted square matrices [..., n, n]");
  }
  const Index n = view.shape[view.ndim - 1];
  if (n > max_size) fail(l.name, ": got n = ", n, ", wanted at most ", max_size);
  return n == 0 ? 0 : view.size() / (n * n);
}

Index check_inverse(const View& l, const View& out, Index max_size, Floats floats) {
  const Index count = check_matrices({"l", l}, max_size, floats);
  require_given({{"out", out}});
  require_floats({{"out", out}}, floats);
  require_one_device({{"l", l}, {"out", out}});
  require_shape({"out", out}, shape_of(l), "l's shape");
  require_disjoint({{"out", out}}, {{"l", l}});
  return count;
}

}  // namespace lastbit
