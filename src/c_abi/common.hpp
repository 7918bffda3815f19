// What every function of lastbit.h shares: growing structs, arrays, options and failures.
#pragma once

#include <cstddef>
#include <string_view>
#include "lastbit/float_environment.hpp"
#include "lastbit/lastbit.h"
#include "src/common/checks.hpp"

namespace lastbit::c_abi {

/// Checks the `size` that a struct starts with, and returns it. `first_size` is the struct's sizeof
/// in the release that brought it, which it accepts for ever.
std::size_t checked_size(std::string_view name, const void* given, std::size_t first_size);

/// Copies as much of a struct as both sides know into the `known` bytes at `to`. It refuses one
/// from a newer header that sets a field past them.
void read_bytes(std::string_view name, const void* given, std::size_t first_size, void* to,
                std::size_t known);

/// The caller's struct as this library knows it. Fields that its header lacked are zero, which is
/// their default.
template <class Struct>
Struct read_struct(std::string_view name, const Struct* given, std::size_t first_size) {
  Struct known{};
  read_bytes(name, given, first_size, &known, sizeof known);
  return known;
}

/// A `first_size`: the bytes of a struct up to the end of the last field that it began with.
#define LASTBIT_SIZE_THROUGH(Struct, field) (offsetof(Struct, field) + sizeof(Struct::field))

/// A null pointer gives a View that is not given.
View view_of(std::string_view name, const lastbit_array* array);

/// Enumerators cross by their numbers, which the C++ API checks.
template <class Enum>
constexpr bool numbered(Enum enumerator, int constant) {
  return static_cast<int>(enumerator) == constant;
}

template <class Number>
void set_unless_zero(Number value, auto& field) {
  if (value != 0) field = value;
}

/// `lastbit_options`, checked.
struct Settings {
  explicit Settings(const lastbit_options* given);

  [[nodiscard]] bool oracle() const { return precision != 0; }

  int precision = 0;
  Context context;
};

/// Sets what `lastbit_message` returns.
void say(std::string_view text) noexcept;

/// Says the gap, and tells the caller, if it asked, whether parity is promised.
void report(const Parity& parity, std::int32_t* promised);

/// An oracle promises nobody's bits.
inline void report_oracle(std::int32_t* promised) {
  if (promised != nullptr) *promised = 0;
}

/// The status of the exception that is being handled, whose message it says.
lastbit_status status_of_exception() noexcept;

/// Calls `op(given..., settings)`. No exception leaves it.
template <class Op, class... Given>
lastbit_status guarded(const Op& op, const lastbit_options* options, Given... given) noexcept {
  const DefaultFloatEnvironment environment;
  say("");
  try {
    op(given..., Settings(options));
    return LASTBIT_OK;
  } catch (...) {
    return status_of_exception();
  }
}

}  // namespace lastbit::c_abi
