// Overlap detection, against a list of every byte that a view touches.
#include <doctest/doctest.h>

#include <bitset>
#include <random>
#include <utility>

#include "src/common/overlap.hpp"

namespace lastbit::test {
namespace {

constexpr int arena_size = 2048;
alignas(8) constexpr std::array<char, arena_size> arena{};

View random_view(std::mt19937& random) {
  const auto pick = [&](int low, int high) {
    return low + static_cast<int>(random() % static_cast<unsigned>(high - low + 1));
  };
  View view{.dtype = static_cast<DType>(pick(1, 3)), .ndim = pick(0, 3)};
  view.data = const_cast<char*>(arena.data()) + arena_size / 2 + pick(-6, 6) * size_of(view.dtype);
  for (int axis = 0; axis < view.ndim; ++axis) {
    view.shape[axis] = pick(0, 30) == 0 ? 0 : pick(1, 4);
    view.strides[axis] = pick(-12, 12);
  }
  return view;
}

std::bitset<arena_size> bytes_of(const View& view) {
  std::bitset<arena_size> touched;
  const std::int64_t base = static_cast<const char*>(view.data) - arena.data();
  for (std::int64_t i = 0; i < view.size(); ++i) {
    const std::int64_t first = base + view.flat_offset(i, view.ndim) * size_of(view.dtype);
    for (std::int64_t byte = 0; byte < size_of(view.dtype); ++byte) touched.set(first + byte);
  }
  return touched;
}

TEST_CASE("overlap: two small views are judged exactly") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int overlapping = 0;
  constexpr int trials = 5000;
  for (int trial = 0; trial < trials; ++trial) {
    const View a = random_view(random);
    const View b = random_view(random);
    const bool shared = (bytes_of(a) & bytes_of(b)).any();
    REQUIRE_MESSAGE(may_overlap(a, b) == shared, "trial ", trial);
    overlapping += shared ? 1 : 0;
  }
  CHECK(overlapping > trials / 10);
  CHECK(overlapping < trials * 9 / 10);
}

TEST_CASE("overlap: a view that repeats an element is never passed") {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  int repeating = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const View view = random_view(random);
    if (std::cmp_equal(bytes_of(view).count(), view.size() * size_of(view.dtype))) continue;
    REQUIRE_MESSAGE(may_overlap_itself(view), "trial ", trial);
    ++repeating;
  }
  CHECK(repeating > 100);
}

TEST_CASE("overlap: the q and k of one large fused projection are apart") {
  const auto heads = [](std::int64_t first, std::int64_t count) {
    constexpr std::int64_t token = 96;  // 48 heads of 2
    return View{.data = const_cast<char*>(arena.data()) + first * 2 * 4,
                .ndim = 4,
                .shape = {64, count, 131072, 2},
                .strides = {131072 * token, 2, token, 1}};
  };
  CHECK_FALSE(may_overlap(heads(0, 32), heads(32, 8)));
  CHECK(may_overlap(heads(0, 33), heads(32, 8)));
  CHECK_FALSE(may_overlap_itself(heads(0, 48)));
  CHECK(may_overlap_itself(heads(0, 49)));
}

}  // namespace
}  // namespace lastbit::test
