/* RoPE (rope.hpp). */
#ifndef LASTBIT_C_ROPE_H
#define LASTBIT_C_ROPE_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { LASTBIT_PAIR_HALF = 0, LASTBIT_PAIR_ADJACENT = 1, LASTBIT_PAIR_ADJACENT_TO_HALF = 2 };
enum {
  LASTBIT_ROUND_STEP = 0,
  LASTBIT_ROUND_WIDE = 1,
  LASTBIT_ROUND_ADDCMUL = 2,
  LASTBIT_ROUND_ADDCMUL_COS = 3,
  LASTBIT_ROUND_FMA = 4,
  LASTBIT_ROUND_FMA_COS = 5,
  LASTBIT_ROUND_COMPLEX = 6,
  LASTBIT_ROUND_ONCE = 7
};
enum { LASTBIT_TABLE_LANE = 0, LASTBIT_TABLE_PAIR = 1, LASTBIT_TABLE_DOUBLED = 2 };
enum { LASTBIT_SLICE_FRONT = 0, LASTBIT_SLICE_BACK = 1 };
enum {
  LASTBIT_ZEROS_POSITIVE = 0,
  LASTBIT_ZEROS_BEFORE_CAST = 1,
  LASTBIT_ZEROS_KEEP_ROTATED = 2,
  LASTBIT_ZEROS_KEEP = 3
};

typedef struct lastbit_rope_args {
  size_t size;
  const lastbit_array* q;
  const lastbit_array* k; /* optional, with k_out */
  const lastbit_array* cos;
  const lastbit_array* sin;
  const lastbit_array* positions; /* optional: the tables' rows to take */
  const lastbit_array* q_out;     /* may be q itself */
  const lastbit_array* k_out;
  int32_t unsqueeze_dim;     /* the head axis: 1 for [B, H, T, D], 2 for [B, T, H, D] */
  int32_t pairing;           /* LASTBIT_PAIR_ */
  int32_t rounding;          /* LASTBIT_ROUND_ */
  int32_t table;             /* LASTBIT_TABLE_ */
  int32_t slice;             /* LASTBIT_SLICE_ */
  int32_t round_tables;      /* a flag */
  int32_t negate_sin;        /* a flag */
  int32_t backward;          /* a flag: q and k are the results' gradients */
  int32_t backward_rounding; /* LASTBIT_ROUND_ */
  int32_t grad_zeros;        /* LASTBIT_ZEROS_ */
} lastbit_rope_args;

lastbit_status lastbit_rope(const lastbit_rope_args* args, const lastbit_options* options);

/* Your own kernel, as the checker calls it (kernel.h) */

typedef struct lastbit_rope_call {
  size_t size;
  char* message;
  const lastbit_array* q;     /* [B, H, T, D] */
  const lastbit_array* k;     /* [B, Hk, T, D] */
  const lastbit_array* cos;   /* [B or 1, T, R]; R is D without the feature partial_width */
  const lastbit_array* sin;   /* as cos */
  const lastbit_array* q_out; /* as q */
  const lastbit_array* k_out; /* as k */
  int64_t unsqueeze_dim;      /* the feature of that name: 2 for [B, T, H, D] */
} lastbit_rope_call;

typedef int lastbit_rope_kernel(const lastbit_rope_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
