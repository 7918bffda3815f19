// The gradients of the chunked gated delta rule, with the bits that autograd gives through HF
// eager, on the CPU or the GPU.
#pragma once

#include "lastbit/gdn.hpp"
#include "lastbit/simulate.hpp"

namespace lastbit {

using oracle::GdnGradients;

/// `upstream` holds the gradients of the output and of the final state; one that is not given
/// counts as zeros. Each of `gradients` has its input's dtype, and a missing initial state counts
/// as FP32 zeros. Nothing of the forward call is needed but its inputs, and there is no state pool.
/// Bad `cu_seqlens` are a ValueError on the CPU; on the GPU they make the gradients NaN.
Parity chunk_gated_delta_rule_backward(const GdnInputs& inputs, const GdnOutputs& upstream,
                                       const GdnGradients& gradients,
                                       const GdnOptions& options = {}, const Context& context = {});

/// What that would return for these arguments, without running it.
[[nodiscard]] Parity gdn_gradient_parity(const GdnInputs& inputs, const GdnOutputs& upstream,
                                         const GdnOptions& options = {});

namespace simulate {

/// The twin's gradients, on the CPU, with the operands and result of every matrix product rounded
/// to `operands`. Unless that is FP32, a solve is a product with the inverse. It follows any chunk
/// size up to `max_chunk_size`.
void gated_delta_rule_backward(const GdnInputs& inputs, const GdnOutputs& upstream,
                               const GdnGradients& gradients, const GdnOptions& options,
                               Format operands, const Context& context = {});

}  // namespace simulate
}  // namespace lastbit
