// The CPU's models of the elementary functions, against checksums of CUDA's own from a GPU.
#include <doctest/doctest.h>

#include <fstream>
#include <string>

#include "kernels/arith/conv_step.hpp"
#include "kernels/arith/norm_step.hpp"
#include "support/isa.hpp"
#include "tests/cpp/checksums.hpp"

namespace lastbit::test {
namespace {

// A sanitized build, which is many times slower, takes a sample of the ranges.
#ifdef __SANITIZE_ADDRESS__
constexpr std::uint64_t range_step = 7;
#else
constexpr std::uint64_t range_step = 1;
#endif

TEST_CASE("functions: the models have CUDA's recorded checksums") {
  std::ifstream file(RECORDED_DIR "/functions.txt");
  std::string text;
  REQUIRE(std::getline(file, text));  // says where it was recorded
  for (int function = 0; function < std::ssize(function_names); ++function) {
    REQUIRE((file >> text && text == function_names[function]));
    for (std::uint64_t range = 0; range < 1U << (32 - recorded_range_bits); ++range) {
      std::uint64_t recorded = 0;
      REQUIRE(static_cast<bool>(file >> std::hex >> recorded));
      if (range % range_step != 0) continue;
      std::uint64_t sum = 0;
      vectorised(
          [&] { sum = model_checksum(function, range, recorded_range_bits, recorded_step); });
      CHECK_MESSAGE(sum == recorded, text, " in range ", range);
    }
  }
}

TEST_CASE("functions: zeros and infinities, which the recording may step over") {
  using namespace arith;
  CHECK(cuda_exp(0) == 1);
  CHECK(bits_of(cuda_exp(-HUGE_VALF)) == 0);
  CHECK(cuda_exp(HUGE_VALF) == HUGE_VALF);
  CHECK(cuda_rsqrt(0.0F) == HUGE_VALF);
  CHECK(cuda_rsqrt(-0.0F) == -HUGE_VALF);
  CHECK(bits_of(cuda_rsqrt(HUGE_VALF)) == 0);
  CHECK(is_negative_zero(cuda_sin(-0.0F)));
  CHECK(cuda_cos(0) == 1);
  CHECK(cuda_log(-0.0F) == -HUGE_VALF);
  CHECK(cuda_log(HUGE_VALF) == HUGE_VALF);
  CHECK(is_negative_zero(cuda_log1p(-0.0F)));
  CHECK(cuda_log1p(-1) == -HUGE_VALF);
  CHECK(cuda_log1p(HUGE_VALF) == HUGE_VALF);
  CHECK(is_nan(cuda_sin(HUGE_VALF)));
  CHECK(is_nan(cuda_cos(-HUGE_VALF)));
}

TEST_CASE("functions: the kernels' short SiLU rounds as torch's does, for every BF16") {
  using namespace arith;
  int differing = 0;
  for (std::uint32_t bits = 0; bits < 1U << 16; ++bits) {
    const float x = from_bits(bits << 16);
    differing += static_cast<int>(narrow<BFloat16>(silu_of_bfloat16(x)).bits !=
                                  narrow<BFloat16>(silu(x)).bits);
  }
  CHECK(differing == 0);
}

TEST_CASE("functions: the norm's short division is exact for every moderate 16-bit gate") {
  using namespace arith;
  int differing = 0;
  for (std::uint32_t i = 0; i < 1U << 16; ++i) {
    const auto bits = static_cast<std::uint16_t>(i);
    for (const float gate : {widen(BFloat16{bits}), widen(Float16{bits})}) {
      if (is_nan(gate) || std::fabs(gate) > largest_moderate_gate) continue;
      for (const Activation activation : {Activation::silu, Activation::sigmoid}) {
        differing += static_cast<int>(bits_of(apply_moderate_gate(1, gate, activation)) !=
                                      bits_of(apply_gate(1, gate, activation)));
      }
    }
  }
  CHECK(differing == 0);
}

}  // namespace
}  // namespace lastbit::test
