// lastbit._core. It is private: the package's Python functions are the API.
#include "arguments.hpp"
#include "tables.hpp"
#include "tiles.hpp"

namespace lastbit::python {
namespace {

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11's signature
void translate(std::exception_ptr failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

void fill(py::handle array, std::uint64_t seed, py::handle distribution, double scale,
          double shift) {
  const View view = writable(array, "out").view;
  const RandomFill how{
      seed, enum_of<Distribution>(distribution, "distribution", {"uniform", "bell"}), scale, shift};
  run_on(cpu_device, array, {}, [&](const Context& context) { fill_random(view, how, context); });
}

}  // namespace
}  // namespace lastbit::python

PYBIND11_MODULE(_core, module) {
  using namespace lastbit::python;
  // pybind11 itself turns ValueError, an invalid_argument, into Python's.
  py::register_local_exception_translator(&translate);
  module.attr("version") = lastbit::version();
  module.attr("built_with_cuda") = lastbit::built_with_cuda();
  module.def("cpu_instruction_set", &lastbit::cpu_instruction_set);
  module.def("fill_random", &fill);
  bind_ops(module);
  bind_oracles(module);
  bind_simulations(module);
  bind_compare(module);
  bind_tables(module);
  bind_tiles(module);
}
