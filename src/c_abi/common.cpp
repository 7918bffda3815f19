#include "src/c_abi/common.hpp"
#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <span>

namespace lastbit::c_abi {
namespace {

/// Any more is taken for a `size` that was never set.
constexpr std::size_t max_struct_size = 4096;

static_assert(numbered(DType::int64, LASTBIT_INT64 - LASTBIT_BFLOAT16) &&
              max_dims == LASTBIT_MAX_DIMS);

// A fixed buffer, so that reporting a failure cannot fail.
thread_local std::array<char, 2048> message{};

lastbit_status failure(lastbit_status status, std::string_view why) noexcept {
  say(why);
  return status;
}

}  // namespace

std::size_t checked_size(std::string_view name, const void* given, std::size_t first_size) {
  if (given == nullptr) fail(name, ": got a null pointer, wanted a struct");
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size < first_size || size > max_struct_size || size % alignof(std::size_t) != 0) {
    fail(name, "->size: got ", size, ", wanted the struct's sizeof, which is ", first_size,
         " or more");
  }
  return size;
}

void read_bytes(std::string_view name, const void* given, std::size_t first_size, void* to,
                std::size_t known) {
  const std::span bytes(static_cast<const unsigned char*>(given),
                        checked_size(name, given, first_size));
  const std::size_t shared = std::min(bytes.size(), known);
  if (std::ranges::any_of(bytes.subspan(shared), [](unsigned char byte) { return byte != 0; })) {
    fail(name, ": got a field that is newer than lastbit ", version(), ", wanted zeros after byte ",
         known);
  }
  std::memcpy(to, given, shared);
}

View view_of(std::string_view name, const lastbit_array* array) {
  if (array == nullptr) return {};
  if (array->dtype < LASTBIT_BFLOAT16 || array->dtype > LASTBIT_INT64) {
    fail<TypeError>(name, ": got dtype number ", array->dtype,
                    ", wanted LASTBIT_BFLOAT16 (1) to LASTBIT_INT64 (6)");
  }
  if (array->ndim < 0 || array->ndim > max_dims) {
    fail(name, ": got ", array->ndim, " axes, wanted 0 to ", max_dims);
  }
  if (array->device < LASTBIT_CPU || array->device > INT32_MAX) {
    fail(name, ": got device ", array->device, ", wanted LASTBIT_CPU or LASTBIT_CUDA_0 + n");
  }
  View view{array->data, static_cast<DType>(array->dtype - LASTBIT_BFLOAT16),
            static_cast<int>(array->device - LASTBIT_CUDA_0), array->ndim};
  if (!view.given()) fail(name, ": got a null pointer, wanted one element");
  std::uint64_t row_major = 1;  // unsigned: an absurd shape is refused when it is used
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    view.shape[axis] = array->shape[axis];
    view.strides[axis] =
        array->strides != nullptr ? array->strides[axis] : static_cast<std::int64_t>(row_major);
    row_major *= static_cast<std::uint64_t>(array->shape[axis]);
  }
  return view;
}

Settings::Settings(const lastbit_options* given) {
  if (given == nullptr) return;
  const auto options = read_struct("options", given, LASTBIT_SIZE_THROUGH(lastbit_options, stream));
  if (options.threads < 0) fail("threads: got ", options.threads, ", wanted 0 or more");
  precision = options.oracle_bits;
  context.threads = options.threads;
  context.stream = options.stream;
}

void say(std::string_view text) noexcept {
  message[text.copy(message.data(), message.size() - 1)] = 0;
}

void report(const Parity& parity, std::int32_t* promised) {
  say(parity.gap);
  if (promised != nullptr) *promised = parity.promised() ? 1 : 0;
}

lastbit_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const ValueError& error) {
    return failure(LASTBIT_VALUE_ERROR, error.what());
  } catch (const TypeError& error) {
    return failure(LASTBIT_TYPE_ERROR, error.what());
  } catch (const CudaError& error) {
    return failure(LASTBIT_CUDA_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return failure(LASTBIT_OUT_OF_MEMORY, "ran out of memory");
  } catch (const std::exception& error) {
    return failure(LASTBIT_INTERNAL_ERROR, error.what());
  } catch (...) {
    return failure(LASTBIT_INTERNAL_ERROR, "an unknown failure");
  }
}

}  // namespace lastbit::c_abi

const char* lastbit_message() { return lastbit::c_abi::message.data(); }

const char* lastbit_version() { return LASTBIT_VERSION; }
