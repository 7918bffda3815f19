// How an op runs, what it reports and what it throws.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string_view>

namespace lastbit {

/// A wrong shape, device, overlap or value. Nothing has been written when it is thrown.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A wrong dtype. Nothing has been written when it is thrown.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The CUDA runtime refused a call, or this build has no CUDA kernels.
struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// None of these settings changes a bit of a result.
struct Context {
  /// The cudaStream_t that GPU work is queued on. No op waits for it.
  void* stream = nullptr;
  /// CPU threads; 0 takes LASTBIT_NUM_THREADS, or else every core that the process may use.
  int threads = 0;
  /// Returns GPU scratch memory, aligned to 256 bytes and valid for the work queued on `stream`
  /// during the call. Called once at most. Without it lastbit uses cudaMallocAsync.
  std::function<void*(std::size_t bytes)> allocate{};
  /// Called on the calling thread, about ten times a second, with the share of long CPU work that
  /// is done. An exception thrown from it stops the work and reaches the caller.
  std::function<void(double done)> progress{};
  /// A CPU op that fails or is stopped puts back what its outputs held, from a copy. Set this to
  /// save that copy where their contents do not matter. Arrays updated in place are still put back.
  bool disposable_outputs = false;
};

/// Whether a call lies inside its profile's envelope.
struct Parity {
  /// Empty inside the envelope; otherwise why eager's bits are not promised.
  std::string_view gap{};

  [[nodiscard]] constexpr bool promised() const { return gap.empty(); }
};

[[nodiscard]] std::string_view version();

/// False when the library was built without nvcc.
[[nodiscard]] bool built_with_cuda();

/// The instruction set that CPU code picked at run time: "avx512", "avx2" or "baseline".
[[nodiscard]] std::string_view cpu_instruction_set();

}  // namespace lastbit
