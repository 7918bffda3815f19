/* What a function in C, C++ or CUDA looks like to the checker:
 *
 *     lastbit check ./libmine.so:my_rope --op rope
 *
 * It takes one struct, fills in the outputs and returns 0. To refuse a call it returns anything
 * else, and may say why in `message`. It needs this header, and links with nothing of lastbit's.
 *
 * The checker owns all memory. Every array has strides. They are row-major, and the data is aligned
 * to 64 bytes, unless `--supports` names strides or model_layout. A field that belongs to an
 * optional feature is zero or null unless `--supports` names that feature. Shapes are given in HF's
 * conventions, and follow those that `--convention` declares. With `--device cuda` the arrays are
 * on the GPU, and the checker synchronises it before and after the call.
 *
 * The structs grow at their ends, and `size` is the checker's sizeof. The checker reads this file
 * for their layout, so each field is one declaration of 8 bytes.
 */
#ifndef LASTBIT_KERNEL_H
#define LASTBIT_KERNEL_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "lastbit.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { LASTBIT_MESSAGE_SIZE = 256 /* the bytes at `message`, with the final null */ };

typedef struct lastbit_rope_call {
  size_t size;
  char* message;
  const lastbit_array* q;     /* [B, H, S, D] */
  const lastbit_array* k;     /* [B, Hk, S, D] */
  const lastbit_array* cos;   /* [B or 1, S, R]; R is D without the feature partial_width */
  const lastbit_array* sin;   /* as cos */
  const lastbit_array* q_out; /* as q */
  const lastbit_array* k_out; /* as k */
  int64_t unsqueeze_dim;      /* the feature of that name: 2 for [B, S, H, D] */
} lastbit_rope_call;

typedef int lastbit_rope_kernel(const lastbit_rope_call* call);

/* An HF config's values under HF's names, with its defaults filled in. Each rope_type but the
 * default, and each kind of M-RoPE, is a feature. */
typedef struct lastbit_call_config {
  size_t size;
  int64_t width; /* the rotated lanes of a head */
  double rope_theta;
  int64_t rope_type; /* LASTBIT_ROPE_ */
  double factor;
  double attention_factor; /* 0 if the config leaves it to the formula */
  int64_t max_position_embeddings;
  int64_t original_max_position_embeddings;
  int64_t seq_len; /* dynamic and longrope: the greatest position plus one */
  double alpha;    /* dynamic */
  double beta_fast;
  double beta_slow;
  double mscale; /* 0 if the config has none */
  double mscale_all_dim;
  int64_t truncate;           /* a flag */
  const double* short_factor; /* longrope: one for each pair */
  const double* long_factor;
  double low_freq_factor;
  double high_freq_factor;
  int64_t turning_pairs;        /* proportional: the later pairs do not turn */
  int64_t mrope;                /* LASTBIT_MROPE_ */
  const int64_t* mrope_section; /* three sizes */
} lastbit_call_config;

typedef struct lastbit_rope_tables_call {
  size_t size;
  char* message;
  const lastbit_call_config* config;
  const lastbit_array* position_ids; /* int64 [B, S]; for M-RoPE, [3, B, S] */
  const lastbit_array* cos;          /* output, [B, S, width] */
  const lastbit_array* sin;          /* output, as cos */
} lastbit_rope_tables_call;

typedef int lastbit_rope_tables_kernel(const lastbit_rope_tables_call* call);

typedef struct lastbit_rope_positions_call {
  size_t size;
  char* message;
  const lastbit_array* q;            /* [B, H, S, D] */
  const lastbit_array* k;            /* [B, Hk, S, D] */
  const lastbit_array* position_ids; /* int64 [B, S]; for M-RoPE, [3, B, S] */
  const lastbit_call_config* config;
  const lastbit_array* q_out;
  const lastbit_array* k_out;
} lastbit_rope_positions_call;

typedef int lastbit_rope_positions_kernel(const lastbit_rope_positions_call* call);

typedef struct lastbit_norm_rope_call {
  size_t size;
  char* message;
  const lastbit_array* q;        /* [B, H, S, D] */
  const lastbit_array* k;        /* [B, Hk, S, D] */
  const lastbit_array* q_weight; /* [D]; the factor is 1 + weight */
  const lastbit_array* k_weight;
  const lastbit_array* cos; /* as for RoPE */
  const lastbit_array* sin;
  const lastbit_array* q_out;
  const lastbit_array* k_out;
  double eps;
} lastbit_norm_rope_call;

typedef int lastbit_norm_rope_kernel(const lastbit_norm_rope_call* call);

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

typedef struct lastbit_tri_inverse_call {
  size_t size;
  char* message;
  const lastbit_array* l;       /* [count, n, n], strictly lower */
  const lastbit_array* inverse; /* output, as l: the inverse of I + l, zeros included */
} lastbit_tri_inverse_call;

typedef int lastbit_tri_inverse_kernel(const lastbit_tri_inverse_call* call);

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

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
