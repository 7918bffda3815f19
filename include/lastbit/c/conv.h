/* The convolution that feeds the gated delta rule (conv.hpp). */
#ifndef LASTBIT_C_CONV_H
#define LASTBIT_C_CONV_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lastbit_conv_args {
  size_t size;
  const lastbit_array* x;             /* [B, C, T] */
  const lastbit_array* weight;        /* [C, W] */
  const lastbit_array* bias;          /* optional, [C] */
  const lastbit_array* state;         /* optional, [B, C, L]: the inputs before x */
  const lastbit_array* out;           /* [B, C, T] */
  const lastbit_array* state_out;     /* optional, and not for the oracle; may be state itself */
  int32_t* parity;                    /* optional: receives 1 if eager's bits are promised */
  int64_t no_silu;                    /* a flag */
  const lastbit_array* cu_seqlens;    /* optional; the states then have a row for each sequence */
  const lastbit_array* state_indices; /* optional: slots in a pool, which is state and state_out */
  const int64_t* padding_slot; /* optional: an index that marks padding, as negative ones do */
} lastbit_conv_args;

lastbit_status lastbit_causal_conv1d(const lastbit_conv_args* args, const lastbit_options* options);

/* Your own kernel, as the checker calls it (kernel.h) */

typedef struct lastbit_causal_conv1d_call {
  size_t size;
  char* message;
  const lastbit_array* x;             /* [B, C, T] */
  const lastbit_array* weight;        /* [C, W]; W is 4 without the feature other_widths */
  const lastbit_array* out;           /* as x, after SiLU */
  const lastbit_array* bias;          /* the feature of that name: [C] */
  const lastbit_array* state;         /* likewise: [N, C, W], to be updated in place */
  const lastbit_array* cu_seqlens;    /* packing: N + 1 offsets into the one row */
  const lastbit_array* state_indices; /* state_pool: each sequence's slot in the state */
} lastbit_causal_conv1d_call;

typedef int lastbit_causal_conv1d_kernel(const lastbit_causal_conv1d_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
