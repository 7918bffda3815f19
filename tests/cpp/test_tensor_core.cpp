// The CPU's model of the tensor core, against checksums of the hardware's results.
#include <doctest/doctest.h>

#include <fstream>
#include <string>

#include "tests/cpp/dot_products.hpp"

namespace lastbit::test {
namespace {

TEST_CASE("tensor core: the model has the hardware's recorded checksums") {
  std::ifstream file(RECORDED_DIR "/tensor_core.txt");
  std::string origin;
  REQUIRE(std::getline(file, origin));
  for (const Format format : tensor_formats) {
    for (int kind = 0; kind < std::ssize(dot_kinds); ++kind) {
      std::uint64_t recorded = 0;
      REQUIRE(static_cast<bool>(file >> std::hex >> recorded));
      CHECK_MESSAGE(checksum(DotProducts(format, kind, 0).modelled()) == recorded,
                    std::string(dot_kinds[kind].name), " in format ", static_cast<int>(format));
    }
  }
}

TEST_CASE("tensor core: a term under the grid is lost, and only within its own group") {
  // 1 - 1 + 2^-26. In a group of its own, the small term meets an accumulator of zero.
  const auto sum_with_small_term_at = [](int place) {
    std::array<float, 17> a{1, -1};
    std::array<float, 17> b{1, 1};
    a[place] = b[place] = 0x1p-13F;
    float c = 0;
    cpu::add_tensor_product(Format::bfloat16, {a.data(), 1, 17, 17}, {b.data(), 17, 1, 1},
                            {&c, 1, 1, 1});
    return c;
  };
  CHECK(sum_with_small_term_at(15) == 0);
  CHECK(sum_with_small_term_at(16) == 0x1p-26F);
}

}  // namespace
}  // namespace lastbit::test
