// The one place that knows whether this build has CUDA kernels.
#pragma once

#include "kernels/cuda/common/device.hpp"
#include "lastbit/context.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

/// Calls `launch`, a generic lambda with one unused parameter. A CPU-only build never instantiates
/// its body, so it links without the kernels.
template <class Launch>
void on_gpu([[maybe_unused]] const Launch& launch) {
  if constexpr (LASTBIT_HAS_CUDA != 0) {
    launch(0);
  } else {
    throw CudaError(
        "got arrays on a GPU, but this build of lastbit is CPU-only: it was built without nvcc. "
        "Move the arrays to the CPU, which gives the same bits, or rebuild with the CUDA Toolkit");
  }
}

/// Why parity is not promised on this device; empty on the CPU and on Hopper.
inline std::string_view device_gap(int device) {
  bool measured = true;
  if (device != cpu_device) on_gpu([&](auto) { measured = cuda::is_hopper(device); });
  return measured ? ""
                  : "this GPU is not a Hopper (H100, H200), so its eager may add in other orders";
}

}  // namespace lastbit
