// lastbit._core. It is private: the package's Python functions are the API.
#include <optional>

#include "arguments.hpp"
#include "lastbit/float_environment.hpp"
#include "lastbit/random.hpp"
#include "tiles.hpp"

namespace lastbit::python {

// Each is in the file of its name.
void bind_compare(py::module_& module);
void bind_conv(py::module_& module);
void bind_gates(py::module_& module);
void bind_gdn(py::module_& module);
void bind_gdn_backward(py::module_& module);
void bind_inverse(py::module_& module);
void bind_norm(py::module_& module);
void bind_rope(py::module_& module);
void bind_step(py::module_& module);
void bind_tables(py::module_& module);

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
  const RandomFill how{seed, enum_of<Distribution>(distribution, "distribution"), scale, shift};
  run_on(cpu_device, array, {}, [&](const Context& context) { fill_random(view, how, context); });
}

/// `DefaultFloatEnvironment` as a context manager.
void bind_float_environment(py::module_& module) {
  struct Scope {
    std::optional<DefaultFloatEnvironment> environment;
  };
  py::class_<Scope>(module, "DefaultFloatEnvironment", py::module_local())
      .def(py::init())
      .def("__enter__", [](Scope& scope) { scope.environment.emplace(); })
      .def("__exit__", [](Scope& scope, const py::args&) { scope.environment.reset(); });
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
  module.attr("choices") = py::dict();
  export_choices(module, "dtype", names_of(lastbit::DType{}));
  export_choices(module, "distribution", names_of(lastbit::Distribution{}));
  bind_float_environment(module);
  bind_compare(module);
  bind_conv(module);
  bind_gates(module);
  bind_gdn(module);
  bind_gdn_backward(module);
  bind_inverse(module);
  bind_norm(module);
  bind_rope(module);
  bind_step(module);
  bind_tables(module);
  bind_tiles(module);
}
