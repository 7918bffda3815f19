// The RMS norms of a hybrid model's layers, with HF eager's bits, on the CPU or the GPU. Each
// normalises the last axis:
//
//   n = x / sqrt(mean(x^2) + eps)
#pragma once

#include <cstdint>

#include "lastbit/profile.hpp"
#include "lastbit/rope.hpp"

namespace lastbit {

/// How n meets its weight w. R rounds to x's dtype, and all else is FP32.
enum class NormRounding : std::int32_t {
  step,  ///< R(w R(n)); the outer R is left out if w has another dtype than x
  wide,  ///< w n
};
constexpr auto names_of(NormRounding /*any*/) { return name_table("step", "wide"); }

enum class Activation : std::int32_t { silu, sigmoid };
constexpr auto names_of(Activation /*any*/) { return name_table("silu", "sigmoid"); }

inline constexpr std::int64_t max_norm_size = 65536;

/// out = weight n activation(gate): the norm after the gated delta rule.
struct GatedNormInputs {
  View x{};       ///< 1 to 4 axes, the last of size D
  View gate{};    ///< x's shape
  View weight{};  ///< [D]
};

/// The defaults are Qwen3.5's. HF's KDA models take `sigmoid` and `wide`.
struct GatedNormOptions {
  double eps = 1e-6;
  Activation activation = Activation::silu;
  NormRounding rounding = NormRounding::step;
  Profile profile = Profile::hf_5_17_hopper;
};

/// `out` has x's shape and dtype, and may be x itself.
Parity gated_rms_norm(const GatedNormInputs& inputs, const View& out,
                      const GatedNormOptions& options = {}, const Context& context = {});

/// The attention layers' norm of each head of q and k, rounded to their dtype, and then RoPE in its
/// default recipe. q, k and the tables have one dtype.
struct NormRopeInputs {
  RopeInputs rope{};
  View q_weight{};  ///< [D]
  View k_weight{};  ///< given with k
};

/// The defaults are Qwen3.5's. Qwen3 takes no `one_plus_weight`, and `step`.
struct NormRopeOptions {
  double eps = 1e-6;
  bool one_plus_weight = true;  ///< w is 1 + weight, in FP32
  NormRounding rounding = NormRounding::wide;
  Profile profile = Profile::hf_5_17_hopper;
};

Parity norm_rope(const NormRopeInputs& inputs, const RopeOutputs& outputs,
                 const NormRopeOptions& options = {}, const Context& context = {});

namespace oracle {

// The rounding and the profile play no part.

void gated_rms_norm(const GatedNormInputs& inputs, const View& out,
                    const GatedNormOptions& options = {}, const Request<View>& request = {},
                    const Context& context = {});

void norm_rope(const NormRopeInputs& inputs, const RopeOutputs& outputs,
               const NormRopeOptions& options = {}, const Request<RopeOutputs>& request = {},
               const Context& context = {});

}  // namespace oracle
}  // namespace lastbit
