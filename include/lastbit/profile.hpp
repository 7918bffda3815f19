// Profiles: whose bits an op gives.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace lastbit {

/// One arithmetic. Inside its envelope a profile's bits never change.
enum class Profile : std::int32_t {
  hf_5_17_hopper,  ///< transformers 5.17 and later
  hf_4_57_hopper,  ///< transformers 4.57 to 5.16; CPU only
  invariant_1,     ///< a sequence's bits never depend on its batch mates or on packing
  fla_0_6_hopper,  ///< flash-linear-attention 0.6 with Triton 3.6; on a GPU, Hopper only
};

struct ProfileInfo {
  Profile profile;
  std::string_view name;
  std::string_view follows;  ///< whose bits it gives, as a phrase
  bool on_gpu;               ///< whether it has GPU kernels, in a build with CUDA
};

/// Every profile, in the enumerators' order.
[[nodiscard]] std::span<const ProfileInfo> profiles();

[[nodiscard]] std::span<const std::string_view> names_of(Profile any);
[[nodiscard]] std::string_view name_of(Profile profile);

}  // namespace lastbit
