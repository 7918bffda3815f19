#include "src/gdn/profiles.hpp"

#include <cmath>

#include "src/common/on_gpu.hpp"

namespace lastbit {
namespace {

bool measured_size(Index size) {
  return size == 64 || size == 96 || size == 128 || size == 192 || size == 256;
}

/// Whether the axes of `view` from `first` on have ever smaller strides.
bool in_row_major_order(const View& view, int first) {
  Index previous = 0;
  for (int axis = view.ndim - 1; axis >= first; --axis) {
    if (view.shape[axis] == 1) continue;
    if (view.strides[axis] <= previous) return false;
    previous = view.strides[axis];
  }
  return true;
}

/// Eager's l2norm adds in another order unless its input's last axis is the innermost in memory.
/// A cast to FP32 or an expansion of the heads puts it there.
bool norm_sees_rows(const View& x, const GdnOptions& options, const GdnSizes& sizes) {
  const bool cast = x.dtype != DType::float32 && options.profile == Profile::hf_5_17_hopper;
  if (cast || sizes.key_heads != sizes.value_heads) return true;
  for (int axis = 0; axis < 3; ++axis) {
    if (x.shape[axis] > 1 && x.strides[axis] != 0 && x.strides[axis] <= x.strides[3]) return false;
  }
  return x.strides[3] > 0;
}

std::string_view shape_gap(Rule rule, const GdnInputs& in, const GdnOptions& options,
                           const GdnSizes& sizes) {
  if (!measured_size(sizes.key_size) || !measured_size(sizes.value_size)) {
    return "head sizes other than 64, 96, 128, 192 and 256 are not covered";
  }
  if (options.l2norm &&
      !(norm_sees_rows(in.q, options, sizes) && norm_sees_rows(in.k, options, sizes))) {
    return "eager's l2norm adds in another order when the last axis of q or k is not innermost";
  }
  const Index heads = sizes.batch * sizes.value_heads;
  if (rule == Rule::chunked) {
    if (options.chunk_size != 64) return "chunk sizes other than 64 are not covered";
    if (heads == 1) return "with one head in all, eager's unbatched matmuls add in another order";
  } else {
    if (heads * sizes.value_size < 128) {
      return "with fewer than 128 state columns in all, eager sums them in another order";
    }
    if (in.initial_state.given() && !in_row_major_order(in.initial_state, 0)) {
      return "eager sums a transposed or broadcast initial state in another order";
    }
  }
  return {};
}

}  // namespace

std::string_view name_of(Profile profile) {
  switch (profile) {
    case Profile::hf_5_17_hopper: return "hf-5.17-hopper";
    case Profile::hf_4_57_hopper: return "hf-4.57-hopper";
    case Profile::invariant_1: return "invariant-1";
  }
  return "an unknown profile";
}

arith::GdnPlan plan_for(const GdnOptions& options, const GdnSizes& sizes, Index chunk_size) {
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(sizes.key_size)));
  return {.chunk = static_cast<int>(chunk_size),
          .scale = static_cast<float>(scale),
          .norm_in_input_dtype = options.profile == Profile::hf_4_57_hopper,
          .inverse_by_rows = options.profile == Profile::hf_4_57_hopper,
          .invariant = options.profile == Profile::invariant_1};
}

Parity envelope(Rule rule, const GdnInputs& inputs, const GdnOptions& options,
                const GdnSizes& sizes) {
  if (inputs.v.size() == 0) return {};
  if (const std::string_view gap = device_gap(inputs.q.device); !gap.empty()) return {gap};
  // invariant-1 is its own definition: it follows no eager, so no shape falls outside it.
  if (options.profile == Profile::invariant_1) return {};
  return {shape_gap(rule, inputs, options, sizes)};
}

}  // namespace lastbit
