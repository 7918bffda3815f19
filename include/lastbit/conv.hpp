// The causal depthwise convolution that feeds the gated delta rule, with HF eager's bits.
#pragma once

#include <cstdint>

#include "lastbit/context.hpp"
#include "lastbit/request.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

inline constexpr std::int64_t max_conv_width = 8;

/// out[b, c, t] = silu(bias[c] + sum_j weight[c, j] x[b, c, t - (W - 1) + j]).
struct ConvInputs {
  View x{};       ///< [B, C, T]
  View weight{};  ///< [C, W]; the convolution runs in this dtype
  View bias{};    ///< optional, [C], in the weight's dtype
  /// Optional, [N, C, L] for N sequences, with W - 1 <= L <= max_conv_width: the inputs before x,
  /// oldest first. Zeros stand in without it.
  View state{};
  bool silu = true;
  /// Optional integers rising from 0 to T, with B = 1. Each sequence gets the bits that it would
  /// get alone. Bad offsets are a ValueError on the CPU; on the GPU they put NaN in `out`.
  View cu_seqlens{};
  /// Optional, N distinct integers: each sequence's slot in a pool [slots, C, L], which must be
  /// both the old and the new state. A negative index or `padding_slot` is padding: no slot is
  /// touched and its output is zero. One past the pool is a ValueError on the CPU; on the GPU its
  /// output is NaN.
  View state_indices{};
  std::int64_t padding_slot = -1;
};

struct ConvOutputs {
  View out{};    ///< [B, C, T] in x's dtype
  View state{};  ///< optional: the last L inputs, x included; may be the input state itself
};

/// What `causal_conv1d` would return for valid inputs.
[[nodiscard]] Parity conv_parity(const ConvInputs& inputs);

Parity causal_conv1d(const ConvInputs& inputs, const ConvOutputs& outputs,
                     const Context& context = {});

namespace oracle {

/// The output alone: the new state is a copy of inputs.
void causal_conv1d(const ConvInputs& inputs, const View& out, const Request<View>& request = {},
                   const Context& context = {});

}  // namespace oracle
}  // namespace lastbit
