// What host code asks about a GPU.
#pragma once

namespace lastbit::cuda {

/// Whether the device has compute capability 9.x, the family that the profiles were measured on.
bool is_hopper(int device);

}  // namespace lastbit::cuda
