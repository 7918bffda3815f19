#include "lastbit/compare.hpp"
#include "arguments.hpp"

namespace lastbit::python {
namespace {

template <class Range>
py::tuple tuple_of(const Range& numbers) {
  py::list list;
  for (const auto number : numbers) list.append(number);
  return {list};
}

py::object fields_of(const std::optional<Difference>& difference) {
  if (!difference) return py::none();
  return py::make_tuple(tuple_of(difference->index), difference->actual, difference->expected,
                        difference->ulps);
}

py::dict compare_arrays(py::handle actual, py::handle expected) {
  const View got = view_of(actual, "actual");
  const View wanted = view_of(expected, "expected");
  Comparison c;
  run_on(cpu_device, actual, {},
         [&](const Context& context) { c = compare(got, wanted, context); });
  using py::literals::operator""_a;
  return py::dict("dtype"_a = name_of(c.dtype), "count"_a = c.count, "differing"_a = c.differing,
                  "nan_mismatches"_a = c.nan_mismatches,
                  "zero_sign_mismatches"_a = c.zero_sign_mismatches, "max_ulps"_a = c.max_ulps,
                  "histogram"_a = tuple_of(c.histogram), "max_abs_error"_a = c.max_abs_error,
                  "max_rel_error"_a = c.max_rel_error, "rel_l2_error"_a = c.rel_l2_error,
                  "first"_a = fields_of(c.first), "worst"_a = fields_of(c.worst),
                  "summary"_a = describe(c));
}

}  // namespace

void bind_compare(py::module_& module) { module.def("compare", &compare_arrays); }

}  // namespace lastbit::python
