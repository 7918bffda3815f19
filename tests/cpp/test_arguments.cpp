// Bad arguments raise an error that names them, before anything is written.
#include <cmath>
#include <functional>
#include <tuple>

#include "tests/cpp/arrays.hpp"

namespace lastbit::test {
namespace {

/// `run` must throw an Error whose message starts with `start`.
template <class Error = ValueError>
void check_refused(const std::string& start, const std::function<void()>& run) {
  try {
    run();
    FAIL_CHECK("nothing was thrown for ", start);
  } catch (const Error& error) {
    CHECK(std::string(error.what()).substr(0, start.size()) == start);
  }
}

/// Arguments of one op, which each refusal spoils a copy of.
template <class Call>
struct Refusals {
  Call good;
  std::function<void(const Call&)> run;

  template <class Error = ValueError>
  void check(const std::string& start, const std::function<void(Call&)>& spoil) const {
    Call call = good;
    spoil(call);
    check_refused<Error>(start, [&] { run(call); });
  }
};

struct RopeCall : RopeInputs {
  RopeOutputs out;
  RopeRecipe recipe{};
};

struct GdnCall : GdnInputs {
  GdnOutputs out;
  GdnOptions options{};
};

struct ConvCall : ConvInputs {
  View out;
};

TEST_CASE("arguments: rope") {
  const RopeCase c;
  const RopeCase before;
  const Array positions = Array::indices({0, 1, 2, 3, 5});
  const std::array<std::function<void(const RopeCall&)>, 3> ops{
      [](auto& a) { rope(a, a.out, a.recipe); }, [](auto& a) { rope_backward(a, a.out, a.recipe); },
      [](auto& a) { oracle::rope(a, a.out, a.recipe); }};
  for (const auto& op : ops) {
    const Refusals<RopeCall> r{{c.inputs(), c.outputs()}, op};
    r.check("cos: got nothing, wanted an array", [](auto& a) { a.cos = {}; });
    r.check("k: got a null pointer", [](auto& a) { a.k.data = nullptr; });
    r.check("k: got a misaligned pointer",
            [](auto& a) { a.k.data = static_cast<char*>(a.k.data) + 1; });
    r.check("q: got 9 axes, wanted at most 8", [](auto& a) { a.q.ndim = 9; });
    r.check("q: got shape [-1, 4, 5, 32], wanted no negative", [](auto& a) { a.q.shape[0] = -1; });
    r.check("q: got shape [2, 4, 5, 32], wanted at most 2^48",
            [](auto& a) { a.q.strides[0] = INT64_MIN; });
    r.check("k: got an array on cuda:0, wanted it on the CPU", [](auto& a) { a.k.device = 0; });
    r.check("sin: got shape [1, 4, 16], wanted [1, 5, 16]", [](auto& a) { a.sin.shape[1] = 4; });
    r.check("cos: got an odd rotary width of 15",
            [](auto& a) { a.cos.shape[2] = a.sin.shape[2] = 15; });
    r.check("cos: got a rotary width of 16, wanted at most k's", [](auto& a) { a.k.shape[3] = 8; });
    r.check("unsqueeze_dim: got 3", [](auto& a) { a.unsqueeze_dim = 3; });
    r.check("pairing: got", [](auto& a) { a.recipe.pairing = static_cast<Pairing>(9); });
    r.check("k's output: got nothing", [](auto& a) { a.out.k = {}; });
    r.check("k's output: got memory that overlaps q's output",
            [](auto& a) { a.out.k.data = a.out.q.data; });
    r.check("k's output: got memory that overlaps q,", [](auto& a) { a.out.k.data = a.q.data; });
    r.check("k's output: got strides under which", [](auto& a) { a.out.k.strides[0] = 0; });
    r.check("positions: got 5 at token 4", [&](auto& a) {
      a.cos = a.sin = View::contiguous(a.cos.data, a.cos.dtype, {5, 16});
      a.positions = View::contiguous(View(positions).data, DType::int64, {1, 5});
    });
    r.check<TypeError>("q: got int32, wanted bfloat16", [](auto& a) { a.q.dtype = DType::int32; });
    r.check<TypeError>("sin: got float16, wanted bfloat16",
                       [](auto& a) { a.sin.dtype = DType::float16; });
  }
  check_same_bits(c.q, before.q);
  check_same_bits(c.q_out, before.q_out);
  check_same_bits(c.k_out, before.k_out);
}

TEST_CASE("arguments: the gated delta rule") {
  const GdnCase c{{1, 5, 1, 2, 4, 3, 6}};
  const GdnCase before{c.sizes};
  const Array short_offsets = Array::indices({0, 4});
  const Array past_the_pool = Array::indices({1});
  const std::array<std::function<void(const GdnCall&)>, 5> ops{
      [](auto& a) { chunk_gated_delta_rule(a, a.out, a.options); },
      [](auto& a) { recurrent_gated_delta_rule(a, a.out, a.options); },
      [](auto& a) { gated_delta_rule(a, a.out, a.options); },
      [](auto& a) { simulate::gated_delta_rule(Rule::chunked, a, a.out, a.options, {}); },
      [](auto& a) { oracle::gated_delta_rule(a, a.out, a.options); }};
  for (const auto& op : ops) {
    const Refusals<GdnCall> r{{c.inputs(), c.outputs()}, op};
    r.check("beta: got nothing", [](auto& a) { a.beta = {}; });
    r.check("q: got shape [1, 5, 2], wanted [B, T, Hk, K]", [](auto& a) { a.q.ndim = 3; });
    r.check("g: got shape [1, 4, 4], wanted [1, 5, 4]", [](auto& a) { a.g.shape[1] = 4; });
    r.check("v: got 4 heads, wanted a multiple of k's 3",
            [](auto& a) { a.q.shape[2] = a.k.shape[2] = 3; });
    r.check("q: got a head size of 257", [](auto& a) { a.q.shape[3] = a.k.shape[3] = 257; });
    r.check("initial_state: got shape [1, 4, 3, 5]", [](auto& a) { a.initial_state.shape[3] = 5; });
    r.check("v: got an array on cuda:1", [](auto& a) { a.v.device = 1; });
    r.check("cu_seqlens: got 4 at index 1", [&](auto& a) { a.cu_seqlens = short_offsets; });
    r.check("state_indices: got", [&](auto& a) { a.state_indices = past_the_pool; });
    r.check("chunk_size: got 0", [](auto& a) { a.options.chunk_size = 0; });
    r.check("scale: got inf", [](auto& a) { a.options.scale = HUGE_VAL; });
    r.check("out: got memory that overlaps v", [](auto& a) { a.out.out = a.v; });
    r.check("final_state: got shape [2, 4, 3, 6]", [](auto& a) { a.out.final_state.shape[0] = 2; });
    r.check<TypeError>("g: got int32", [](auto& a) { a.g.dtype = DType::int32; });
    r.check<TypeError>("cu_seqlens: got float64", [&](auto& a) {
      a.cu_seqlens = short_offsets;
      a.cu_seqlens.dtype = DType::float64;
    });
  }
  const Refusals<GdnCall> twin{{c.inputs(), c.outputs()}, ops[0]};
  twin.check<TypeError>("out: got float16, wanted bfloat16",
                        [](auto& a) { a.out.out.dtype = DType::float16; });
  twin.check<TypeError>("final_state: got float16, wanted float32",
                        [](auto& a) { a.out.final_state.dtype = DType::float16; });
  check_refused("grad_out: got nothing",
                [&] { oracle::gated_delta_rule_backward(c.inputs(), {}, {.v = c.out}); });
  check_refused("q's gradient: got shape [1, 5, 4, 6]",
                [&] { oracle::gated_delta_rule_backward(c.inputs(), {c.v}, {.q = c.out}); });
  check_refused("stage u: got shape",
                [&] { oracle::gated_delta_rule_stages(c.inputs(), {.u = c.out}); });
  check_same_bits(c.v, before.v);
  check_same_bits(c.out, before.out);
  check_same_bits(c.final_state, before.final_state);
}

TEST_CASE("arguments: inverses and solves") {
  const Array l = Array::random(DType::float32, {2, 3, 3}, {});
  const Array out(DType::float32, {2, 3, 3});
  struct Call {
    View l;
    View out;
  };
  const std::array<std::function<void(const Call&)>, 3> ops{
      [](auto& a) { tri_inverse(a.l, a.out); }, [](auto& a) { oracle::tri_inverse(a.l, a.out); },
      [](auto& a) { simulate::tri_inverse(a.l, a.out, {}, {}); }};
  for (const auto& op : ops) {
    const Refusals<Call> r{{l, out}, op};
    r.check("l: got shape [2, 3, 2], wanted square", [](auto& a) { a.l.shape[2] = 2; });
    r.check("l: got n = 1025, wanted at most", [](auto& a) { a.l.shape = {1, 1025, 1025}; });
    r.check("out: got shape [1, 3, 3], wanted [2, 3, 3]", [](auto& a) { a.out.shape[0] = 1; });
    r.check("out: got memory that overlaps l", [](auto& a) { a.l = a.out; });
    r.check<TypeError>("out: got int32", [](auto& a) { a.out.dtype = DType::int32; });
  }
  check_refused("method: got", [&] { tri_inverse(l, out, static_cast<InverseMethod>(99)); });
  check_refused("precision: got 64, wanted 53, 113", [&] { oracle::tri_inverse(l, out, {64}); });
  check_refused<TypeError>("the error estimate: got float32, wanted float64", [&] {
    oracle::tri_inverse(l, out, {53, Array(DType::float32, {2, 3, 3})});
  });
  check_refused("b: got shape [2, 2, 3], wanted [2, 3, 3]",
                [&] { oracle::tri_solve(l, Array(DType::float32, {2, 2, 3}), out); });
  check_refused("out: got shape [2, 3, 3], wanted [2]", [&] { oracle::condition_number(l, out); });
  check_same_bits(out, Array(DType::float32, {2, 3, 3}));
}

TEST_CASE("arguments: the convolution") {
  const Array x = Array::random(DType::float32, {1, 2, 9}, {1});
  const Array weight = Array::random(DType::float32, {2, 4}, {2});
  const Array state = Array::random(DType::float32, {1, 2, 3}, {3});
  const Array out(DType::float32, {1, 2, 9});
  const Refusals<ConvCall> r{{{x, weight, {}, state}, out},
                             [](auto& a) { causal_conv1d(a, {a.out, a.state}); }};
  r.check("weight: got a width of 9, wanted 1 to 8", [](auto& a) { a.weight.shape[1] = 9; });
  r.check("weight: got shape [1, 4], wanted [2, 4]", [](auto& a) { a.weight.shape[0] = 1; });
  r.check("state: got 2 past inputs, wanted 3 to 8", [](auto& a) { a.state.shape[2] = 2; });
  r.check("out: got memory that overlaps x", [](auto& a) { a.x = a.out; });
  r.check<TypeError>("x: got float64", [](auto& a) { a.x.dtype = DType::float64; });
  check_same_bits(out, Array(DType::float32, {1, 2, 9}));
  check_same_bits(state, Array::random(DType::float32, {1, 2, 3}, {3}));
}

TEST_CASE("arguments: compare and its assert form") {
  const Array one = Array::of<float>(DType::float32, {1}, {1});
  check_refused("actual: got shape [1], wanted [2]",
                [&] { std::ignore = compare(one, Array(DType::float32, {2})); });
  check_refused<Mismatch>("dtypes differ: got float32, expected float64", [&] {
    assert_bit_equal(one, Array::of<double>(DType::float64, {1}, {1}));
  });
  check_refused<Mismatch>("1 of 1 float32 elements differ",
                          [&] { assert_bit_equal(one, Array(DType::float32, {1})); });
  CHECK_NOTHROW(assert_bit_equal(one, one));
}

}  // namespace
}  // namespace lastbit::test
