/* The gates (gates.hpp). */
#ifndef LASTBIT_C_GATES_H
#define LASTBIT_C_GATES_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { LASTBIT_SOFTPLUS_LOG1P = 0, LASTBIT_SOFTPLUS_LOG = 1 };

typedef struct lastbit_gates_args {
  size_t size;
  const lastbit_array* a;        /* b's shape, or that with a last axis of K channels */
  const lastbit_array* b;        /* [B, T, H], [T, H] or [H] */
  const lastbit_array* a_log;    /* [H] */
  const lastbit_array* dt_bias;  /* [H], or [H K] */
  const lastbit_array* g_out;    /* a's shape, in FP32 */
  const lastbit_array* beta_out; /* b's shape and dtype */
  int32_t* parity;               /* optional: receives 1 if eager's bits are promised */
  double lower_bound;            /* unless 0, g is this times a sigmoid */
  double beta_factor;            /* 0 stands for 1 */
  int64_t softplus;              /* LASTBIT_SOFTPLUS_ */
} lastbit_gates_args;

lastbit_status lastbit_gdn_gates(const lastbit_gates_args* args, const lastbit_options* options);

/* Your own kernel, as the checker calls it (kernel.h) */

typedef struct lastbit_gdn_gates_call {
  size_t size;
  char* message;
  const lastbit_array* a;     /* [B, T, H] */
  const lastbit_array* b;     /* as a */
  const lastbit_array* A_log; /* [H] */
  const lastbit_array* dt_bias;
  const lastbit_array* g;    /* output, FP32 [B, T, H] */
  const lastbit_array* beta; /* output, as b */
} lastbit_gdn_gates_call;

typedef int lastbit_gdn_gates_kernel(const lastbit_gdn_gates_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
