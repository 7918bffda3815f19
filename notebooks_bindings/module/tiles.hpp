#pragma once

#include <pybind11/pybind11.h>

namespace lastbit::python {

void bind_tiles(pybind11::module_& module);

}  // namespace lastbit::python
