// Python values to the API's options. The package's Python functions own the keywords and the
// defaults.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include "arrays.hpp"

namespace lastbit::python {

// `name` is what a message calls the value.

std::int64_t int_of(py::handle value, const char* name);
double float_of(py::handle value, const char* name);
bool flag_of(py::handle value, const char* name);

/// The place of the string `value` among `choices`.
int choice_of(py::handle value, const char* name, std::span<const std::string_view> choices);

template <class Enum>
Enum enum_of(py::handle value, const char* name) {
  return static_cast<Enum>(choice_of(value, name, names_of(Enum{})));
}

DType float_dtype_of(py::handle name);
inline DType float_dtype_or(py::handle name, DType otherwise) {
  return name.is_none() ? otherwise : float_dtype_of(name);
}

/// Related arguments, as a Python record such as a NamedTuple. A field is read by its name, which
/// is a string literal, and which messages call it by.
class Record {
 public:
  Record() = default;
  explicit Record(py::handle object) : object_(object) {}

  py::object operator[](const char* field) const;

  [[nodiscard]] bool has(const char* field) const { return !(*this)[field].is_none(); }
  [[nodiscard]] View view(const char* field) const { return view_of((*this)[field], field); }
  [[nodiscard]] View optional_view(const char* field) const {
    return optional_view_of((*this)[field], field);
  }
  [[nodiscard]] std::int64_t integer(const char* field) const {
    return int_of((*this)[field], field);
  }
  [[nodiscard]] double number(const char* field) const { return float_of((*this)[field], field); }
  [[nodiscard]] std::optional<double> optional_number(const char* field) const {
    return has(field) ? std::optional(number(field)) : std::nullopt;
  }
  [[nodiscard]] bool flag(const char* field) const { return flag_of((*this)[field], field); }
  template <class Enum>
  [[nodiscard]] Enum choice(const char* field) const {
    return enum_of<Enum>((*this)[field], field);
  }

 private:
  py::handle object_;
};

/// Puts an enum's table into `_core.choices`.
void export_choices(py::module_& module, const char* key, std::span<const std::string_view> names);

}  // namespace lastbit::python

template <>
struct pybind11::detail::type_caster<lastbit::python::Record> {
  PYBIND11_TYPE_CASTER(lastbit::python::Record, const_name("Record"));

  bool load(handle source, bool /*convert*/) {
    value = lastbit::python::Record(source);
    return true;
  }
};
