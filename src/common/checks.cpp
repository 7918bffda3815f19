#include "src/common/checks.hpp"

#include <algorithm>
#include <string>

#include "src/common/overlap.hpp"

namespace lastbit {
namespace {

// Keeps every byte offset, and every sum of a few of them, inside 64 bits.
constexpr std::int64_t max_extent = std::int64_t{1} << 48;

std::string device_name(int device) {
  return device == cpu_device ? "the CPU" : "cuda:" + std::to_string(device);
}

bool is_integer(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }

void require_sane_extent(const Argument& argument) {
  const View& view = argument.view;
  double count = 1;
  double span = 0;
  for (int axis = 0; axis < view.ndim; ++axis) {
    const auto size = static_cast<double>(view.shape[axis]);
    if (size < 0) fail(argument.name, ": got shape ", shape_of(view), ", wanted no negative size");
    count *= std::max(size, 1.0);
    span += std::max(size - 1, 0.0) * std::abs(static_cast<double>(view.strides[axis]));
  }
  if (std::max(count, span) > static_cast<double>(max_extent)) {
    fail(argument.name, ": got shape ", shape_of(view), ", wanted at most 2^48 elements");
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (std::size_t i = 0; i < shape.sizes.size(); ++i) {
    stream << (i == 0 ? "" : ", ") << shape.sizes[i];
  }
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

void require_given(Arguments arguments) {
  for (const auto& [name, view] : arguments) {
    if (!view.given()) fail(name, ": got nothing, wanted an array");
  }
  require_well_formed(arguments);
}

void require_well_formed(Arguments arguments) {
  for (const Argument& argument : arguments) {
    const auto& [name, view] = argument;
    if (!view.given()) continue;
    if (view.ndim < 0 || view.ndim > max_dims) {
      fail(name, ": got ", view.ndim, " axes, wanted at most ", max_dims);
    }
    if (view.dtype < DType::bfloat16 || view.dtype > DType::int64) {
      fail<TypeError>(name, ": got dtype number ", static_cast<int>(view.dtype), ", wanted 0 to 5");
    }
    if (view.device < cpu_device) {
      fail(name, ": got device ", view.device, ", wanted -1 for the CPU or a CUDA ordinal");
    }
    require_sane_extent(argument);
    if (view.size() == 0) continue;
    if (view.data == nullptr) fail(name, ": got a null pointer, wanted ", view.size(), " elements");
    if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
      fail(name, ": got a misaligned pointer, wanted a multiple of ", size_of(view.dtype));
    }
  }
}

void require_floats(Arguments arguments, Floats floats) {
  for (const auto& [name, view] : arguments) {
    if (!view.given()) continue;
    if (is_integer(view.dtype) || (view.dtype == DType::float64 && floats == Floats::up_to_32)) {
      fail<TypeError>(name, ": got ", view.dtype, ", wanted bfloat16, float16",
                      floats == Floats::up_to_32 ? " or float32" : ", float32 or float64");
    }
  }
}

void require_integers(Arguments arguments) {
  for (const auto& [name, view] : arguments) {
    if (view.given() && !is_integer(view.dtype)) {
      fail<TypeError>(name, ": got ", view.dtype, ", wanted int32 or int64");
    }
  }
}

void require_dtype(const Argument& argument, DType wanted, std::string_view why) {
  if (argument.view.given() && argument.view.dtype != wanted) {
    fail<TypeError>(argument.name, ": got ", argument.view.dtype, ", wanted ", wanted, " (", why,
                    ")");
  }
}

void require_ndim(const Argument& argument, int ndim, std::string_view axes) {
  if (argument.view.given() && argument.view.ndim != ndim) {
    fail(argument.name, ": got shape ", shape_of(argument.view), ", wanted ", axes);
  }
}

void require_shape(const Argument& argument, Shape wanted, std::string_view axes) {
  const Shape got = shape_of(argument.view);
  if (argument.view.given() && !std::ranges::equal(got.sizes, wanted.sizes)) {
    fail(argument.name, ": got shape ", got, ", wanted ", wanted, " (", axes, ")");
  }
}

void require_shape(const Argument& argument, std::initializer_list<std::int64_t> wanted,
                   std::string_view axes) {
  require_shape(argument, Shape{{wanted.begin(), wanted.size()}}, axes);
}

int require_one_device(Arguments arguments) {
  const Argument& first = *arguments.begin();
  for (const auto& [name, view] : arguments) {
    if (view.given() && view.device != first.view.device) {
      fail(name, ": got an array on ", device_name(view.device), ", wanted it on ",
           device_name(first.view.device), " like ", first.name);
    }
  }
  return first.view.device;
}

void require_cpu(Arguments arguments) {
  for (const auto& [name, view] : arguments) {
    if (view.given() && view.device != cpu_device) {
      fail(name, ": got an array on ", device_name(view.device), ", wanted it on the CPU");
    }
  }
}

void require_disjoint(Arguments outputs, Arguments inputs) {
  for (const Argument& output : outputs) {
    if (!output.view.given()) continue;
    if (may_overlap_itself(output.view)) {
      fail(output.name, ": got strides under which its elements overlap, wanted each in its own ",
           "place (an expanded array cannot be written)");
    }
    const auto require_apart = [&](const Argument& other) {
      if (other.view.given() && may_overlap(output.view, other.view)) {
        fail(output.name, ": got memory that overlaps ", other.name, ", wanted memory of its own");
      }
    };
    std::for_each(outputs.begin(), &output, require_apart);
    std::ranges::for_each(inputs, require_apart);
  }
}

bool same_view(const View& a, const View& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.ndim != b.ndim) return false;
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

View unless_in_place(const View& input, const View& output) {
  return same_view(input, output) ? View{} : input;
}

}  // namespace lastbit
