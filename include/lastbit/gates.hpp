// The gates of the gated delta rule, with HF eager's bits, on the CPU or the GPU:
//
//   g = -exp(A_log) softplus(a + dt_bias)        beta = sigmoid(b)
#pragma once

#include <cstdint>
#include <optional>

#include "lastbit/context.hpp"
#include "lastbit/names.hpp"
#include "lastbit/request.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

/// How softplus is spelled up to x = 20. Above that it is x.
enum class Softplus : std::int32_t {
  log1p,  ///< log1p(exp(x)), as in torch's own and HF's GDN models
  log,    ///< log(1 + exp(x)), as in HF's KDA models
};
constexpr auto names_of(Softplus /*any*/) { return name_table("log1p", "log"); }

/// H counts the heads, and K the channels of a head where each has a gate of its own.
struct GateInputs {
  View a{};        ///< b's shape, or that with a last axis of K
  View b{};        ///< [B, T, H], [T, H] or [H]
  View a_log{};    ///< [H]
  View dt_bias{};  ///< [H], or [H K]
};

struct GateOutputs {
  View g{};     ///< a's shape, in FP32
  View beta{};  ///< b's shape and dtype
};

struct GateOptions {
  Softplus softplus = Softplus::log1p;
  /// With it, g = lower_bound sigmoid(exp(A_log) (a + dt_bias)), as in GLM-5.
  std::optional<double> lower_bound{};
  double beta_factor = 1;  ///< a factor on the rounded sigmoid; OLMo's is 2
};

Parity gdn_gates(const GateInputs& inputs, const GateOutputs& outputs,
                 const GateOptions& options = {}, const Context& context = {});

namespace oracle {

/// Softplus is exact, above 20 too.
void gdn_gates(const GateInputs& inputs, const GateOutputs& outputs,
               const GateOptions& options = {}, const Request<GateOutputs>& request = {},
               const Context& context = {});

}  // namespace oracle
}  // namespace lastbit
