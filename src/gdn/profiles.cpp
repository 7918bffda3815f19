#include "src/gdn/profiles.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "src/common/layouts.hpp"
#include "src/common/on_gpu.hpp"
#include "src/gdn/cublas.hpp"

namespace lastbit {
namespace {

/// Eager's l2norm adds in another order unless its input's last axis is the innermost in memory.
/// A cast to FP32 or an expansion of the heads puts it there. With a gate for each channel, the
/// chunked rule always puts it there, and the recurrent rule's cast does not.
bool norm_sees_rows(Rule rule, const GdnInputs& in, const View& x, const GdnOptions& options,
                    const GdnSizes& sizes) {
  const bool cast = x.dtype != DType::float32 && !row_of(options.profile).plan.norm_in_input_dtype;
  const bool copied = has_channel_gates(in) ? rule == Rule::chunked : cast;
  return copied || sizes.key_heads != sizes.value_heads || has_last_axis_innermost(x);
}

std::string_view eager_gap(Rule rule, const GdnInputs& in, const GdnOptions& options,
                           const GdnSizes& sizes) {
  if (!cublas::is_measured(sizes)) {
    return "head sizes other than 64, 96, 128, 192 and 256 are not covered";
  }
  if (options.l2norm && !(norm_sees_rows(rule, in, in.q, options, sizes) &&
                          norm_sees_rows(rule, in, in.k, options, sizes))) {
    return "eager's l2norm adds in another order when the last axis of q or k is not innermost";
  }
  const Index heads = sizes.batch * sizes.value_heads;
  if (rule == Rule::chunked) {
    if (options.chunk_size != 64) return "chunk sizes other than 64 are not covered";
    if (heads == 1) return "with one head in all, eager's unbatched matmuls add in another order";
    if (cublas::depends_on_rare_layout(in, sizes, row_of(options.profile).plan)) {
      return "at this number of heads, eager's matmuls depend on the strides of q, k or the state";
    }
  } else {
    if (heads * sizes.value_size < 128) {
      return "with fewer than 128 state columns in all, eager sums them in another order";
    }
    if (!in_row_major_order(in.initial_state)) {
      return "eager sums a transposed or broadcast initial state in another order";
    }
  }
  return {};
}

/// A profile that is its own definition follows no eager, so no shape falls outside it.
std::string_view no_gap(Rule /*rule*/, const GdnInputs& /*in*/, const GdnOptions& /*options*/,
                        const GdnSizes& /*sizes*/) {
  return {};
}

constexpr std::array rows{
    ProfileRow{.info = {Profile::hf_5_17_hopper, "hf-5.17-hopper",
                        "HF eager of transformers 5.17 and later, on Hopper", /*on_gpu=*/true},
               .envelope = eager_gap},
    ProfileRow{.info = {Profile::hf_4_57_hopper, "hf-4.57-hopper",
                        "HF eager of transformers 4.57 to 5.16, on Hopper", /*on_gpu=*/false},
               .envelope = eager_gap,
               .plan = {.norm_in_input_dtype = true, .inverse_by_rows = true}},
    ProfileRow{.info = {Profile::invariant_1, "invariant-1",
                        "hf-5.17-hopper's orders for a mid-sized batch, whatever the batch",
                        /*on_gpu=*/true},
               .envelope = no_gap,
               .plan = {.invariant = true}},
    ProfileRow{.info = {Profile::fla_0_6_hopper, "fla-0.6-hopper",
                        "flash-linear-attention 0.6 with Triton 3.6, on Hopper", /*on_gpu=*/true},
               .envelope = fla_gap,
               .plan = {.invariant = true},
               .pipeline = run_fla_pipeline},
};

template <class Field>
constexpr auto column(const Field& field) {
  std::array<decltype(field(rows[0])), rows.size()> values{};
  std::ranges::transform(rows, values.begin(), field);
  return values;
}

constexpr auto infos = column([](const ProfileRow& row) { return row.info; });
constexpr auto names = column([](const ProfileRow& row) { return row.info.name; });
static_assert(std::ranges::all_of(rows,
                                  [](const ProfileRow& row) {
                                    return &row - rows.data() == static_cast<int>(row.info.profile);
                                  }),
              "the rows are in the enumerators' order");

}  // namespace

std::span<const ProfileInfo> profiles() { return infos; }

std::span<const std::string_view> names_of(Profile /*any*/) { return names; }

std::string_view name_of(Profile profile) {
  const auto number = static_cast<std::size_t>(profile);
  return number < names.size() ? names[number] : "an unknown profile";
}

const ProfileRow& row_of(Profile profile) { return rows[static_cast<std::size_t>(profile)]; }

arith::GdnPlan plan_for(const GdnOptions& options, const GdnProblem& problem, Index chunk_size) {
  const GdnSizes& sizes = problem.sizes;
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(sizes.key_size)));
  arith::GdnPlan plan = row_of(options.profile).plan;
  plan.chunk = static_cast<int>(chunk_size);
  plan.scale = static_cast<float>(scale);
  if (has_channel_gates(problem.in)) plan.inverse_by_rows = true;  // as in every release
  if (!plan.invariant && chunk_size == arith::eager_chunk && cublas::is_measured(sizes)) {
    plan.products = cublas::choices(problem.in, sizes, plan);
  }
  return plan;
}

Parity envelope(Rule rule, const GdnInputs& inputs, const GdnOptions& options,
                const GdnSizes& sizes) {
  if (inputs.v.size() == 0) return {};
  if (const std::string_view gap = device_gap(inputs.q.device); !gap.empty()) return {gap};
  return {row_of(options.profile).envelope(rule, inputs, options, sizes)};
}

}  // namespace lastbit
