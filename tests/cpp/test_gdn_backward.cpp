// The gradients of the gated delta rule through the C++ API. The Python tests hold their bits to
// recordings of eager.
#include "tests/cpp/gdn_gradients.hpp"

namespace lastbit::test {
namespace {

TEST_CASE("GDN's gradients are the oracle's, and the same on any number of threads") {
  for (const GdnSizes sizes : {GdnSizes{2, 70, 2, 1, 3, 33, 7}, GdnSizes{1, 5, 1, 2, 2, 64, 64}}) {
    const GdnCase c{sizes, DType::float32};
    const GradientArrays truth(c);
    const GradientArrays one(c);
    const GradientArrays many(c);
    const GdnOptions options{.l2norm = true};
    oracle::gated_delta_rule_backward(c.inputs(), c.outputs(), truth.views(), options);
    const Parity parity = chunk_gated_delta_rule_backward(c.inputs(), c.outputs(), one.views(),
                                                          options, {.threads = 1});
    chunk_gated_delta_rule_backward(c.inputs(), c.outputs(), many.views(), options, {.threads = 3});
    CHECK(parity.promised() == (sizes.key_size == 64));
    CHECK(parity.gap == gdn_gradient_parity(c.inputs(), c.outputs(), options).gap);
    for (std::size_t i = 0; i < truth.arrays.size(); ++i) {
      CHECK(compare(one.arrays[i], truth.arrays[i]).rel_l2_error < 1e-5);
      check_same_bits(many.arrays[i], one.arrays[i]);
    }
  }
}

TEST_CASE("any of GDN's gradients may be left out") {
  const GdnCase c{{1, 9, 1, 1, 2, 8, 8}};
  const GradientArrays all(c);
  const Array only_g = c.g;
  chunk_gated_delta_rule_backward(c.inputs(), {c.out}, all.views());
  chunk_gated_delta_rule_backward(c.inputs(), {c.out}, {.g = only_g});
  check_same_bits(only_g, all.arrays[3]);
}

TEST_CASE("GDN's gradients refuse bad arguments") {
  const GdnCase c{{1, 9, 1, 1, 2, 8, 8}};
  const auto call = [&](const GdnGradients& gradients) {
    chunk_gated_delta_rule_backward(c.inputs(), c.outputs(), gradients);
  };
  const Array like_v = c.v;
  const Array wide_q(DType::float32, {1, 9, 1, 8});
  CHECK_THROWS_WITH_AS(call({.q = like_v}), doctest::Contains("q's gradient: got shape"),
                       ValueError);
  CHECK_THROWS_WITH_AS(call({.q = wide_q}), doctest::Contains("q's gradient: got float32"),
                       TypeError);
  CHECK_THROWS_WITH_AS(call({.v = c.out}), doctest::Contains("overlaps grad_out"), ValueError);
  GdnInputs pooled = c.inputs();
  const Array slots = Array::indices({0});
  pooled.state_indices = slots;
  CHECK_THROWS_WITH_AS(chunk_gated_delta_rule_backward(pooled, c.outputs(), {}),
                       doctest::Contains("state_indices"), ValueError);
}

}  // namespace
}  // namespace lastbit::test
