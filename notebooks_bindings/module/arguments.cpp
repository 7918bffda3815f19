#include "arguments.hpp"
#include <algorithm>
#include <limits>
#include <unordered_map>

namespace lastbit::python {
namespace {

[[noreturn]] void refuse_type(py::handle value, const char* name, const char* wanted) {
  PyErr_Clear();
  throw TypeError(std::string(name) + ": got " + type_name(value) + ", wanted " + wanted);
}

}  // namespace

std::int64_t int_of(py::handle value, const char* name) {
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (PyErr_Occurred() != nullptr) refuse_type(value, name, "an integer");
  if (overflow != 0 || std::abs(static_cast<double>(number)) > std::numeric_limits<int>::max()) {
    throw ValueError(std::string(name) + ": got " + py::str(value).cast<std::string>() +
                     ", wanted an integer below 2^31 in size");
  }
  return number;
}

double float_of(py::handle value, const char* name) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() != nullptr) refuse_type(value, name, "a number");
  return number;
}

bool flag_of(py::handle value, const char* name) {
  py::detail::make_caster<bool> flag;
  if (!flag.load(value, true)) refuse_type(value, name, "True or False");
  return static_cast<bool>(flag);
}

int choice_of(py::handle value, const char* name, std::span<const std::string_view> choices) {
  const char* text = PyUnicode_Check(value.ptr()) ? PyUnicode_AsUTF8(value.ptr()) : nullptr;
  if (text != nullptr) {
    const auto found = std::ranges::find(choices, text);
    if (found != choices.end()) return static_cast<int>(found - choices.begin());
  }
  PyErr_Clear();
  std::string message = std::string(name) + ": got " + py::repr(value).cast<std::string>();
  const char* separator = ", wanted one of '";
  for (const std::string_view choice : choices) {
    message.append(separator).append(choice);
    separator = "', '";
  }
  throw ValueError(message + "'");
}

DType float_dtype_of(py::handle name) {
  constexpr auto dtypes = names_of(DType{});
  constexpr int floats = static_cast<int>(DType::float64) + 1;
  return static_cast<DType>(choice_of(name, "dtype", std::span(dtypes).first(floats)));
}

py::object Record::operator[](const char* field) const {
  // Making a Python string takes longer than the look-up, so each literal's is kept. The GIL guards
  // the map, which is never destroyed: a daemon thread may outlive static destructors.
  static auto& interned = *new std::unordered_map<const char*, PyObject*>();
  PyObject*& name = interned[field];
  if (name == nullptr) name = PyUnicode_InternFromString(field);
  if (name == nullptr) throw py::error_already_set();
  return py::getattr(object_, name);
}

void export_choices(py::module_& module, const char* key, std::span<const std::string_view> names) {
  const py::tuple choices(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) choices[i] = names[i];
  module.attr("choices")[key] = choices;
}

}  // namespace lastbit::python
