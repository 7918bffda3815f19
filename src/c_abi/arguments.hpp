// From the C ABI's structs to the C++ API's.
#pragma once

#include <cstddef>
#include <string_view>

#include "lastbit/lastbit.h"
#include "lastbit/lastbit.hpp"

namespace lastbit::c_abi {

/// Checks the `size` that a struct starts with, and returns it. `known` is this library's sizeof.
/// No struct has grown yet; one that does must still accept its first size.
std::size_t checked_size(std::string_view name, const void* given, std::size_t known);

/// Refuses a struct from a newer header that sets a field past the `known` bytes.
void require_nothing_newer(std::string_view name, const void* given, std::size_t known);

template <class Struct>
const Struct& checked(std::string_view name, const Struct* given) {
  require_nothing_newer(name, given, sizeof(Struct));
  return *given;
}

/// A null pointer gives a View that is not given.
View view_of(std::string_view name, const lastbit_array* array);

/// `lastbit_options`, checked.
struct Settings {
  explicit Settings(const lastbit_options* options);

  [[nodiscard]] bool oracle() const { return precision != 0; }

  int precision = 0;
  Context context;
};

RopeRecipe recipe_of(const lastbit_rope_args& args);
RopeConfig config_of(const lastbit_rope_tables_args& args);
GdnInputs inputs_of(const lastbit_gdn_args& args);
GdnOptions options_of(const lastbit_gdn_args& args);

}  // namespace lastbit::c_abi
