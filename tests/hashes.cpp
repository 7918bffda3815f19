// Prints a hash of each result of many seeded calls. Every platform must print the same.
#define DOCTEST_CONFIG_DISABLE

#include <iostream>

#include "tests/cpp/arrays.hpp"

namespace {

using namespace lastbit;
using namespace lastbit::test;

/// FNV-1a of a dense result, after the words that name the call.
template <class... Word>
void print(const View& result, const Word&... words) {
  std::uint64_t hash = 0xCBF29CE484222325U;
  for (std::int64_t i = 0; i < result.size() * size_of(result.dtype); ++i) {
    hash = (hash ^ static_cast<const unsigned char*>(result.data)[i]) * 0x100000001B3U;
  }
  ((std::cout << words << ' '), ...) << name_of(result.dtype) << ' ' << hash << '\n';
}

/// Enumerator 0 up to `last`.
template <class Enum, class Call>
void each(Enum last, const Call& call) {
  for (int i = 0; i <= static_cast<int>(last); ++i) call(static_cast<Enum>(i), i);
}

void rotations(DType dtype) {
  const RopeCase c{.dtype = dtype};
  each(Rounding::once, [&](Rounding rounding, int number) {
    const RopeRecipe recipe{.rounding = rounding, .backward = rounding};
    rope(c.inputs(), c.outputs(), recipe);
    print(c.q_out, "rope", number);
    rope_backward(c.inputs(), c.outputs(), recipe);
    print(c.q_out, "rope_backward", number);
  });
  oracle::rope(c.inputs(), c.outputs());
  print(c.q_out, "oracle::rope");
}

void tables(DType dtype) {
  const Array positions = Array::random(DType::float32, {32}, {1, Distribution::uniform, 1e6});
  const Array cos(dtype, {32, 64});
  const Array sin(dtype, {32, 64});
  each(RopeType::proportional, [&](RopeType type, int number) {
    const RopeConfig config{.type = type,
                            .width = 64,
                            .theta = 5e5,
                            .factor = 8,
                            .max_position_embeddings = 32768,
                            .original_max_position_embeddings = 4096,
                            .sequence_length = 1000000,
                            .short_factor = std::vector(32, 1.1),
                            .long_factor = std::vector(32, 3.3),
                            .turning_pairs = 8};
    rope_tables(config, {positions}, {cos, sin});
    print(sin, "rope_tables", number);
    oracle::rope_tables(config, {positions}, {cos, sin});
    print(cos, "oracle::rope_tables", number);
  });
}

void rules(DType dtype, const GdnSizes& sizes, double magnitude) {
  const GdnCase c{sizes, dtype, magnitude};
  const auto print_both = [&](std::string_view op, auto variant) {
    print(c.out, op, variant, sizes.key_size, magnitude);
    print(c.final_state, op, variant, sizes.key_size, magnitude, "state from", name_of(dtype));
  };
  each(Profile::invariant_1, [&](Profile profile, int) {
    chunk_gated_delta_rule(c.inputs(), c.outputs(), {.l2norm = true, .profile = profile});
    print_both("chunked", name_of(profile));
    recurrent_gated_delta_rule(c.inputs(), c.outputs(), {.l2norm = true, .profile = profile});
    print_both("recurrent", name_of(profile));
  });
  each(simulate::Format::bfloat16, [&](simulate::Format format, int number) {
    simulate::gated_delta_rule(Rule::chunked, c.inputs(), c.outputs(),
                               {.l2norm = true, .chunk_size = 16}, {format, format});
    print_both("simulate", number);
  });
  oracle::gated_delta_rule(c.inputs(), c.outputs(), {.l2norm = true});
  print_both("oracle", 53);
}

void inverses(DType dtype) {
  const Array l = Array::random(dtype, {9, 64, 64}, {.scale = 0.1});
  const Array out(dtype, {9, 64, 64});
  each(InverseMethod::fla, [&](InverseMethod method, int number) {
    tri_inverse(l, out, method);
    print(out, "tri_inverse", number);
  });
  const Array small = Array::random(dtype, {12, 12}, {});
  const Array wide(DType::float64, {12, 12});
  for (const int precision : {53, 113, 256, 512}) {
    oracle::tri_inverse(small, wide, {precision});
    print(wide, "oracle::tri_inverse", precision, name_of(dtype));
  }
}

void convolutions(DType dtype) {
  const Array x = Array::random(dtype, {2, 9, 33}, {.seed = 1, .scale = 4});
  const Array weight = Array::random(dtype, {9, 4}, {2});
  const Array out(dtype, {2, 9, 33});
  causal_conv1d({x, weight}, {out});
  print(out, "causal_conv1d");
  const Array wide(DType::float64, {2, 9, 33});
  oracle::causal_conv1d({x, weight}, wide, {113});
  print(wide, "oracle::causal_conv1d", name_of(dtype));
}

/// What FLA's profile and the backward pass add to `rules`.
void more_rules(DType dtype) {
  const GdnCase c{{1, 70, 1, 1, 2, 64, 64}, dtype};
  if (dtype == DType::bfloat16) {
    const GdnOptions options{.l2norm = true, .profile = Profile::fla_0_6_hopper};
    chunk_gated_delta_rule(c.inputs(), c.outputs(), options);
    print(c.final_state, "chunked", name_of(options.profile));
    recurrent_gated_delta_rule(c.inputs(), c.outputs(), options);
    print(c.final_state, "recurrent", name_of(options.profile));
  }
  const GdnCase grads{c.sizes, dtype};
  chunk_gated_delta_rule_backward(c.inputs(), {c.v, c.state},
                                  {grads.q, grads.k, grads.v, grads.g, grads.beta, grads.state},
                                  {.l2norm = true});
  for (const Array& gradient : {grads.q, grads.k, grads.v, grads.g, grads.beta, grads.state}) {
    print(gradient, "backward from", name_of(dtype));
  }
}

void gates_and_norms(DType dtype) {
  const Array x = Array::random(dtype, {9, 128}, {.seed = 1, .scale = 8});
  const Array y = Array::random(dtype, {9, 128}, {2});
  const Array weight = Array::random(dtype, {128}, {3});
  const Array g(DType::float32, {9, 128});
  const Array out(dtype, {9, 128});
  gdn_gates({x, y, weight, weight}, {g, out});
  print(g, "gdn_gates from", name_of(dtype));
  print(out, "gdn_gates");
  gated_rms_norm({x, y, weight}, out);
  print(out, "gated_rms_norm");
  const RopeCase c{.size = 128, .dtype = dtype};
  norm_rope({c.inputs(), weight, weight}, c.outputs());
  print(c.q_out, "norm_rope");
}

}  // namespace

int main() try {
  for (const DType dtype : float_dtypes) {
    rotations(dtype);
    tables(dtype);
    rules(dtype, {1, 70, 1, 1, 2, 64, 24}, 1);
    rules(dtype, {1, 3, 1, 1, 2, 128, 24}, 1e-39);
    rules(dtype, {3, 20, 3, 1, 3, 21, 9}, 1);
    more_rules(dtype);
    gates_and_norms(dtype);
    inverses(dtype);
    convolutions(dtype);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
