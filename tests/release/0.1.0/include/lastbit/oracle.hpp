// The mathematics of each op, from its definition, in double or wider arithmetic. The oracles share
// no arithmetic with the twins. They run on the CPU and take any float dtype, FP64 included; each
// result is rounded once, to nearest even, to the dtype of its output.
#pragma once

#include <cstdint>

#include "lastbit/conv.hpp"
#include "lastbit/gdn.hpp"
#include "lastbit/rope.hpp"
#include "lastbit/simulate.hpp"

namespace lastbit::oracle {

/// How to compute an op's `Outputs`.
template <class Outputs>
struct Request {
  /// Significant bits of the working arithmetic: 53 (double), 113, 256 or 512.
  int precision = 53;
  /// Optional FP64 arrays shaped like the outputs. They receive the oracle's own absolute error,
  /// before the rounding to the output's dtype, as found by a second run at the next precision.
  Outputs errors{};
};

inline constexpr std::int64_t max_matrix_size = 1024;
/// An error estimate keeps every result at the higher precision, so it has a limit of its own.
inline constexpr std::int64_t max_estimated_elements = std::int64_t{1} << 24;

/// The recipe's roundings play no part, except `round_tables`: it defines which tables are meant.
void rope(const RopeInputs& inputs, const RopeOutputs& outputs, const RopeRecipe& recipe = {},
          const Request<RopeOutputs>& request = {}, const Context& context = {});

void rope_backward(const RopeInputs& grads, const RopeOutputs& outputs,
                   const RopeRecipe& recipe = {}, const Request<RopeOutputs>& request = {},
                   const Context& context = {});

/// Token by token. Of the options it takes `l2norm` and `scale`; it takes no state pool.
void gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                      const GdnOptions& options = {}, const Request<GdnOutputs>& request = {},
                      const Context& context = {});

/// Each is optional, and shaped like its input.
struct GdnGradients {
  View q{};
  View k{};
  View v{};
  View g{};
  View beta{};
  View initial_state{};
};

/// `upstream` holds the gradients of the output and, optionally, of the final state.
void gated_delta_rule_backward(const GdnInputs& inputs, const GdnOutputs& upstream,
                               const GdnGradients& gradients, const GdnOptions& options = {},
                               const Request<GdnGradients>& request = {},
                               const Context& context = {});

/// The chunked form's stages, in double.
void gated_delta_rule_stages(const GdnInputs& inputs, const simulate::Stages& stages,
                             const GdnOptions& options = {}, const Context& context = {});

// Below, A is I plus the strictly lower part of each [n, n] matrix of l.

/// out = A^-1
void tri_inverse(const View& l, const View& out, const Request<View>& request = {},
                 const Context& context = {});

/// out = A^-1 b, for b of shape [..., n, m] with l's leading axes.
void tri_solve(const View& l, const View& b, const View& out, const Request<View>& request = {},
               const Context& context = {});

/// out = |A| |A^-1| in the infinity norm; `out` has l's leading axes.
void condition_number(const View& l, const View& out, const Request<View>& request = {},
                      const Context& context = {});

/// The output alone: the new state is a copy of inputs.
void causal_conv1d(const ConvInputs& inputs, const View& out, const Request<View>& request = {},
                   const Context& context = {});

}  // namespace lastbit::oracle
