// The one adapter between Python arrays and Views. It reads torch tensors through their Python
// attributes, so the module never links libtorch, and NumPy arrays directly, because NumPy's BF16
// refuses DLPack.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <span>
#include <string>

#include "lastbit/context.hpp"
#include "lastbit/view.hpp"

namespace lastbit::python {

namespace py = pybind11;

/// A Python array and its View. The default is None and a View that is not given.
struct Array {
  py::object object = py::none();
  View view;
};

/// `name` is what a message calls the argument.
View view_of(py::handle array, const char* name);
View optional_view_of(py::handle array, const char* name);

/// An argument that will be written in place.
Array writable(py::handle array, const char* name);

/// An uninitialised row-major array of `like`'s kind, on its device.
/// `known` is the view of `like`, if that is at hand, which saves asking for its device and dtype.
Array empty(py::handle like, std::span<const std::int64_t> shape, DType dtype,
            const View* known = nullptr);

inline std::span<const std::int64_t> shape_of(const View& view) {
  return std::span(view.shape).first(static_cast<std::size_t>(view.ndim));
}

/// As `empty`, with `like`'s shape and with its axes in the same order in memory.
Array empty_like(py::handle like, const View& view, DType dtype);

/// Runs `op(context)`: on torch's current stream for a GPU, and on the CPU without the GIL,
/// stopping on Ctrl-C. `progress` is None or a callable that takes the share done.
void run_on(int device, py::handle like, py::handle progress,
            const std::function<void(const Context&)>& op);

std::string type_name(py::handle object);

}  // namespace lastbit::python
