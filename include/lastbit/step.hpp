// One token's step through a GDN layer, from its input projections to its output projection:
//
//   q, k, v = causal_conv1d(x);   g, beta = gdn_gates(a, b)
//   out = gated_rms_norm(recurrent_gated_delta_rule(q, k, v, g, beta), z)
//
// It has the bits of those four ops, with SiLU and l2norm. On a Hopper GPU a model's usual call is
// one kernel; docs/serving.md has the conditions.
#pragma once

#include "lastbit/gates.hpp"
#include "lastbit/gdn.hpp"
#include "lastbit/norm.hpp"

namespace lastbit {

/// K and V are the state's, and Hk follows from C = 2 Hk K + Hv V.
struct StepInputs {
  View x{};            ///< [B, C]: q, k and v before the convolution, one after the other
  View a{};            ///< [B, Hv], or [B, Hv, K] for a gate on each channel
  View b{};            ///< [B, Hv]
  View z{};            ///< [B, Hv, V], the norm's gate
  View conv_state{};   ///< [slots, C, L], updated in place
  View state{};        ///< [slots, Hv, K, V], updated in place
  View conv_weight{};  ///< [C, W]
  View a_log{};        ///< [Hv]
  View dt_bias{};      ///< [Hv], or [Hv K]
  View norm_weight{};  ///< [V]
  View conv_bias{};    ///< optional, [C]
  /// Optional: each row's slot in both states, as in `GdnInputs`. Without it there are B slots.
  View state_indices{};
  PoolFormat pool{};
};

struct StepOptions {
  GateOptions gates{};
  GatedNormOptions norm{};  ///< its profile is the rule's too
  std::optional<double> scale{};
};

/// What `gdn_decode_step` would return.
[[nodiscard]] Parity step_parity(const StepInputs& inputs, const StepOptions& options = {});

/// `out` is [B, Hv, V], in x's dtype.
Parity gdn_decode_step(const StepInputs& inputs, const View& out, const StepOptions& options = {},
                       const Context& context = {});

}  // namespace lastbit
