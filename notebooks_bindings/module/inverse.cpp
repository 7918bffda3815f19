// The triangular inverse, its oracles and its simulation.
#include "lastbit/simulate.hpp"
#include "lastbit/tri_inverse.hpp"
#include "oracle_call.hpp"

namespace lastbit::python {
namespace {

py::tuple invert(py::handle l, py::handle method_name, py::handle dtype) {
  const View view = view_of(l, "l");
  const auto method = enum_of<InverseMethod>(method_name, "method");
  const Array out = empty(l, shape_of(view), float_dtype_or(dtype, view.dtype));
  Parity parity;
  run_on(view.device, l, {},
         [&](const Context& context) { parity = tri_inverse(view, out.view, method, context); });
  return py::make_tuple(out.object, parity.gap);
}

py::object simulate_inverse(py::handle l, py::handle method_name, py::handle precision) {
  const View view = view_of(l, "l");
  const auto method = enum_of<simulate::Inverse>(method_name, "method");
  const auto format = enum_of<simulate::Format>(precision, "precision");
  const Array out = empty(l, shape_of(view), DType::float32);
  run_on(cpu_device, l, {}, [&](const Context& context) {
    simulate::tri_inverse(view, out.view, method, format, context);
  });
  return out.object;
}

}  // namespace

void bind_inverse(py::module_& module) {
  export_choices(module, "inverse_method", names_of(InverseMethod{}));
  export_choices(module, "simulated_inverse", names_of(simulate::Inverse{}));
  module.def("tri_inverse", &invert);
  module.def("simulate_tri_inverse", &simulate_inverse);
  module.def("oracle_tri_inverse", [](py::handle l, Record settings) {
    const View view = view_of(l, "l");
    return single_result(l, shape_of(view), settings,
                         [&](const auto&... rest) { oracle::tri_inverse(view, rest...); });
  });
  module.def("oracle_tri_solve", [](py::handle l, py::handle b, Record settings) {
    const View left = view_of(l, "l");
    const View right = view_of(b, "b");
    return single_result(l, shape_of(right), settings,
                         [&](const auto&... rest) { oracle::tri_solve(left, right, rest...); });
  });
  module.def("oracle_condition_number", [](py::handle l, Record settings) {
    const View view = view_of(l, "l");
    return single_result(l, shape_of(view).first(std::max(view.ndim - 2, 0)), settings,
                         [&](const auto&... rest) { oracle::condition_number(view, rest...); });
  });
}

}  // namespace lastbit::python
