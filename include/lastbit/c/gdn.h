/* The gated delta rule (gdn.hpp). */
#ifndef LASTBIT_C_GDN_H
#define LASTBIT_C_GDN_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { LASTBIT_RULE_AS_HF = 0, LASTBIT_RULE_CHUNKED = 1, LASTBIT_RULE_RECURRENT = 2 };
enum { LASTBIT_STATE_KV = 0, LASTBIT_STATE_VK = 1 };

typedef struct lastbit_gdn_args {
  size_t size;
  const lastbit_array* q;             /* [B, T, Hk, K] */
  const lastbit_array* k;             /* [B, T, Hk, K] */
  const lastbit_array* v;             /* [B, T, Hv, V] */
  const lastbit_array* g;             /* [B, T, Hv] or [B, T, Hv, K], the log of the decay */
  const lastbit_array* beta;          /* [B, T, Hv] */
  const lastbit_array* initial_state; /* optional, [N, Hv, K, V] */
  const lastbit_array* cu_seqlens;    /* optional */
  const lastbit_array* state_indices; /* optional */
  const lastbit_array* out;           /* [B, T, Hv, V] */
  const lastbit_array* final_state;   /* optional; may be initial_state itself */
  int32_t* parity;                    /* optional: receives 1 if the profile's bits are promised */
  double scale;                       /* 0 takes K^-0.5 */
  int32_t rule;                       /* LASTBIT_RULE_ */
  int32_t profile;                    /* LASTBIT_PROFILE_ */
  int32_t l2norm;                     /* a flag */
  int32_t chunk_size;                 /* 0 takes 64 */
  /* With state_indices. */
  const lastbit_array* accepted_tokens; /* optional, with state_indices of [N, T] */
  const int64_t* padding_slot;          /* optional: one more index that marks padding */
  int32_t state_layout;                 /* LASTBIT_STATE_ */
  int32_t state_dtype;                  /* 0 takes LASTBIT_FLOAT32 */
} lastbit_gdn_args;

lastbit_status lastbit_gated_delta_rule(const lastbit_gdn_args* args,
                                        const lastbit_options* options);

/* The gradients of the chunked rule (gdn_backward.hpp). Each of the six results is optional, and is
 * shaped like its input. */
typedef struct lastbit_gdn_backward_args {
  size_t size;
  const lastbit_gdn_args* forward;       /* for its inputs, scale, profile, l2norm and chunk_size */
  const lastbit_array* grad_out;         /* [B, T, Hv, V]; optional, except for the oracle */
  const lastbit_array* grad_final_state; /* optional, [N, Hv, K, V] */
  const lastbit_array* grad_q;
  const lastbit_array* grad_k;
  const lastbit_array* grad_v;
  const lastbit_array* grad_g;
  const lastbit_array* grad_beta;
  const lastbit_array* grad_initial_state;
  int32_t* parity; /* optional: receives 1 if the profile's bits are promised */
} lastbit_gdn_backward_args;

lastbit_status lastbit_gated_delta_rule_backward(const lastbit_gdn_backward_args* args,
                                                 const lastbit_options* options);

/* Your own kernel, as the checker calls it (kernel.h) */

typedef struct lastbit_gated_delta_rule_call {
  size_t size;
  char* message;
  const lastbit_array* q;             /* [B, T, Hk, K]; Hk is H without the feature grouped_heads */
  const lastbit_array* k;             /* as q */
  const lastbit_array* v;             /* [B, T, H, V] */
  const lastbit_array* g;             /* FP32 [B, T, H], the log of the decay */
  const lastbit_array* beta;          /* [B, T, H] */
  const lastbit_array* initial_state; /* FP32 [N, H, K, V] for N sequences; null for zeros */
  const lastbit_array* out;           /* as v */
  const lastbit_array* final_state;   /* FP32 [N, H, K, V]; null if it is not wanted */
  int64_t use_qk_l2norm_in_kernel;    /* a flag */
  double scale;                       /* the feature of that name; 0 for K^-0.5 */
  const lastbit_array* cu_seqlens;    /* packing: N + 1 offsets into the one row */
  const lastbit_array* state_indices; /* state_pool: each row's slot; both states are the pool */
  const lastbit_array* a; /* with --convention gate=raw, these four stand in for g and beta */
  const lastbit_array* b;
  const lastbit_array* A_log;
  const lastbit_array* dt_bias;
  const lastbit_array* accepted_tokens; /* token_states: state_indices is then [N, T] */
} lastbit_gated_delta_rule_call;

typedef int lastbit_gated_delta_rule_kernel(const lastbit_gated_delta_rule_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
