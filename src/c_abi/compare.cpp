#include "lastbit/compare.hpp"
#include <algorithm>
#include <cstring>
#include "src/c_abi/common.hpp"

namespace lastbit::c_abi {
namespace {

std::int64_t place_of(const std::optional<Difference>& difference, const View& view) {
  if (!difference) return -1;
  std::int64_t place = 0;
  for (int axis = 0; axis < view.ndim; ++axis) {
    place = place * view.shape[axis] + difference->index[axis];
  }
  return place;
}

void run_compare(const lastbit_array* actual, const lastbit_array* expected,
                 lastbit_comparison* result, const Settings& settings) {
  const std::size_t size =
      checked_size("result", result, LASTBIT_SIZE_THROUGH(lastbit_comparison, rel_l2_error));
  const View view = view_of("actual", actual);
  const Comparison found = compare(view, view_of("expected", expected), settings.context);
  say(describe(found));
  const lastbit_comparison known{size,
                                 found.count,
                                 found.differing,
                                 found.nan_mismatches,
                                 found.zero_sign_mismatches,
                                 place_of(found.first, view),
                                 place_of(found.worst, view),
                                 found.max_ulps,
                                 found.max_abs_error,
                                 found.max_rel_error,
                                 found.rel_l2_error};
  std::memset(result, 0, size);  // a newer header's fields read as zero
  std::memcpy(result, &known, std::min(size, sizeof known));
}

}  // namespace
}  // namespace lastbit::c_abi

lastbit_status lastbit_compare(const lastbit_array* actual, const lastbit_array* expected,
                               lastbit_comparison* result, const lastbit_options* options) {
  return lastbit::c_abi::guarded(lastbit::c_abi::run_compare, options, actual, expected, result);
}
