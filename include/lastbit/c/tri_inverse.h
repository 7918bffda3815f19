/* The gated delta rule's triangular inverse (tri_inverse.hpp). */
#ifndef LASTBIT_C_TRI_INVERSE_H
#define LASTBIT_C_TRI_INVERSE_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  LASTBIT_INVERSE_SUBSTITUTION = 0,
  LASTBIT_INVERSE_DOUBLING = 1,
  LASTBIT_INVERSE_TORCH = 2,
  LASTBIT_INVERSE_FLA = 3
};

typedef struct lastbit_tri_inverse_args {
  size_t size;
  const lastbit_array* l;   /* [..., n, n] */
  const lastbit_array* out; /* (I + the strictly lower part of l)^-1 */
  int32_t* parity;          /* optional: receives 1 if the method's bits are promised */
  int64_t method;           /* LASTBIT_INVERSE_ */
} lastbit_tri_inverse_args;

lastbit_status lastbit_tri_inverse(const lastbit_tri_inverse_args* args,
                                   const lastbit_options* options);

/* Your own kernel, as the checker calls it (kernel.h) */

typedef struct lastbit_tri_inverse_call {
  size_t size;
  char* message;
  const lastbit_array* l;       /* [count, n, n], strictly lower */
  const lastbit_array* inverse; /* output, as l: the inverse of I + l, zeros included */
} lastbit_tri_inverse_call;

typedef int lastbit_tri_inverse_kernel(const lastbit_tri_inverse_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
