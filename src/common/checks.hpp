// Argument checks. Every message reads "<argument>: got <what came>, wanted <what fits>".
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <span>
#include <sstream>
#include <string_view>
#include <type_traits>

#include "lastbit/context.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

template <class Error = ValueError, class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

/// Prints as [2, 3].
struct Shape {
  std::span<const std::int64_t> sizes;
};
std::ostream& operator<<(std::ostream& stream, const Shape& shape);
std::ostream& operator<<(std::ostream& stream, DType dtype);

inline Shape shape_of(const View& view) {
  return {std::span(view.shape).first(static_cast<std::size_t>(view.ndim))};
}

/// A view with the name that messages call it by.
struct Argument {
  std::string_view name;
  const View& view;
};
using Arguments = std::initializer_list<Argument>;

/// Which float dtypes an op takes: twins and kernels stop at FP32, oracles also take FP64.
enum class Floats : std::uint8_t { up_to_32, up_to_64 };

/// Each is given, with a valid rank, sizes, pointer and alignment.
void require_given(Arguments arguments);

// The checks below pass over an argument that is not given.

void require_well_formed(Arguments arguments);
void require_floats(Arguments arguments, Floats floats);
void require_integers(Arguments arguments);
void require_dtype(const Argument& argument, DType wanted, std::string_view why);
/// `axes` names them for the message, as in "[B, T, Hv]".
void require_ndim(const Argument& argument, int ndim, std::string_view axes);
void require_shape(const Argument& argument, Shape wanted, std::string_view axes);
void require_shape(const Argument& argument, std::initializer_list<std::int64_t> wanted,
                   std::string_view axes);
/// Returns the device that all are on.
int require_one_device(Arguments arguments);
void require_cpu(Arguments arguments);

/// No output overlaps itself, another output or an input.
void require_disjoint(Arguments outputs, Arguments inputs);

/// The same elements in the same places: the one overlap that in-place ops allow.
bool same_view(const View& a, const View& b);

/// `input`, or nothing when `output` replaces it in place; for `require_disjoint`.
View unless_in_place(const View& input, const View& output);

/// Enumerators also arrive as plain integers, through the C ABI. Returns the enumerator.
template <class Enum>
Enum require_enum(std::string_view name, std::int64_t number) {
  const std::int64_t count = std::ssize(names_of(Enum{}));
  if (number < 0 || number >= count) fail(name, ": got ", number, ", wanted 0 to ", count - 1);
  return static_cast<Enum>(number);
}

template <class Enum>
  requires std::is_enum_v<Enum>
void require_enum(std::string_view name, Enum value) {
  require_enum<Enum>(name, static_cast<std::int64_t>(value));
}

}  // namespace lastbit
