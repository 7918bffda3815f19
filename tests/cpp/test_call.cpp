// What every call promises: a failure leaves the caller's arrays alone, and the host's
// floating-point settings change nothing.
#include <cfenv>
#include <functional>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "src/common/call.hpp"
#include "tests/cpp/arrays.hpp"

namespace lastbit::test {
namespace {

/// Overwrites `view` inside a call that `protect` has prepared, and then fails.
void write_and_fail(const View& view, const Context& context,
                    const std::function<void(Call&)>& protect) {
  const auto op = [&] {
    Call call(context);
    protect(call);
    fill_random(view, {.seed = 99});
    throw std::bad_alloc();
  };
  CHECK_THROWS_AS(op(), std::bad_alloc);
}

TEST_CASE("call: a failure puts back an output of any strides") {
  const Array before = Array::random(DType::bfloat16, {6, 300, 200}, {1});
  const Array array = before;  // NOLINT(*-unnecessary-copy-*): written through its view
  View turned = array;         // every other lane, with the rows backwards and the axes swapped
  turned.data = static_cast<std::uint16_t*>(turned.data) + std::ptrdiff_t{299} * 200;
  turned.shape = {100, 300, 6};
  turned.strides = {2, -200, 60000};
  for (const View& view : {View(array), turned, View::contiguous(turned.data, turned.dtype, {})}) {
    write_and_fail(view, {.threads = 2}, [&](Call& call) { call.protect(view); });
    check_same_bits(array, before);
  }
}

TEST_CASE("call: disposable outputs are put back only where they are updated in place") {
  const Array before = Array::random(DType::float32, {5, 7}, {1});
  const Array array = before;  // NOLINT(*-unnecessary-copy-*): written through its view
  const Context context{.disposable_outputs = true};
  write_and_fail(array, context,
                 [&](Call& call) { check_same_bits(call.protect_update(array, array), before); });
  check_same_bits(array, before);
  write_and_fail(array, context, [&](Call& call) { call.protect_update(before, array); });
  CHECK_FALSE(compare(array, before).equal());
}

TEST_CASE("call: an oracle in place reads its inputs as they were, in every run") {
  const RopeCase c{.tokens = 200};
  oracle::rope(c.inputs(), c.outputs());
  oracle::rope(c.inputs(), {c.q, c.k});
  check_same_bits(c.q, c.q_out);
  check_same_bits(c.k, c.k_out);
}

/// Makes this thread round upwards and flush subnormal inputs and results to zero.
void spoil_environment() {
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  constexpr unsigned ftz_and_daz = 0x8040;
  _mm_setcsr(_mm_getcsr() | ftz_and_daz);
#elif defined(__aarch64__)
  constexpr std::uint64_t fz = 1 << 24;
  std::uint64_t fpcr = 0;
  asm volatile("mrs %0, fpcr" : "=r"(fpcr));
  asm volatile("msr fpcr, %0" : : "r"(fpcr | fz));
#endif
}

/// The results of every op, twin and oracle, on inputs that are near or below the normal range.
std::vector<Array> all_results(const Context& context) {
  std::vector<Array> results;
  const auto tiny = [](Sizes shape) {
    return Array::random(DType::float32, shape, {.seed = 7, .scale = 1e-38});
  };
  const auto add = [&](DType dtype, Sizes shape) -> View {
    return results.emplace_back(dtype, shape);
  };
  const GdnCase gdn{{1, 70, 1, 2, 2, 48, 64}, DType::float32, 1e-38};
  const RopeCase rope_case{.dtype = DType::float32};
  const RopeInputs rope_in{
      results.emplace_back(tiny({2, 4, 5, 32})), {}, rope_case.cos, rope_case.sin};
  const Array l = Array::random(DType::float32, {3, 20, 20}, {.seed = 8, .scale = 1e-19});
  const Array weight = Array::random(DType::float32, {3, 4}, {9});
  const Array x = tiny({1, 3, 50});
  const Array positions = Array::indices({1, 1000, 77777});
  const RopeConfig config{.type = RopeType::linear, .width = 16, .theta = 1e36, .factor = 3e7};

  for (const auto rule : {chunk_gated_delta_rule, recurrent_gated_delta_rule}) {
    rule(gdn.inputs(), {add(DType::float32, {1, 70, 2, 64})}, {.l2norm = true}, context);
  }
  rope(rope_in, {add(DType::float32, {2, 4, 5, 32})}, {}, context);
  tri_inverse(l, add(DType::float32, {3, 20, 20}), InverseMethod::doubling, context);
  causal_conv1d({x, weight}, {add(DType::float32, {1, 3, 50})}, context);
  rope_frequencies(config, add(DType::float32, {8}));
  rope_tables(config, {positions}, {add(DType::float32, {3, 16}), add(DType::float32, {3, 16})},
              TableForm::half, context);
  for (const DType dtype : {DType::float32, DType::float64}) {
    oracle::gated_delta_rule(gdn.inputs(), {add(dtype, {1, 70, 2, 64})}, {}, {}, context);
    oracle::rope(rope_in, {add(dtype, {2, 4, 5, 32})}, {}, {}, context);
    oracle::tri_inverse(l, add(dtype, {3, 20, 20}), {}, context);
    oracle::causal_conv1d({x, weight}, add(dtype, {1, 3, 50}), {}, context);
    oracle::rope_frequencies(config, add(dtype, {8}));
    oracle::rope_tables(config, {positions}, {add(dtype, {3, 16}), add(dtype, {3, 16})},
                        TableForm::half, {}, context);
  }
  const Comparison found = compare(results[1], results[2], context);
  results.push_back(Array::of<double>(
      DType::float64, {3}, {found.rel_l2_error, found.max_abs_error, found.max_rel_error}));
  return results;
}

TEST_CASE("call: the host's rounding mode and flush-to-zero change no result, and are kept") {
  const std::vector<Array> expected = all_results({.threads = 1});
  for (const int threads : {1, 3}) {
    std::vector<Array> got;
    int mode = 0;
    {
      const DefaultFloatEnvironment restored;
      spoil_environment();
      got = all_results({.threads = threads});
      mode = std::fegetround();
    }
    CHECK(mode == FE_UPWARD);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      CAPTURE(i);
      check_same_bits(got[i], expected[i]);
    }
  }
}

TEST_CASE("compare: norms hold over the whole range of doubles") {
  for (const double scale : {0x1p-1070, 1e-170, 1.0, 1e170, 0x1p1020}) {
    const Array expected = Array::of<double>(DType::float64, {3}, {3 * scale, 0, 4 * scale});
    const Array actual = Array::of<double>(DType::float64, {3}, {3 * scale, scale, 4 * scale});
    CHECK(compare(actual, expected).rel_l2_error == doctest::Approx(0.2).epsilon(1e-14));
  }
}

}  // namespace
}  // namespace lastbit::test
