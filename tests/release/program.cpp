// Source written against the released headers keeps compiling and linking. It uses every released
// name. A struct may be filled by position, so a later release may only append members to it.
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "lastbit/compare.hpp"
#include "lastbit/context.hpp"
#include "lastbit/conv.hpp"
#include "lastbit/gdn.hpp"
#include "lastbit/lastbit.hpp"
#include "lastbit/oracle.hpp"
#include "lastbit/random.hpp"
#include "lastbit/rope.hpp"
#include "lastbit/rope_tables.hpp"
#include "lastbit/simulate.hpp"
#include "lastbit/tri_inverse.hpp"
#include "lastbit/view.hpp"

// NOLINTBEGIN(modernize-use-designated-initializers)
namespace {

using namespace lastbit;
using simulate::Format;
using simulate::Inverse;

/// Whether the enumerators are 0, 1, 2 and so on.
template <class... Enum>
constexpr bool count_up(Enum... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}

static_assert(count_up(DType::bfloat16, DType::float16, DType::float32, DType::float64,
                       DType::int32, DType::int64));
static_assert(count_up(Profile::hf_5_17_hopper, Profile::hf_4_57_hopper, Profile::invariant_1));
static_assert(count_up(Rule::chunked, Rule::recurrent));
static_assert(count_up(Pairing::half, Pairing::adjacent, Pairing::adjacent_to_half));
static_assert(count_up(Rounding::step, Rounding::wide, Rounding::addcmul, Rounding::addcmul_cos,
                       Rounding::fma, Rounding::fma_cos, Rounding::complex, Rounding::once));
static_assert(count_up(TableLayout::lane, TableLayout::pair, TableLayout::doubled));
static_assert(count_up(Slice::front, Slice::back));
static_assert(count_up(GradZeros::positive, GradZeros::before_cast, GradZeros::keep_rotated,
                       GradZeros::keep));
static_assert(count_up(RopeType::plain, RopeType::linear, RopeType::dynamic, RopeType::yarn,
                       RopeType::longrope, RopeType::llama3, RopeType::proportional));
static_assert(count_up(MRope::none, MRope::blocks, MRope::interleaved));
static_assert(count_up(TableForm::half, TableForm::adjacent, TableForm::pair));
static_assert(count_up(InverseMethod::substitution, InverseMethod::doubling, InverseMethod::torch));
static_assert(count_up(Distribution::uniform, Distribution::bell));
static_assert(count_up(Format::float32, Format::tf32, Format::float16, Format::bfloat16));
static_assert(count_up(Inverse::solve, Inverse::substitution, Inverse::doubling, Inverse::squaring,
                       Inverse::newton_schulz));

static_assert(cpu_device == -1 && max_dims >= 8 && size_of(DType::bfloat16) == 2);
static_assert(max_head_size >= 256 && max_conv_width >= 8 && max_inverse_size >= 128);
static_assert(max_rotary_width >= 1024 && simulate::max_chunk_size >= 256);
static_assert(oracle::max_matrix_size >= 1024 && oracle::max_estimated_elements >= 1 << 24);
static_assert(Comparison::buckets == 12 && Parity{}.promised() && !Parity{"why"}.promised());
static_assert(std::is_base_of_v<std::invalid_argument, ValueError> &&
              std::is_base_of_v<std::invalid_argument, TypeError> &&
              std::is_base_of_v<std::runtime_error, CudaError> &&
              std::is_base_of_v<std::runtime_error, Mismatch>);

int failures = 0;

void check(bool holds, int line) {
  if (holds) return;
  std::printf("The check on line %d fails\n", line);
  ++failures;
}
#define CHECK(...) check(__VA_ARGS__, __LINE__)

/// Whether the members have these names, and lie in this order from the struct's start.
#define MEMBERS(type, ...) CHECK([](const type& s) { return lead(&s, __VA_ARGS__); }({}))

template <class... Member>
bool lead(const void* start, const Member&... members) {
  auto next = reinterpret_cast<std::uintptr_t>(start);
  const auto follows = [&](const void* member, std::size_t size, std::size_t alignment) {
    const auto address = reinterpret_cast<std::uintptr_t>(member);
    return address - std::exchange(next, address + size) < alignment;
  };
  return (follows(static_cast<const void*>(&members), sizeof(Member), alignof(Member)) && ...);
}

void members() {
  MEMBERS(View, s.data, s.dtype, s.device, s.ndim, s.shape, s.strides);
  MEMBERS(Context, s.stream, s.threads, s.allocate, s.progress);
  MEMBERS(Parity, s.gap);
  MEMBERS(Difference, s.index, s.actual, s.expected, s.ulps);
  MEMBERS(Comparison, s.dtype, s.count, s.differing, s.nan_mismatches, s.zero_sign_mismatches,
          s.max_ulps, s.histogram, s.max_abs_error, s.max_rel_error, s.rel_l2_error, s.first,
          s.worst);
  MEMBERS(RandomFill, s.seed, s.distribution, s.scale, s.shift);
  MEMBERS(ConvInputs, s.x, s.weight, s.bias, s.state, s.silu);
  MEMBERS(ConvOutputs, s.out, s.state);
  MEMBERS(GdnInputs, s.q, s.k, s.v, s.g, s.beta, s.initial_state, s.cu_seqlens, s.state_indices);
  MEMBERS(GdnOutputs, s.out, s.final_state);
  MEMBERS(GdnOptions, s.l2norm, s.scale, s.chunk_size, s.profile);
  MEMBERS(GdnSizes, s.batch, s.tokens, s.sequences, s.key_heads, s.value_heads, s.key_size,
          s.value_size);
  MEMBERS(RopeRecipe, s.pairing, s.rounding, s.table, s.slice, s.round_tables, s.negate_sin,
          s.backward, s.grad_zeros);
  MEMBERS(RopeInputs, s.q, s.k, s.cos, s.sin, s.positions, s.unsqueeze_dim);
  MEMBERS(RopeOutputs, s.q, s.k);
  MEMBERS(RopeConfig, s.type, s.width, s.theta, s.factor, s.attention_factor,
          s.max_position_embeddings, s.original_max_position_embeddings, s.sequence_length, s.alpha,
          s.beta_fast, s.beta_slow, s.mscale, s.mscale_all_dim, s.truncate, s.short_factor,
          s.long_factor, s.low_freq_factor, s.high_freq_factor, s.turning_pairs, s.mrope,
          s.mrope_section);
  MEMBERS(RopeAngles, s.positions, s.inv_freq);
  MEMBERS(RopeTables, s.cos, s.sin);
  MEMBERS(oracle::RopeAngleInputs, s.q, s.k, s.angles, s.unsqueeze_dim);
  MEMBERS(oracle::Request<View>, s.precision, s.errors);
  MEMBERS(oracle::GdnGradients, s.q, s.k, s.v, s.g, s.beta, s.initial_state);
  MEMBERS(simulate::Precisions, s.state, s.operands, s.accumulate, s.inverse, s.method);
  MEMBERS(simulate::Stages, s.q, s.k, s.gamma, s.l, s.scores, s.u, s.w, s.delta, s.state);
}

/// A row-major FP32 array.
struct Array {
  std::vector<float> values;
  View view;

  Array(std::initializer_list<std::int64_t> shape, std::vector<float> given = {})
      : values(std::move(given)), view(View::contiguous(nullptr, DType::float32, shape)) {
    values.resize(view.size());
    view.data = values.data();
  }

  /// Returns the values, and leaves ones that no call here gives.
  std::vector<float> take() {
    std::vector<float> taken = values;
    for (float& x : values) x = 99;
    return taken;
  }
};
#define GIVES(call, array, ...) CHECK((call, (array).take() == std::vector<float>{__VA_ARGS__}))

void rotation() {
  const Array q({1, 1, 1, 2}, {1, 2});
  const Array cos({1, 1, 2}, {2, 2});
  const Array sin({1, 1, 2}, {1, 1});
  const Array position({1, 1}, {0});
  Array out({1, 1, 1, 2});
  const RopeInputs in{q.view, {}, cos.view, sin.view};
  GIVES(rope(in, {out.view}), out, 0, 5);
  GIVES(rope(in, {out.view}, {Pairing::adjacent, Rounding::once}, {}), out, 0, 5);
  GIVES(rope_backward(in, {out.view}, {}, {}), out, 4, 3);
  GIVES(oracle::rope(in, {out.view}, {}, {113}, {}), out, 0, 5);
  GIVES(oracle::rope_backward(in, {out.view}, {}, {113}, {}), out, 4, 3);
  CHECK(rope_result_dtype(DType::bfloat16, DType::float32, {}) == DType::float32);

  const RopeConfig config{RopeType::linear, 2, 100, 4};
  Array frequency({1});
  Array table({1, 1, 2});
  const RopeTables tables{table.view, sin.view};
  CHECK(rope_table_entries(config, TableForm::pair) == 1);
  GIVES(rope_frequencies(config, frequency.view), frequency, 0.25);
  GIVES(oracle::rope_frequencies(config, frequency.view, {113}), frequency, 0.25);
  GIVES(rope_tables(config, {position.view}, tables, TableForm::half, {}), table, 1, 1);
  GIVES(oracle::rope_tables(config, {position.view}, tables, TableForm::half, {}, {}), table, 1, 1);
  GIVES(oracle::rope_exact_angles(config, {q.view, {}, {position.view}}, {out.view}, {}, {}, {}),
        out, 1, 2);
}

/// With K = V = 1, k = 1 and no decay, each token moves the state halfway to v: 0, 2, 5.
void rule() {
  const Array q({1, 2, 1, 1}, {1, 2});
  const Array k({1, 2, 1, 1}, {1, 1});
  const Array v({1, 2, 1, 1}, {4, 8});
  const Array g({1, 2, 1}, {0, 0});
  const Array beta({1, 2, 1}, {0.5, 0.5});
  Array out({1, 2, 1, 1});
  Array state({1, 1, 1, 1});
  const GdnInputs in{q.view, k.view, v.view, g.view, beta.view};
  GIVES(gated_delta_rule(in, {out.view}), out, 2, 10);
  GIVES(chunk_gated_delta_rule(in, {out.view, state.view}, {}, {nullptr, 1}), state, 5);
  GIVES(recurrent_gated_delta_rule(in, {out.view}, {false, 2.0}, {}), out, 4, 20);
  GIVES(simulate::gated_delta_rule(Rule::chunked, in, {out.view}, {}, {}, {}, {}), out, 2, 10);
  GIVES(oracle::gated_delta_rule(in, {out.view}, {}, {256}, {}), out, 2, 10);
  GIVES(oracle::gated_delta_rule_stages(in, {.state = state.view}, {}, {}), state, 5);
  GIVES(oracle::gated_delta_rule_backward(in, {k.view}, {out.view}, {}, {}, {}), out, 2, 5);
  CHECK(gdn_sizes(in).tokens == 2 && simulate::chunk_count(in, 1) == 2);
  CHECK(gdn_parity(Rule::chunked, in, {.profile = Profile::invariant_1}).promised());
  CHECK(name_of(GdnOptions{}.profile) == "hf-5.17-hopper" && GdnOptions{}.chunk_size == 64);
}

void inverse() {
  const Array l({2, 2}, {9, 9, 3, 9});
  Array out({2, 2});
  Array number({});
  GIVES(tri_inverse(l.view, out.view), out, 1, 0, -3, 1);
  GIVES(tri_inverse(l.view, out.view, InverseMethod::doubling, {}), out, 1, 0, -3, 1);
  GIVES(simulate::tri_inverse(l.view, out.view, Inverse::squaring, Format::tf32), out, 1, 0, -3, 1);
  GIVES(oracle::tri_inverse(l.view, out.view, {512}, {}), out, 1, 0, -3, 1);
  GIVES(oracle::tri_solve(l.view, l.view, out.view, {}, {}), out, 9, 9, -24, -18);
  GIVES(oracle::condition_number(l.view, number.view, {}, {}), number, 16);
}

void convolution() {
  const Array x({1, 1, 2}, {1, 2});
  const Array weight({1, 2}, {10, 1});
  Array out({1, 1, 2});
  const ConvInputs in{x.view, weight.view, {}, {}, false};
  GIVES(causal_conv1d(in, {out.view}, {}), out, 1, 12);
  GIVES(oracle::causal_conv1d(in, out.view, {}, {}), out, 1, 12);
  CHECK(ConvInputs{}.silu);
}

void tools() {
  Array x({2, 2});
  const Array y({2, 2}, {3, 3, 3, 4});
  fill_random(x.view, {7, Distribution::uniform, 0, 3}, {});
  const Comparison found = compare(x.view, y.view, {});
  CHECK(!found.equal() && found.differing == 1 && !describe(found).empty());
  assert_bit_equal(y.view, y.view, {});
  CHECK(x.view.given() && x.view.offset(1, 1) == 3 && x.view.flat_offset(1, 1) == 2);
  CHECK(name_of(DType::float16) == "float16" && !cpu_instruction_set().empty());
}

}  // namespace
// NOLINTEND(modernize-use-designated-initializers)

int main() try {
  for (const auto part : {members, rotation, rule, inverse, convolution, tools}) part();
  std::printf("A C++ program of 0.1.0 on lastbit %s, %s CUDA: %d failures\n",
              std::string(version()).c_str(), built_with_cuda() ? "with" : "without", failures);
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::puts(error.what());
  return EXIT_FAILURE;
}
