/* Comparing (compare.hpp). */
#ifndef LASTBIT_C_COMPARE_H
#define LASTBIT_C_COMPARE_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The caller sets `size`, and the library the rest. Places count elements in row-major order. */
typedef struct lastbit_comparison {
  size_t size;
  int64_t count;
  int64_t differing; /* in the bits of actual's dtype; any NaN equals any NaN */
  int64_t nan_mismatches;
  int64_t zero_sign_mismatches;
  int64_t first; /* the first place that differs, or -1 */
  int64_t worst; /* the first place with max_ulps, or -1 */
  double max_ulps;
  double max_abs_error;
  double max_rel_error;
  double rel_l2_error;
} lastbit_comparison;

/* Both are float arrays of one shape, on the CPU. A difference is no error. */
lastbit_status lastbit_compare(const lastbit_array* actual, const lastbit_array* expected,
                               lastbit_comparison* result, const lastbit_options* options);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
