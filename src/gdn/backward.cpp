// The gradients of the chunked rule: their arguments, their envelope, and the choice of device.
#include "kernels/cpu/gdn/backward.hpp"

#include <algorithm>

#include "kernels/arith/gdn_backward.hpp"
#include "kernels/cuda/gdn/backward/backward.hpp"
#include "src/common/call.hpp"
#include "src/common/layouts.hpp"
#include "src/common/on_gpu.hpp"
#include "src/gdn/arguments.hpp"
#include "src/gdn/cublas_tables.hpp"
#include "src/gdn/profiles.hpp"

namespace lastbit {
namespace {

GdnBackwardProblem backward_problem(const GdnInputs& in, const GdnOutputs& upstream,
                                    const GdnGradients& gradients, const GdnOptions& options) {
  if (in.state_indices.given()) {
    fail("state_indices: got an array, wanted none: a state pool has no gradient");
  }
  const GdnSizes sizes = check_gdn_inputs(in, options, Floats::up_to_32);
  if (const ProfileRow& profile = row_of(options.profile); profile.pipeline != run_eager_pipeline) {
    fail("profile: got ", profile.info.name, ", which has no gradients, wanted one that has");
  }
  if (sizes.value_size == 0 || sizes.value_heads == 0) {
    fail("v: got shape ", shape_of(in.v), ", wanted at least one head of one channel");
  }
  const auto check = [&](const Argument& argument, Shape shape, std::string_view whose) {
    require_well_formed({argument});
    require_floats({argument}, Floats::up_to_32);
    require_one_device({{"q", in.q}, argument});
    require_shape(argument, shape, whose);
  };
  const std::array state{sizes.sequences, sizes.value_heads, sizes.key_size, sizes.value_size};
  check({"grad_out", upstream.out}, shape_of(in.v), "v's shape");
  check({"grad_final_state", upstream.final_state}, {state}, "N, Hv, K, V");

  const Arguments inputs{{"q", in.q},
                         {"k", in.k},
                         {"v", in.v},
                         {"g", in.g},
                         {"beta", in.beta},
                         {"initial_state", in.initial_state},
                         {"cu_seqlens", in.cu_seqlens},
                         {"grad_out", upstream.out},
                         {"grad_final_state", upstream.final_state}};
  const Arguments outputs{
      {"q's gradient", gradients.q},       {"k's gradient", gradients.k},
      {"v's gradient", gradients.v},       {"g's gradient", gradients.g},
      {"beta's gradient", gradients.beta}, {"initial_state's gradient", gradients.initial_state}};
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const View& input = inputs.begin()[i].view;
    check(outputs.begin()[i], input.given() ? shape_of(input) : Shape{state}, "its input's shape");
    require_dtype(outputs.begin()[i], input.given() ? input.dtype : DType::float32,
                  "its input's dtype");
  }
  require_disjoint(outputs, inputs);
  return {{in, upstream, sizes, options.l2norm}, gradients};
}

void protect(Call& call, const GdnGradients& gradients) {
  const auto& [q, k, v, g, beta, state] = gradients;
  call.protect({q, k, v, g, beta, state});
}

/// The options whose arithmetic the gradients take. Only two profiles have their own.
GdnOptions followed(GdnOptions options) {
  if (options.profile != Profile::invariant_1) options.profile = Profile::hf_5_17_hopper;
  return options;
}

/// Whether a state's rows follow each other in memory, with no other axis in between. Broadcast
/// axes do not count.
bool has_rows_in_order(const View& state) {
  Index inner = 0;
  for (int axis = 3; axis >= 0; --axis) {
    if (state.shape[axis] == 1 || state.strides[axis] == 0) continue;
    if (state.strides[axis] <= inner) return false;
    if (axis >= 2) inner = state.strides[axis];
  }
  return true;
}

/// Whether cuBLAS may keep a -0 in a^T b, with a result of [rows, cols], in a batch of `count`,
/// or with `or_fewer` in any smaller one.
bool may_keep_zero(Index rows, Index cols, Index count, bool or_fewer) {
  const Index piece = std::min(count, arith::largest_piece);
  const Index last_piece = count % arith::largest_piece;
  return std::ranges::any_of(cublas::keeping_batches, [&](const cublas::Batches& batches) {
    const auto has = [&](Index n) { return batches.first <= n && (or_fewer || n <= batches.last); };
    return batches.layout == cublas::Layout::columns_rows && batches.rows == rows &&
           batches.cols == cols && (has(piece) || has(last_piece));
  });
}

/// The same for W^T d_delta, whose layout is not in the table. It was seen to keep a -0 only at
/// these sizes.
bool state_may_keep_zero(const GdnSizes& sizes, Index heads) {
  return heads >= 45 && (std::max(sizes.key_size, sizes.value_size) == 256 ||
                         (sizes.key_size == 96 && sizes.value_size == 128));
}

/// The same for k_to_end d_state, which is deeper than the table's products. Its -0 reaches v's
/// gradient only if nothing is added to it: the output has no gradient, and there is one chunk.
bool delta_may_keep_zero(const GdnInputs& in, const GdnOutputs& upstream, const GdnSizes& sizes) {
  constexpr Index fewest_heads = 63;  // for which it was seen, at any head sizes
  const bool one_chunk = in.cu_seqlens.given() || sizes.tokens <= arith::gradient_chunk;
  return !upstream.out.given() && one_chunk && sizes.batch * sizes.value_heads >= fewest_heads;
}

/// The twin takes every product for a chain that ends by adding +0. arith/products.hpp says where
/// cuBLAS does not.
std::string_view product_gap(const GdnInputs& in, const GdnOutputs& upstream,
                             const GdnSizes& sizes) {
  constexpr Index chunk = arith::gradient_chunk;
  const bool packed = in.cu_seqlens.given();
  const Index heads = sizes.batch * sizes.value_heads;
  const Index matrices = heads * ceil_div(sizes.tokens, chunk);
  if (arith::is_lone(heads - 1, heads) ||
      (packed ? matrices > arith::largest_piece : arith::is_lone(matrices - 1, matrices))) {
    return "cuBLAS multiplies the last of 65,535 n + 1 matrices in another order";
  }
  // Any other product's -0 is lost in a sum before it reaches a gradient.
  const bool in_state = in.initial_state.given() && state_may_keep_zero(sizes, heads);
  const bool in_v = may_keep_zero(chunk, sizes.value_size, heads, false) ||
                    delta_may_keep_zero(in, upstream, sizes);
  const bool in_k = sizes.key_heads == sizes.value_heads &&
                    may_keep_zero(sizes.key_size, chunk, matrices, packed);
  if (in_state || in_v || in_k) {
    return "at this batch size, a gradient that underflows may be -0 in eager and +0 here";
  }
  return {};
}

/// What the gradients' envelope lacks of the forward pass's.
std::string_view gradient_gap(const GdnInputs& in, const GdnOutputs& upstream, Profile profile,
                              const GdnSizes& sizes) {
  if (profile == Profile::invariant_1) return {};
  if (profile != Profile::hf_5_17_hopper) {
    return "this profile has no gradients of its own, so they are those of hf-5.17-hopper";
  }
  if (sizes.value_heads >= arith::large_group * sizes.key_heads) {
    return "eager adds the gradients of 64 or more heads in a group in another order";
  }
  // The state's gradient takes its layout from upstream, or where that is broadcast, from the
  // state.
  if (!has_rows_in_order(upstream.final_state) ||
      (is_broadcast(upstream.final_state) && !has_rows_in_order(in.initial_state))) {
    return "eager sums a transposed gradient of the final state in another order";
  }
  return product_gap(in, upstream, sizes);
}

}  // namespace

Parity gdn_gradient_parity(const GdnInputs& inputs, const GdnOutputs& upstream,
                           const GdnOptions& options) {
  const GdnSizes sizes = backward_problem(inputs, upstream, {}, options).sizes;
  const Parity forward = envelope(Rule::chunked, inputs, followed(options), sizes);
  if (!forward.promised()) return forward;
  return {gradient_gap(inputs, upstream, options.profile, sizes)};
}

Parity chunk_gated_delta_rule_backward(const GdnInputs& inputs, const GdnOutputs& upstream,
                                       const GdnGradients& gradients, const GdnOptions& options,
                                       const Context& context) {
  Call call(context);
  const GdnBackwardProblem problem = backward_problem(inputs, upstream, gradients, options);
  protect(call, gradients);
  const arith::GdnPlan plan = plan_for(followed(options), problem, arith::gradient_chunk);
  if (inputs.q.device == cpu_device) {
    cpu::chunked_gdn_backward(problem, plan, context);
  } else {
    on_gpu([&](auto) { cuda::chunked_gdn_backward(problem, plan, context); });
  }
  return gdn_gradient_parity(inputs, upstream, options);
}

void simulate::gated_delta_rule_backward(const GdnInputs& inputs, const GdnOutputs& upstream,
                                         const GdnGradients& gradients, const GdnOptions& options,
                                         Format operands, const Context& context) {
  Call call(context);
  require_cpu({{"q", inputs.q}});
  require_enum("operands", operands);
  const GdnBackwardProblem problem = backward_problem(inputs, upstream, gradients, options);
  if (options.chunk_size > max_chunk_size) {
    fail("chunk_size: got ", options.chunk_size, ", wanted at most ", max_chunk_size);
  }
  protect(call, gradients);
  const arith::GdnPlan plan = plan_for(followed(options), problem, options.chunk_size);
  cpu::chunked_gdn_backward(problem, plan, context, operands);
}

}  // namespace lastbit
