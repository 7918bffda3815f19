#include <algorithm>
#include <cmath>

#include "src/gdn/arguments.hpp"

#include "src/common/sequences.hpp"

namespace lastbit {
namespace {

void check_speculation(const GdnProblem& problem) {
  const Index width = problem.in.state_indices.shape[1];
  const View& counts = problem.in.accepted_tokens;
  for (Index n = 0; n < problem.sizes.sequences; ++n) {
    if (const Index length = problem.sequence(n).length; length > width) {
      fail("state_indices: got ", width, " slots for sequence ", n, ", wanted one for each of its ",
           length, " tokens");
    }
    const Index accepted = counts.given() ? load_index(counts, counts.offset(n)) : 1;
    if (accepted < 1 || accepted > width) {
      fail("accepted_tokens: got ", accepted, " at index ", n, ", wanted 1 to ", width);
    }
  }
}

void check_pool_shapes(const GdnInputs& in, const GdnSizes& sizes) {
  require_enum("state_layout", in.pool.layout);
  const View& indices = in.state_indices;
  if (stores_each_token(in)) {
    const Index least = in.cu_seqlens.given() ? 1 : std::max<Index>(sizes.tokens, 1);
    require_shape({"state_indices", indices}, {sizes.sequences, std::max(indices.shape[1], least)},
                  "one for each sequence and token");
    require_shape({"accepted_tokens", in.accepted_tokens}, {sizes.sequences},
                  "one for each sequence");
  } else {
    require_shape({"state_indices", indices}, {sizes.sequences}, "one for each sequence");
    if (in.accepted_tokens.given()) {
      fail("accepted_tokens: got an array, wanted state_indices of [sequences, tokens] with it");
    }
  }
  if (indices.given() && !in.initial_state.given()) {
    fail("initial_state: got nothing, wanted the pool that state_indices points into");
  }
  if (!indices.given() && in.pool != PoolFormat{}) {
    fail("state_indices: got nothing, wanted them with a pool's layout, dtype or padding slot");
  }
}

View transposed(View state) {
  std::swap(state.shape[2], state.shape[3]);
  std::swap(state.strides[2], state.strides[3]);
  return state;
}

void require_state_shape(const Argument& state, const GdnInputs& in, const GdnSizes& sizes) {
  const Index rows = in.state_indices.given() ? in.initial_state.shape[0] : sizes.sequences;
  if (in.pool.layout == StateLayout::vk) {
    return require_shape(state, {rows, sizes.value_heads, sizes.value_size, sizes.key_size},
                         "N, Hv, V, K");
  }
  require_shape(state, {rows, sizes.value_heads, sizes.key_size, sizes.value_size}, "N, Hv, K, V");
}

}  // namespace

GdnSizes gdn_sizes(const GdnInputs& in) {
  require_given({{"q", in.q}, {"k", in.k}, {"v", in.v}, {"g", in.g}, {"beta", in.beta}});
  require_well_formed({{"initial_state", in.initial_state},
                       {"cu_seqlens", in.cu_seqlens},
                       {"state_indices", in.state_indices},
                       {"accepted_tokens", in.accepted_tokens}});
  require_ndim({"q", in.q}, 4, "[B, T, Hk, K]");
  require_ndim({"v", in.v}, 4, "[B, T, Hv, V]");
  const GdnSizes sizes{.batch = in.q.shape[0],
                       .tokens = in.q.shape[1],
                       .sequences = count_sequences({"q", in.q}, in.cu_seqlens),
                       .key_heads = in.q.shape[2],
                       .value_heads = in.v.shape[2],
                       .key_size = in.q.shape[3],
                       .value_size = in.v.shape[3]};
  require_shape({"k", in.k}, shape_of(in.q), "q's shape");
  require_shape({"v", in.v}, {sizes.batch, sizes.tokens, sizes.value_heads, sizes.value_size},
                "B, T, Hv, V");
  const std::array gates{sizes.batch, sizes.tokens, sizes.value_heads, sizes.key_size};
  const Shape of_heads{std::span(gates).first(3)};
  if (has_channel_gates(in)) {
    require_shape({"g", in.g}, {gates}, "B, T, Hv, K");
  } else {
    require_shape({"g", in.g}, of_heads, "B, T, Hv");
  }
  require_shape({"beta", in.beta}, of_heads, "B, T, Hv");
  if (sizes.value_heads > 0 && (sizes.key_heads == 0 || sizes.value_heads % sizes.key_heads != 0)) {
    fail("v: got ", sizes.value_heads, " heads, wanted a multiple of k's ", sizes.key_heads);
  }
  if (sizes.key_size < 1 || sizes.key_size > max_head_size) {
    fail("q: got a head size of ", sizes.key_size, ", wanted 1 to ", max_head_size);
  }
  if (sizes.value_size > max_head_size) {
    fail("v: got a head size of ", sizes.value_size, ", wanted at most ", max_head_size);
  }
  check_pool_shapes(in, sizes);
  require_state_shape({"initial_state", in.initial_state}, in, sizes);
  return sizes;
}

GdnSizes check_gdn_inputs(const GdnInputs& in, const GdnOptions& options, Floats floats,
                          Gates gates) {
  const GdnSizes sizes = gdn_sizes(in);
  if (has_channel_gates(in) && gates == Gates::of_heads) {
    fail("g: got shape ", shape_of(in.g),
         ", wanted [B, T, Hv]: gradients and stages take no gate for each channel");
  }
  require_floats({{"q", in.q},
                  {"k", in.k},
                  {"v", in.v},
                  {"g", in.g},
                  {"beta", in.beta},
                  {"initial_state", in.initial_state}},
                 floats);
  require_integers({{"cu_seqlens", in.cu_seqlens},
                    {"state_indices", in.state_indices},
                    {"accepted_tokens", in.accepted_tokens}});
  const int device = require_one_device({{"q", in.q},
                                         {"k", in.k},
                                         {"v", in.v},
                                         {"g", in.g},
                                         {"beta", in.beta},
                                         {"initial_state", in.initial_state},
                                         {"cu_seqlens", in.cu_seqlens},
                                         {"state_indices", in.state_indices},
                                         {"accepted_tokens", in.accepted_tokens}});
  require_enum("profile", options.profile);
  if (options.chunk_size < 1) fail("chunk_size: got ", options.chunk_size, ", wanted at least 1");
  if (options.scale && !std::isfinite(*options.scale)) {
    fail("scale: got ", *options.scale, ", wanted a finite number");
  }
  if (device == cpu_device) {
    if (in.cu_seqlens.given()) check_offsets(in.cu_seqlens, "q", sizes.tokens);
    if (in.state_indices.given())
      check_slots(in.state_indices, in.initial_state.shape[0], in.pool.padding_slot);
    if (stores_each_token(in)) check_speculation({in, {}, sizes});
  }
  return sizes;
}

GdnProblem gdn_problem(const GdnInputs& in, const GdnOutputs& out, const GdnOptions& options,
                       Floats floats, Gates gates) {
  const GdnSizes sizes = check_gdn_inputs(in, options, floats, gates);
  require_given({{"out", out.out}});
  require_well_formed({{"final_state", out.final_state}});
  require_floats({{"out", out.out}, {"final_state", out.final_state}}, floats);
  require_one_device({{"q", in.q}, {"out", out.out}, {"final_state", out.final_state}});
  require_shape({"out", out.out}, shape_of(in.v), "v's shape");
  require_state_shape({"final_state", out.final_state}, in, sizes);
  if (in.state_indices.given() && !same_view(in.initial_state, out.final_state)) {
    fail("final_state: got another array, wanted the pool itself with state_indices");
  }
  require_disjoint({{"out", out.out}, {"final_state", out.final_state}},
                   {{"q", in.q},
                    {"k", in.k},
                    {"v", in.v},
                    {"g", in.g},
                    {"beta", in.beta},
                    {"initial_state", unless_in_place(in.initial_state, out.final_state)},
                    {"cu_seqlens", in.cu_seqlens},
                    {"state_indices", in.state_indices},
                    {"accepted_tokens", in.accepted_tokens}});
  GdnProblem problem{in, out, sizes, options.l2norm};
  if (in.pool.layout == StateLayout::vk) {
    problem.in.initial_state = problem.out.final_state = transposed(in.initial_state);
  }
  return problem;
}

bool any_stage_given(const simulate::Stages& s) {
  return s.q.given() || s.k.given() || s.gamma.given() || s.l.given() || s.scores.given() ||
         s.u.given() || s.w.given() || s.delta.given() || s.state.given();
}

void check_stages(const simulate::Stages& s, const GdnProblem& problem, Index chunks,
                  Index chunk_size, Floats floats) {
  if (!any_stage_given(s)) return;
  const Arguments all{{"stage q", s.q}, {"stage k", s.k},           {"stage gamma", s.gamma},
                      {"stage l", s.l}, {"stage scores", s.scores}, {"stage u", s.u},
                      {"stage w", s.w}, {"stage delta", s.delta},   {"stage state", s.state}};
  require_well_formed(all);
  require_floats(all, floats);
  require_cpu(all);
  const auto require = [&](Arguments stages, Index rows, Index cols, std::string_view axes) {
    for (const Argument& stage : stages) {
      require_shape(stage, {chunks, problem.sizes.value_heads, rows, cols}, axes);
    }
  };
  const Index keys = problem.sizes.key_size;
  const Index values = problem.sizes.value_size;
  require({{"stage q", s.q}, {"stage k", s.k}, {"stage w", s.w}}, chunk_size, keys, "n, Hv, C, K");
  require({{"stage l", s.l}, {"stage scores", s.scores}}, chunk_size, chunk_size, "n, Hv, C, C");
  require({{"stage u", s.u}, {"stage delta", s.delta}}, chunk_size, values, "n, Hv, C, V");
  require({{"stage state", s.state}}, keys, values, "n, Hv, K, V");
  require_shape({"stage gamma", s.gamma}, {chunks, problem.sizes.value_heads, chunk_size},
                "n, Hv, C");
  const GdnInputs& in = problem.in;
  if (in.state_indices.given()) fail("state_indices: got an array, wanted none with stages");
  require_disjoint(all, {{"q", in.q},
                         {"k", in.k},
                         {"v", in.v},
                         {"g", in.g},
                         {"beta", in.beta},
                         {"initial_state", in.initial_state},
                         {"cu_seqlens", in.cu_seqlens},
                         {"out", problem.out.out},
                         {"final_state", problem.out.final_state}});
}

void protect_outputs(Call& call, const GdnProblem& problem) {
  if (problem.in.q.device != cpu_device) return;
  call.protect(problem.out.out);
  const View& states = problem.out.final_state;
  if (!problem.in.state_indices.given()) {
    call.protect_update(problem.in.initial_state, states);
    return;
  }
  const View& indices = problem.in.state_indices;
  for (Index i = 0; i < indices.size() && states.size() > 0; ++i) {
    const Index index = load_index(indices, indices.flat_offset(i, indices.ndim));
    if (index != problem.in.pool.padding_slot) protect_slot(call, states, index);
  }
}

void protect_stages(Call& call, const simulate::Stages& s) {
  call.protect({s.q, s.k, s.gamma, s.l, s.scores, s.u, s.w, s.delta, s.state});
}

}  // namespace lastbit
