// The gates, the norms and RoPE from positions give through the C ABI what the C++ API gives.
#include <algorithm>
#include <list>

#include "lastbit/lastbit.h"
#include "tests/cpp/arrays.hpp"

namespace lastbit::test {
namespace {

constexpr DType bf16 = DType::bfloat16;

/// Describes row-major arrays to the C ABI, for as long as it lives.
class Describer {
 public:
  const lastbit_array* operator()(const View& view) {
    lastbit_array& array = arrays_.emplace_back();
    array.data = view.data;
    array.dtype = LASTBIT_BFLOAT16 + static_cast<int>(view.dtype);
    array.ndim = view.ndim;
    std::ranges::copy(view.shape, std::begin(array.shape));
    return &array;
  }

 private:
  std::list<lastbit_array> arrays_;
};

const lastbit_options oracle_113{sizeof(lastbit_options), 113, 1, nullptr};

TEST_CASE("C ABI: the gates") {
  const Array a = Array::random(bf16, {5, 3, 2}, {.seed = 1, .scale = 10});
  const Array b = Array::random(bf16, {5, 3}, {2});
  const Array a_log = Array::random(bf16, {3}, {3});
  const Array dt_bias = Array::random(DType::float32, {6}, {4});
  const std::array g{Array(DType::float32, {5, 3, 2}), Array(DType::float32, {5, 3, 2})};
  const std::array beta{b, b};
  Describer c;
  std::int32_t parity = 0;
  lastbit_gates_args args{sizeof args, c(a),    c(b), c(a_log), c(dt_bias),          c(g[0]),
                          c(beta[0]),  &parity, 0,    2,        LASTBIT_SOFTPLUS_LOG};
  REQUIRE(lastbit_gdn_gates(&args, nullptr) == LASTBIT_OK);
  gdn_gates({a, b, a_log, dt_bias}, {g[1], beta[1]}, {.softplus = Softplus::log, .beta_factor = 2});
  check_same_bits(g[0], g[1]);
  check_same_bits(beta[0], beta[1]);
  CHECK(parity == 1);

  args.lower_bound = -5;
  REQUIRE(lastbit_gdn_gates(&args, &oracle_113) == LASTBIT_OK);
  oracle::gdn_gates({a, b, a_log, dt_bias}, {g[1], beta[1]}, {.lower_bound = -5}, {113});
  check_same_bits(g[0], g[1]);
}

TEST_CASE("C ABI: the gated norm, in place too") {
  const Array x = Array::random(bf16, {3, 20}, {1});
  const Array gate = Array::random(bf16, {3, 20}, {2});
  const Array weight = Array::random(bf16, {20}, {3});
  const Array expected(bf16, {3, 20});
  const double eps = 0.25;
  gated_rms_norm({x, gate, weight}, expected, {eps, Activation::sigmoid, NormRounding::wide});
  Describer c;
  const lastbit_gated_norm_args args{
      sizeof args, c(x), c(gate), c(weight), c(x), &eps, nullptr, LASTBIT_ACTIVATION_SIGMOID, 1, 0};
  REQUIRE(lastbit_gated_rms_norm(&args, nullptr) == LASTBIT_OK);
  check_same_bits(x, expected);
}

TEST_CASE("C ABI: the norm with RoPE") {
  const RopeCase from_c;
  const RopeCase from_cpp;
  const Array q_weight = Array::random(bf16, {from_c.size}, {5});
  const Array k_weight = Array::random(bf16, {from_c.size}, {6});
  const NormRopeInputs inputs{from_cpp.inputs(), q_weight, k_weight};
  const NormRopeOptions qwen3{.one_plus_weight = false, .rounding = NormRounding::step};
  Describer c;
  const lastbit_norm_rope_args args{sizeof args,
                                    c(from_c.q),
                                    c(from_c.k),
                                    c(q_weight),
                                    c(k_weight),
                                    c(from_c.cos),
                                    c(from_c.sin),
                                    c(from_c.q_out),
                                    c(from_c.k_out),
                                    nullptr,
                                    nullptr,
                                    1,
                                    1,
                                    1,
                                    0};
  REQUIRE(lastbit_norm_rope(&args, nullptr) == LASTBIT_OK);
  norm_rope(inputs, from_cpp.outputs(), qwen3);
  check_same_bits(from_c.q_out, from_cpp.q_out);
  check_same_bits(from_c.k_out, from_cpp.k_out);

  REQUIRE(lastbit_norm_rope(&args, &oracle_113) == LASTBIT_OK);
  oracle::norm_rope(inputs, from_cpp.outputs(), qwen3, {113});
  check_same_bits(from_c.k_out, from_cpp.k_out);
}

TEST_CASE("C ABI: RoPE from positions") {
  const RopeCase from_c;
  const RopeCase from_cpp;
  const Array positions = Array::of<std::int64_t>(DType::int64, {1, 5}, {0, 7, 300, 5000, 90000});
  Describer c;
  lastbit_rope_args args{};
  args.size = sizeof args;
  args.q = c(from_c.q);
  args.q_out = c(from_c.q_out);
  args.unsqueeze_dim = 1;
  lastbit_rope_tables_args angles{};
  angles.size = sizeof angles;
  angles.positions = c(positions);
  angles.width = 16;
  REQUIRE(lastbit_rope_positions(&args, &angles, nullptr) == LASTBIT_OK);
  rope_tables({.width = 16}, {positions}, {from_cpp.cos, from_cpp.sin});
  rope(from_cpp.inputs(), from_cpp.outputs());
  check_same_bits(from_c.q_out, from_cpp.q_out);

  args.cos = c(from_c.cos);
  CHECK(lastbit_rope_positions(&args, &angles, nullptr) == LASTBIT_VALUE_ERROR);
}

TEST_CASE("C ABI: the convolution on packed sequences in a pool") {
  const Array x = Array::random(bf16, {1, 3, 9}, {1});
  const Array weight = Array::random(bf16, {3, 4}, {2});
  const Array offsets = Array::indices({0, 2, 8, 9});
  const Array slots = Array::indices({3, 0, 1});
  const std::array pool{Array::random(bf16, {4, 3, 4}, {3}), Array::random(bf16, {4, 3, 4}, {3})};
  const std::array out{x, x};
  const std::int64_t padding = 0;
  Describer c;
  const lastbit_conv_args args{sizeof args, c(x),    c(weight), nullptr,    c(pool[0]), c(out[0]),
                               c(pool[0]),  nullptr, 0,         c(offsets), c(slots),   &padding};
  REQUIRE(lastbit_causal_conv1d(&args, nullptr) == LASTBIT_OK);
  causal_conv1d({x, weight, {}, pool[1], true, offsets, slots, padding}, {out[1], pool[1]});
  check_same_bits(out[0], out[1]);
  check_same_bits(pool[0], pool[1]);
}

}  // namespace
}  // namespace lastbit::test
