/* A GDN layer's decode step (step.hpp). Its options are those of the ops that it is made of. */
#ifndef LASTBIT_C_STEP_H
#define LASTBIT_C_STEP_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "gates.h"
#include "gdn.h"
#include "norm.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lastbit_step_args {
  size_t size;
  const lastbit_array* x;             /* [B, C] */
  const lastbit_array* a;             /* [B, Hv] or [B, Hv, K] */
  const lastbit_array* b;             /* [B, Hv] */
  const lastbit_array* z;             /* [B, Hv, V] */
  const lastbit_array* conv_state;    /* [slots, C, L], updated in place */
  const lastbit_array* state;         /* [slots, Hv, K, V], updated in place */
  const lastbit_array* conv_weight;   /* [C, W] */
  const lastbit_array* a_log;         /* [Hv] */
  const lastbit_array* dt_bias;       /* [Hv] or [Hv K] */
  const lastbit_array* norm_weight;   /* [V] */
  const lastbit_array* conv_bias;     /* optional, [C] */
  const lastbit_array* state_indices; /* optional, [B] */
  const lastbit_array* out;           /* [B, Hv, V] */
  const int64_t* padding_slot;        /* optional */
  const double* eps;                  /* optional */
  int32_t* parity;                    /* optional: receives 1 if the profile's bits are promised */
  double scale;
  double lower_bound;
  double beta_factor;
  int32_t state_layout;
  int32_t state_dtype;
  int32_t softplus;
  int32_t activation;
  int32_t wide;
  int32_t profile;
} lastbit_step_args;

lastbit_status lastbit_gdn_decode_step(const lastbit_step_args* args,
                                       const lastbit_options* options);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
