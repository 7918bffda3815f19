// What every oracle's binding shares.
#pragma once

#include "arguments.hpp"
#include "lastbit/request.hpp"

namespace lastbit::python {

/// Allocates the results one by one,
/// and returns them with their error estimates as two tuples.
class OracleCall {
 public:
  OracleCall(Record settings, py::handle like)
      : like_(py::reinterpret_borrow<py::object>(like)),
        precision_(static_cast<int>(settings.integer("precision"))),
        dtype_(float_dtype_of(settings["dtype"])),
        estimate_(settings.flag("estimate_error")),
        progress_(settings["progress"]) {}

  /// Adds a result, or None if it is not `wanted`.
  void add(View& value, View& error, std::span<const std::int64_t> shape, bool wanted = true) {
    const Array result = wanted ? empty(like_, shape, dtype_) : Array{};
    const Array estimate = wanted && estimate_ ? empty(like_, shape, DType::float64) : Array{};
    values_.append(result.object);
    errors_.append(estimate.object);
    value = result.view;
    error = estimate.view;
  }

  [[nodiscard]] int precision() const { return precision_; }

  py::tuple run(const std::function<void(const Context&)>& op) const {
    run_on(cpu_device, like_, progress_, op);
    return py::make_tuple(py::tuple(values_), py::tuple(errors_));
  }

 private:
  py::object like_;
  int precision_;
  DType dtype_;
  bool estimate_;
  py::object progress_;
  py::list values_;
  py::list errors_;
};

/// An oracle with one result; `op` takes the output, the request and the context.
template <class Op>
py::tuple single_result(py::handle like, std::span<const std::int64_t> shape, Record settings,
                        const Op& op) {
  OracleCall call(settings, like);
  View out;
  oracle::Request<View> request{call.precision()};
  call.add(out, request.errors, shape);
  return call.run([&](const Context& context) { op(out, request, context); });
}

}  // namespace lastbit::python
