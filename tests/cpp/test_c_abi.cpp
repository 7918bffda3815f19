// The C ABI gives what the C++ API gives, keeps its layout, and survives bad arguments.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "lastbit/lastbit.h"
#include "lastbit/lastbit.hpp"
#include "src/c_abi/common.hpp"

namespace lastbit {
namespace {

// Programs already built depend on these. A struct may only gain fields at its end, and no padding.
static_assert(sizeof(void*) != 8 ||
              (sizeof(lastbit_array) == 96 && offsetof(lastbit_options, stream) == 16 &&
               offsetof(lastbit_rope_args, grad_zeros) == 100 &&
               offsetof(lastbit_rope_tables_args, high_freq_factor) == 208 &&
               offsetof(lastbit_gdn_args, chunk_size) == 116 &&
               offsetof(lastbit_tri_inverse_args, method) == 32 &&
               offsetof(lastbit_conv_args, no_silu) == 64 &&
               offsetof(lastbit_comparison, rel_l2_error) == 80));

/// Seeded FP32 values, as both APIs see them.
struct Floats32 {
  Floats32(std::initializer_list<std::int64_t> shape, std::uint64_t seed = 0)
      : view(View::contiguous(nullptr, DType::float32, shape)), values(view.size()) {
    view.data = values.data();
    fill_random(view, {.seed = seed, .scale = 0.25});
    c.data = values.data();
    c.dtype = LASTBIT_FLOAT32;
    c.ndim = view.ndim;
    std::ranges::copy(shape, std::begin(c.shape));
  }
  View view;
  std::vector<float> values;
  lastbit_array c{};
};

template <class Struct>
Struct zeroed() {
  Struct made{};
  made.size = sizeof made;
  return made;
}

const lastbit_options oracle_113{sizeof(lastbit_options), 113, 1, nullptr};

void check_equal(const Floats32& from_c, const Floats32& from_cpp) {
  CHECK(compare(from_c.view, from_cpp.view).equal());
}

void check_refused(lastbit_status status, lastbit_status wanted, const char* why) {
  CHECK(status == wanted);
  CHECK(lastbit_message() == doctest::Contains(why));
}

TEST_CASE("C ABI: a server's pool, in speculative decoding and in a layer's step") {
  const Floats32 x({1, 2, 1, 4}, 1);
  const Floats32 v({1, 2, 1, 6}, 2);
  const Floats32 gates({1, 2, 1}, 3);
  const std::array pool{Floats32({3, 1, 6, 4}, 4), Floats32({3, 1, 6, 4}, 4)};
  const std::array out{Floats32({1, 2, 1, 6}), Floats32({1, 2, 1, 6})};
  std::array<std::int64_t, 2> numbers{2, 1};
  const lastbit_array slots{numbers.data(), LASTBIT_INT64, 2, {1, 2}, nullptr, LASTBIT_CPU};
  const lastbit_array two{numbers.data(), LASTBIT_INT64, 1, {1}, nullptr, LASTBIT_CPU};
  const View two_view = View::contiguous(numbers.data(), DType::int64, {1});
  const std::int64_t padding = 2;
  auto args = zeroed<lastbit_gdn_args>();
  args.q = args.k = args.g = &x.c;  // a gate for each channel
  args.v = &v.c;
  args.beta = &gates.c;
  args.initial_state = args.final_state = &pool[0].c;
  args.out = &out[0].c;
  args.state_indices = &slots;
  args.accepted_tokens = &two;
  args.padding_slot = &padding;
  args.state_layout = LASTBIT_STATE_VK;
  REQUIRE(lastbit_gated_delta_rule(&args, nullptr) == LASTBIT_OK);
  gated_delta_rule({x.view,
                    x.view,
                    v.view,
                    x.view,
                    gates.view,
                    pool[1].view,
                    {},
                    View::contiguous(numbers.data(), DType::int64, {1, 2}),
                    two_view,
                    {.layout = StateLayout::vk, .padding_slot = padding}},
                   {out[1].view, pool[1].view});
  check_equal(out[0], out[1]);
  check_equal(pool[0], pool[1]);
  args.state_dtype = LASTBIT_BFLOAT16;
  check_refused(lastbit_gated_delta_rule(&args, nullptr), LASTBIT_TYPE_ERROR, "final_state");

  const Floats32 mixed({1, 14}, 5);
  const Floats32 a({1, 1}, 6);
  const Floats32 z({1, 1, 6}, 7);
  const Floats32 taps({14, 4}, 8);
  const Floats32 of_head({1}, 9);
  const Floats32 weight({6}, 10);
  const std::array conv_pool{Floats32({3, 14, 4}, 11), Floats32({3, 14, 4}, 11)};
  const std::array y{Floats32({1, 1, 6}), Floats32({1, 1, 6})};
  auto step = zeroed<lastbit_step_args>();
  step.x = &mixed.c;
  step.a = step.b = &a.c;
  step.z = &z.c;
  step.conv_state = &conv_pool[0].c;
  step.state = &pool[0].c;
  step.conv_weight = &taps.c;
  step.a_log = step.dt_bias = &of_head.c;
  step.norm_weight = &weight.c;
  step.state_indices = &two;
  step.out = &y[0].c;
  step.state_layout = LASTBIT_STATE_VK;
  step.activation = LASTBIT_ACTIVATION_SIGMOID;
  step.beta_factor = 2;
  REQUIRE(lastbit_gdn_decode_step(&step, nullptr) == LASTBIT_OK);
  gdn_decode_step({mixed.view,
                   a.view,
                   a.view,
                   z.view,
                   conv_pool[1].view,
                   pool[1].view,
                   taps.view,
                   of_head.view,
                   of_head.view,
                   weight.view,
                   {},
                   two_view,
                   {StateLayout::vk}},
                  y[1].view, {{.beta_factor = 2}, {.activation = Activation::sigmoid}});
  check_equal(y[0], y[1]);
  check_equal(conv_pool[0], conv_pool[1]);
  check_equal(pool[0], pool[1]);
  check_refused(lastbit_gdn_decode_step(&step, &oracle_113), LASTBIT_VALUE_ERROR, "oracle_bits");
}

TEST_CASE("C ABI: rope, forward and backward") {
  const Floats32 q({2, 5, 3, 10}, 1);
  const Floats32 k({2, 5, 1, 10}, 2);
  const Floats32 cos({1, 5, 4}, 3);
  const Floats32 sin({1, 5, 4}, 4);
  const std::array q_out{Floats32({2, 5, 3, 10}), Floats32({2, 5, 3, 10})};
  const std::array k_out{Floats32({2, 5, 1, 10}), Floats32({2, 5, 1, 10})};
  auto args = zeroed<lastbit_rope_args>();
  args.q = &q.c;
  args.k = &k.c;
  args.cos = &cos.c;
  args.sin = &sin.c;
  args.q_out = &q_out[0].c;
  args.k_out = &k_out[0].c;
  args.unsqueeze_dim = 2;
  args.pairing = LASTBIT_PAIR_ADJACENT;
  args.rounding = LASTBIT_ROUND_FMA;
  args.table = LASTBIT_TABLE_PAIR;
  args.slice = LASTBIT_SLICE_BACK;
  args.negate_sin = 1;
  args.backward_rounding = LASTBIT_ROUND_FMA_COS;
  const RopeInputs in{q.view, k.view, cos.view, sin.view, {}, 2};
  const RopeOutputs out{q_out[1].view, k_out[1].view};
  const RopeRecipe recipe{Pairing::adjacent, Rounding::fma, TableLayout::pair,
                          Slice::back,       false,         true,
                          Rounding::fma_cos};
  const auto agrees = [&](const lastbit_options* options) {
    REQUIRE(lastbit_rope(&args, options) == LASTBIT_OK);
    check_equal(q_out[0], q_out[1]);
    check_equal(k_out[0], k_out[1]);
  };
  rope(in, out, recipe);
  agrees(nullptr);
  oracle::rope(in, out, recipe, {113});
  agrees(&oracle_113);
  args.backward = 1;
  rope_backward(in, out, recipe);
  agrees(nullptr);
  oracle::rope_backward(in, out, recipe, {113});
  agrees(&oracle_113);
  args.rounding = 8;
  check_refused(lastbit_rope(&args, nullptr), LASTBIT_VALUE_ERROR, "rounding: got 8");
}

TEST_CASE("C ABI: rope tables of every type") {
  const Floats32 positions({3, 2, 5}, 1);
  const std::array cos{Floats32({2, 5, 8}), Floats32({2, 5, 8})};
  const Floats32 sin({2, 5, 8});
  RopeConfig config{RopeType::plain,
                    8,
                    300,
                    3,
                    {},
                    50,
                    200,
                    400,
                    2,
                    8,
                    2,
                    0.9,
                    0.5,
                    false,
                    {1, 2, 3, 4},
                    {5, 6, 7, 8},
                    2,
                    9,
                    3,
                    MRope::interleaved,
                    {2, 1, 1}};
  lastbit_rope_tables_args args{sizeof args,
                                &positions.c,
                                nullptr,
                                &cos[0].c,
                                &sin.c,
                                config.short_factor.data(),
                                config.long_factor.data(),
                                0,
                                LASTBIT_MROPE_INTERLEAVED,
                                LASTBIT_FORM_ADJACENT,
                                1,
                                8,
                                50,
                                200,
                                400,
                                3,
                                {2, 1, 1},
                                300,
                                3,
                                0,
                                2,
                                8,
                                2,
                                0.9,
                                0.5,
                                2,
                                9};
  const RopeTables out{cos[1].view, sin.view};
  for (; args.rope_type <= LASTBIT_ROPE_PROPORTIONAL; ++args.rope_type) {
    config.type = static_cast<RopeType>(args.rope_type);
    REQUIRE(lastbit_rope_tables(&args, nullptr) == LASTBIT_OK);
    rope_tables(config, {positions.view}, out, TableForm::adjacent);
    check_equal(cos[0], cos[1]);
    REQUIRE(lastbit_rope_tables(&args, &oracle_113) == LASTBIT_OK);
    oracle::rope_tables(config, {positions.view}, out, TableForm::adjacent, {113});
    check_equal(cos[0], cos[1]);
  }
  check_refused(lastbit_rope_tables(&args, nullptr), LASTBIT_VALUE_ERROR, "rope_type: got 7");
  args.rope_type = LASTBIT_ROPE_LONGROPE;
  args.long_factor = nullptr;
  check_refused(lastbit_rope_tables(&args, nullptr), LASTBIT_VALUE_ERROR, "long_factor: got 0");
  args.width = INT64_MAX;
  check_refused(lastbit_rope_tables(&args, nullptr), LASTBIT_VALUE_ERROR, "wanted 1 to 1024");
}

TEST_CASE("C ABI: the gated delta rule, and whether it promises parity") {
  const Floats32 q({1, 20, 2, 64}, 1);
  const Floats32 k({1, 20, 2, 64}, 2);
  const Floats32 v({1, 20, 2, 64}, 3);
  const Floats32 g({1, 20, 2}, 4);
  const Floats32 beta({1, 20, 2}, 5);
  const Floats32 initial({1, 2, 64, 64}, 6);
  const std::array out{Floats32({1, 20, 2, 64}), Floats32({1, 20, 2, 64})};
  const std::array state{Floats32({1, 2, 64, 64}), Floats32({1, 2, 64, 64})};
  std::int32_t parity = -1;
  lastbit_gdn_args args{};
  args.size = sizeof args;
  args.q = &q.c;
  args.k = &k.c;
  args.v = &v.c;
  args.g = &g.c;
  args.beta = &beta.c;
  args.initial_state = &initial.c;
  args.out = &out[0].c;
  args.final_state = &state[0].c;
  args.parity = &parity;
  args.l2norm = 1;
  const GdnInputs in{q.view, k.view, v.view, g.view, beta.view, initial.view};
  const GdnOutputs outputs{out[1].view, state[1].view};
  const auto agrees = [&](const lastbit_options* options) {
    REQUIRE(lastbit_gated_delta_rule(&args, options) == LASTBIT_OK);
    check_equal(out[0], out[1]);
    check_equal(state[0], state[1]);
  };
  chunk_gated_delta_rule(in, outputs, {.l2norm = true});
  agrees(nullptr);
  CHECK(parity == 1);
  CHECK(std::string(lastbit_message()).empty());

  args.rule = LASTBIT_RULE_CHUNKED;
  args.chunk_size = 16;
  args.scale = 0.3;
  const Parity outside = chunk_gated_delta_rule(in, outputs, {true, 0.3, 16});
  agrees(nullptr);
  CHECK(parity == 0);
  CHECK(lastbit_message() == std::string(outside.gap));

  args.rule = LASTBIT_RULE_RECURRENT;
  args.profile = LASTBIT_PROFILE_HF_4_57_HOPPER;
  recurrent_gated_delta_rule(in, outputs, {true, 0.3, 16, Profile::hf_4_57_hopper});
  agrees(nullptr);
  oracle::gated_delta_rule(in, outputs, {true, 0.3}, {113});
  agrees(&oracle_113);
  CHECK(parity == 0);

  args.profile = 99;
  check_refused(lastbit_gated_delta_rule(&args, nullptr), LASTBIT_VALUE_ERROR, "profile: got 99");
  args.rule = -1;
  check_refused(lastbit_gated_delta_rule(&args, nullptr), LASTBIT_VALUE_ERROR, "rule: got -1");
}

TEST_CASE("C ABI: the gradients of the gated delta rule") {
  const Floats32 x({1, 20, 2, 64}, 1);
  const Floats32 gate({1, 20, 2}, 2);
  const std::array d_k{Floats32({1, 20, 2, 64}), Floats32({1, 20, 2, 64})};
  const std::array d_beta{Floats32({1, 20, 2}), Floats32({1, 20, 2})};
  auto forward = zeroed<lastbit_gdn_args>();
  forward.q = forward.k = forward.v = &x.c;
  forward.g = forward.beta = &gate.c;
  forward.l2norm = 1;
  std::int32_t parity = -1;
  auto args = zeroed<lastbit_gdn_backward_args>();
  args.grad_out = &x.c;
  args.grad_k = &d_k[0].c;
  args.grad_beta = &d_beta[0].c;
  args.parity = &parity;
  check_refused(lastbit_gated_delta_rule_backward(&args, nullptr), LASTBIT_VALUE_ERROR, "forward");
  args.forward = &forward;

  const GdnInputs in{x.view, x.view, x.view, gate.view, gate.view};
  const GdnGradients gradients{.k = d_k[1].view, .beta = d_beta[1].view};
  const auto agrees = [&](const lastbit_options* options) {
    REQUIRE(lastbit_gated_delta_rule_backward(&args, options) == LASTBIT_OK);
    check_equal(d_k[0], d_k[1]);
    check_equal(d_beta[0], d_beta[1]);
    CHECK(parity == (options == nullptr ? 1 : 0));
  };
  chunk_gated_delta_rule_backward(in, {x.view}, gradients, {.l2norm = true});
  agrees(nullptr);
  oracle::gated_delta_rule_backward(in, {x.view}, gradients, {.l2norm = true}, {113});
  agrees(&oracle_113);
}

TEST_CASE("C ABI: the inverse of a transposed view") {
  Floats32 l({9, 9}, 1);
  l.view.strides = {1, 9};
  l.c.strides = l.view.strides.data();
  const std::array out{Floats32({9, 9}), Floats32({9, 9})};
  std::int32_t parity = -1;
  lastbit_tri_inverse_args args{sizeof args, &l.c, &out[0].c, &parity, 0};
  for (; args.method <= LASTBIT_INVERSE_TORCH; ++args.method) {
    REQUIRE(lastbit_tri_inverse(&args, nullptr) == LASTBIT_OK);
    tri_inverse(l.view, out[1].view, static_cast<InverseMethod>(args.method));
    check_equal(out[0], out[1]);
    CHECK(parity == (args.method == LASTBIT_INVERSE_TORCH ? 0 : 1));
  }
  args.method = 99;
  check_refused(lastbit_tri_inverse(&args, &oracle_113), LASTBIT_VALUE_ERROR, "method: got 99");
  args.method = 0;
  REQUIRE(lastbit_tri_inverse(&args, &oracle_113) == LASTBIT_OK);
  oracle::tri_inverse(l.view, out[1].view, {113});
  check_equal(out[0], out[1]);
}

TEST_CASE("C ABI: the convolution") {
  const Floats32 x({2, 3, 6}, 1);
  const Floats32 weight({3, 4}, 2);
  const Floats32 bias({3}, 3);
  const std::array state{Floats32({2, 3, 4}, 4), Floats32({2, 3, 4}, 4)};
  const std::array out{Floats32({2, 3, 6}), Floats32({2, 3, 6})};
  lastbit_conv_args args{sizeof args, &x.c,    &weight.c, &bias.c, &state[0].c, &out[0].c,
                         &state[0].c, nullptr, 0,         nullptr, nullptr,     nullptr};
  REQUIRE(lastbit_causal_conv1d(&args, nullptr) == LASTBIT_OK);
  causal_conv1d({x.view, weight.view, bias.view, state[1].view}, {out[1].view, state[1].view});
  check_equal(out[0], out[1]);
  check_equal(state[0], state[1]);

  check_refused(lastbit_causal_conv1d(&args, &oracle_113), LASTBIT_VALUE_ERROR, "state_out: got");
  args.state_out = nullptr;
  args.no_silu = 1;
  REQUIRE(lastbit_causal_conv1d(&args, &oracle_113) == LASTBIT_OK);
  oracle::causal_conv1d({x.view, weight.view, bias.view, state[1].view, false}, out[1].view, {113});
  check_equal(out[0], out[1]);
}

TEST_CASE("C ABI: compare") {
  std::array pair{Floats32({2, 3}), Floats32({2, 3})};
  auto result = zeroed<lastbit_comparison>();
  REQUIRE(lastbit_compare(&pair[0].c, &pair[1].c, &result, nullptr) == LASTBIT_OK);
  CHECK((result.count == 6 && result.differing == 0 && result.first == -1 && result.worst == -1));

  std::ranges::copy(std::array{1.0F, -0.0F, 1.0F, 1.0F, 1 + 0x3p-23F, 0.0F},
                    pair[0].values.begin());
  std::ranges::copy(std::array{1.0F, 0.0F, 1.0F, 1.0F, 1.0F, 0.0F}, pair[1].values.begin());
  REQUIRE(lastbit_compare(&pair[0].c, &pair[1].c, &result, nullptr) == LASTBIT_OK);
  CHECK((result.differing == 2 && result.zero_sign_mismatches == 1 && result.nan_mismatches == 0));
  CHECK((result.first == 1 && result.worst == 4 && result.max_ulps == 3));
  CHECK((result.max_abs_error == 0x3p-23 && result.max_rel_error == 0x3p-23));
  CHECK(result.rel_l2_error / 0x3p-24 == doctest::Approx(1));
  CHECK(lastbit_message() == describe(compare(pair[0].view, pair[1].view)));
}

TEST_CASE("C ABI: null pointers and empty structs are errors") {
  const auto refuses = []<class Args>(lastbit_status (*op)(const Args*, const lastbit_options*)) {
    check_refused(op(nullptr, nullptr), LASTBIT_VALUE_ERROR, "args: got a null pointer");
    Args args{};
    check_refused(op(&args, nullptr), LASTBIT_VALUE_ERROR, "args->size: got 0");
    args.size = sizeof args;
    check_refused(op(&args, nullptr), LASTBIT_VALUE_ERROR, ": got ");
    check_refused(op(&args, &oracle_113), LASTBIT_VALUE_ERROR, ": got ");
  };
  refuses(lastbit_rope);
  refuses(lastbit_rope_tables);
  refuses(lastbit_gated_delta_rule);
  refuses(lastbit_tri_inverse);
  refuses(lastbit_causal_conv1d);
  const Floats32 x({2});
  auto result = zeroed<lastbit_comparison>();
  check_refused(lastbit_compare(&x.c, nullptr, &result, nullptr), LASTBIT_VALUE_ERROR, "expected");
  check_refused(lastbit_compare(&x.c, &x.c, nullptr, nullptr), LASTBIT_VALUE_ERROR, "result");
}

TEST_CASE("C ABI: bad arrays and options are named, and nothing is written") {
  Floats32 l({2, 2}, 1);
  Floats32 out({2, 2});
  const std::vector<float> before = out.values;
  const lastbit_tri_inverse_args args{sizeof args, &l.c, &out.c, nullptr, 0};
  auto options = zeroed<lastbit_options>();
  const auto refuses = [&](auto& field, auto bad, lastbit_status status, const char* why) {
    const auto good = std::exchange(field, bad);
    check_refused(lastbit_tri_inverse(&args, &options), status, why);
    field = good;
  };
  refuses(l.c.dtype, 0, LASTBIT_TYPE_ERROR, "l: got dtype number 0");
  refuses(l.c.dtype, LASTBIT_INT32, LASTBIT_TYPE_ERROR, "l: got int32");
  refuses(l.c.ndim, 9, LASTBIT_VALUE_ERROR, "l: got 9 axes");
  refuses(l.c.device, -1, LASTBIT_VALUE_ERROR, "l: got device -1");
  refuses(l.c.data, nullptr, LASTBIT_VALUE_ERROR, "l: got a null pointer");
  refuses(l.c.shape[0], -2, LASTBIT_VALUE_ERROR, "no negative size");
  refuses(l.c.shape[1], INT64_MAX, LASTBIT_VALUE_ERROR, "at most 2^48 elements");
  refuses(out.c.device, LASTBIT_CUDA_0 + 1, LASTBIT_VALUE_ERROR, "out: got an array on cuda:1");
  refuses(options.oracle_bits, 64, LASTBIT_VALUE_ERROR, "got 64, wanted 53, 113");
  refuses(options.threads, -1, LASTBIT_VALUE_ERROR, "threads: got -1");
  refuses(options.size, SIZE_MAX, LASTBIT_VALUE_ERROR, "options->size: got");
  if (!built_with_cuda()) {
    l.c.device = LASTBIT_CUDA_0;
    refuses(out.c.device, LASTBIT_CUDA_0, LASTBIT_CUDA_ERROR, "CPU-only");
  }
  CHECK(out.values == before);
}

TEST_CASE("C ABI: a struct that has grown accepts an older header's, and reads no further") {
  struct Older {
    std::size_t size;
    std::int64_t first;
  };
  struct Grown {
    std::size_t size;
    std::int64_t first;
    std::int64_t added;
  };
  const auto read = [](const void* given) {
    return c_abi::read_struct("args", static_cast<const Grown*>(given),
                              LASTBIT_SIZE_THROUGH(Grown, first));
  };
  Grown given{sizeof(Older), 5, 7};
  CHECK((read(&given).first == 5 && read(&given).added == 0));
  given.size = sizeof given;
  CHECK(read(&given).added == 7);
  for (const std::size_t size : {sizeof(Older) - 8, sizeof(Older) + 4}) {
    given.size = size;
    CHECK_THROWS_AS(read(&given), ValueError);
  }
}

TEST_CASE("C ABI: a newer header's structs work until a new field is set") {
  struct {
    lastbit_options known;
    std::int64_t added;
  } options{{sizeof options, 0, 0, nullptr}, 0};
  struct {
    lastbit_comparison known;
    std::int64_t added;
  } result{{}, 7};
  result.known.size = sizeof result;
  const Floats32 x({2});
  CHECK(lastbit_compare(&x.c, &x.c, &result.known, &options.known) == LASTBIT_OK);
  CHECK((result.known.size == sizeof result && result.known.count == 2 && result.added == 0));
  options.added = 1;
  check_refused(lastbit_compare(&x.c, &x.c, &result.known, &options.known), LASTBIT_VALUE_ERROR,
                "options: got a field that is newer");
}

TEST_CASE("C ABI: each thread has its own message") {
  lastbit_rope(nullptr, nullptr);
  std::string fresh = "unread";
  std::thread([&] {
    fresh = lastbit_message();
    lastbit_compare(nullptr, nullptr, nullptr, nullptr);
  }).join();
  CHECK(fresh.empty());
  CHECK(lastbit_message() == doctest::Contains("args: got a null pointer"));
  CHECK(lastbit_version() == std::string(version()));
}

}  // namespace
}  // namespace lastbit
