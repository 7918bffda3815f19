/* The RMS norms (norm.hpp). */
#ifndef LASTBIT_C_NORM_H
#define LASTBIT_C_NORM_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { LASTBIT_ACTIVATION_SILU = 0, LASTBIT_ACTIVATION_SIGMOID = 1 };

typedef struct lastbit_gated_norm_args {
  size_t size;
  const lastbit_array* x;
  const lastbit_array* gate;
  const lastbit_array* weight;
  const lastbit_array* out; /* may be x itself */
  const double* eps;        /* optional: 1e-6 without it */
  int32_t* parity;          /* optional: receives 1 if eager's bits are promised */
  int32_t activation;       /* LASTBIT_ACTIVATION_ */
  int32_t wide;             /* a flag: only the result is rounded */
  int64_t profile;          /* LASTBIT_PROFILE_ */
} lastbit_gated_norm_args;

lastbit_status lastbit_gated_rms_norm(const lastbit_gated_norm_args* args,
                                      const lastbit_options* options);

typedef struct lastbit_norm_rope_args {
  size_t size;
  const lastbit_array* q;
  const lastbit_array* k; /* optional, with k_weight and k_out */
  const lastbit_array* q_weight;
  const lastbit_array* k_weight;
  const lastbit_array* cos;
  const lastbit_array* sin;
  const lastbit_array* q_out; /* may be q itself */
  const lastbit_array* k_out;
  const double* eps;     /* optional: 1e-6 without it */
  int32_t* parity;       /* optional: receives 1 if eager's bits are promised */
  int32_t unsqueeze_dim; /* the head axis: 1 for [B, H, T, D], 2 for [B, T, H, D] */
  int32_t plain_weight;  /* a flag: the factor is the weight, not 1 + the weight */
  int32_t step;          /* a flag: the norm is rounded before the weight too */
  int32_t profile;       /* LASTBIT_PROFILE_ */
} lastbit_norm_rope_args;

lastbit_status lastbit_norm_rope(const lastbit_norm_rope_args* args,
                                 const lastbit_options* options);

/* Your own kernel, as the checker calls it (kernel.h) */

typedef struct lastbit_gated_rms_norm_call {
  size_t size;
  char* message;
  const lastbit_array* x;      /* [B, T, H, D] */
  const lastbit_array* gate;   /* as x */
  const lastbit_array* weight; /* [D] */
  const lastbit_array* out;    /* as x */
  double eps;
} lastbit_gated_rms_norm_call;

typedef int lastbit_gated_rms_norm_kernel(const lastbit_gated_rms_norm_call* call);

typedef struct lastbit_norm_rope_call {
  size_t size;
  char* message;
  const lastbit_array* q;        /* [B, H, T, D] */
  const lastbit_array* k;        /* [B, Hk, T, D] */
  const lastbit_array* q_weight; /* [D]; the factor is 1 + weight */
  const lastbit_array* k_weight;
  const lastbit_array* cos; /* as for RoPE */
  const lastbit_array* sin;
  const lastbit_array* q_out;
  const lastbit_array* k_out;
  double eps;
} lastbit_norm_rope_call;

typedef int lastbit_norm_rope_kernel(const lastbit_norm_rope_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
