// The gates' checked arguments: what src/ hands to the oracle, the twin and the kernel.
#pragma once

#include "lastbit/gates.hpp"
#include "support/index.hpp"

namespace lastbit {

/// One element of g.
struct GatePlace {
  Index row;
  Index token;
  Index head;
  Index channel;
};

struct GatesProblem {
  GateInputs in;    ///< a is [B, T, H, K], with K = 1 for one gate to a head, and b is [B, T, H]
  GateOutputs out;  ///< likewise
  Softplus softplus = Softplus::log1p;
  bool bounded = false;
  double lower_bound = 0;
  double beta_factor = 1;

  /// Element number `flat` of g, in row-major order.
  [[nodiscard]] constexpr GatePlace place(Index flat) const {
    const Index gate = flat / in.a.shape[3];
    const Index token = gate / in.a.shape[2];
    return {token / in.a.shape[1], token % in.a.shape[1], gate % in.a.shape[2],
            flat % in.a.shape[3]};
  }

  [[nodiscard]] constexpr Index bias_offset(const GatePlace& at) const {
    return in.dt_bias.offset(at.head * in.a.shape[3] + at.channel);
  }
};

}  // namespace lastbit
