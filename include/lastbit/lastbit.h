/* The C ABI: C99, and stable for ever. The C++ header that each section names has the details.
 *
 * Every struct that starts with `size` can grow. Zero it all, set `size` to its sizeof, and then
 * set what you need: zero, or a null pointer, is a field's default. A field that an older library
 * does not know is an error unless it is zero.
 *
 * The caller owns all memory, and no pointer is kept after a call. Any thread may call.
 */
#ifndef LASTBIT_LASTBIT_H
#define LASTBIT_LASTBIT_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t lastbit_status;
enum {
  LASTBIT_OK = 0,
  LASTBIT_VALUE_ERROR = 1, /* a wrong shape, device, overlap or value; nothing was written */
  LASTBIT_TYPE_ERROR = 2,  /* a wrong dtype; nothing was written */
  LASTBIT_CUDA_ERROR = 3,  /* CUDA refused, or this build has no CUDA kernels */
  LASTBIT_OUT_OF_MEMORY = 4,
  LASTBIT_INTERNAL_ERROR = 5
};

/* What this thread's last op has to say, valid until its next: why it failed, why parity is not
 * promised, or a comparison in words. Otherwise "". */
const char* lastbit_message(void);

/* As in "0.1.0". */
const char* lastbit_version(void);

/* Arrays (view.hpp) */

enum {
  LASTBIT_BFLOAT16 = 1,
  LASTBIT_FLOAT16 = 2,
  LASTBIT_FLOAT32 = 3,
  LASTBIT_FLOAT64 = 4,
  LASTBIT_INT32 = 5,
  LASTBIT_INT64 = 6
};
enum { LASTBIT_CPU = 0, LASTBIT_CUDA_0 = 1 /* device n is LASTBIT_CUDA_0 + n */ };
enum { LASTBIT_MAX_DIMS = 8 };

typedef struct lastbit_array {
  void* data; /* written only where the array is an output */
  int32_t dtype;
  int32_t ndim;
  int64_t shape[LASTBIT_MAX_DIMS];
  const int64_t* strides; /* ndim of them, in elements; null for row-major */
  int64_t device;
} lastbit_array;

/* Which answer an op gives, and how. A null pointer stands for the defaults. */
typedef struct lastbit_options {
  size_t size;
  /* 0 gives HF eager's bits: the twin's for arrays on the CPU, the kernel's on a GPU. 53, 113, 256
   * or 512 gives the oracle's answer at that precision, on the CPU, for any float dtypes. */
  int32_t oracle_bits;
  int32_t threads; /* 0 takes LASTBIT_NUM_THREADS, or else every core */
  void* stream;    /* the cudaStream_t that GPU work is queued on; no op waits for it */
} lastbit_options;

/* RoPE (rope.hpp) */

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
  int32_t unsqueeze_dim;     /* the head axis: 1 for [B, H, S, D], 2 for [B, S, H, D] */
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

/* RoPE's tables (rope_tables.hpp) */

enum {
  LASTBIT_ROPE_DEFAULT = 0,
  LASTBIT_ROPE_LINEAR = 1,
  LASTBIT_ROPE_DYNAMIC = 2,
  LASTBIT_ROPE_YARN = 3,
  LASTBIT_ROPE_LONGROPE = 4,
  LASTBIT_ROPE_LLAMA3 = 5,
  LASTBIT_ROPE_PROPORTIONAL = 6
};
enum { LASTBIT_MROPE_NONE = 0, LASTBIT_MROPE_BLOCKS = 1, LASTBIT_MROPE_INTERLEAVED = 2 };
enum { LASTBIT_FORM_HALF = 0, LASTBIT_FORM_ADJACENT = 1, LASTBIT_FORM_PAIR = 2 };

typedef struct lastbit_rope_tables_args {
  size_t size;
  const lastbit_array* positions; /* [S] or [B, S]; M-RoPE puts an axis of 3 in front */
  const lastbit_array* inv_freq;  /* optional: the model's own frequencies */
  const lastbit_array* cos_out;
  const lastbit_array* sin_out;
  const double* short_factor; /* longrope: one for each pair */
  const double* long_factor;
  int32_t rope_type; /* LASTBIT_ROPE_ */
  int32_t mrope;     /* LASTBIT_MROPE_ */
  int32_t form;      /* LASTBIT_FORM_ */
  int32_t no_truncate;
  int64_t width; /* the rotated lanes of a head */
  int64_t max_position_embeddings;
  int64_t original_max_position_embeddings;
  int64_t sequence_length;
  int64_t turning_pairs;
  int64_t mrope_section[3];
  double theta; /* from here on, 0 takes the default that RopeConfig has */
  double factor;
  double attention_factor;
  double alpha;
  double beta_fast;
  double beta_slow;
  double mscale;
  double mscale_all_dim;
  double low_freq_factor;
  double high_freq_factor;
} lastbit_rope_tables_args;

lastbit_status lastbit_rope_tables(const lastbit_rope_tables_args* args,
                                   const lastbit_options* options);

/* RoPE with no table stored. The tables of `args`, and the outputs of `angles`, are null. */
lastbit_status lastbit_rope_positions(const lastbit_rope_args* args,
                                      const lastbit_rope_tables_args* angles,
                                      const lastbit_options* options);

/* The gated delta rule (gdn.hpp) */

enum { LASTBIT_RULE_AS_HF = 0, LASTBIT_RULE_CHUNKED = 1, LASTBIT_RULE_RECURRENT = 2 };
enum {
  LASTBIT_PROFILE_HF_5_17_HOPPER = 0,
  LASTBIT_PROFILE_HF_4_57_HOPPER = 1,
  LASTBIT_PROFILE_INVARIANT_1 = 2,
  LASTBIT_PROFILE_FLA_0_6_HOPPER = 3
};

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
  const lastbit_array* accepted_tokens; /* optional, with state_indices of [N, S] */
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

/* Its triangular inverse (tri_inverse.hpp) */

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

/* The convolution that feeds it (conv.hpp) */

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

/* The gates (gates.hpp) */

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
  double beta_scale;             /* 0 stands for 1 */
  int64_t softplus;              /* LASTBIT_SOFTPLUS_ */
} lastbit_gates_args;

lastbit_status lastbit_gdn_gates(const lastbit_gates_args* args, const lastbit_options* options);

/* The RMS norms (norm.hpp) */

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
  int32_t unsqueeze_dim; /* the head axis: 1 for [B, H, S, D], 2 for [B, S, H, D] */
  int32_t plain_weight;  /* a flag: the factor is the weight, not 1 + the weight */
  int32_t step;          /* a flag: the norm is rounded before the weight too */
  int32_t profile;       /* LASTBIT_PROFILE_ */
} lastbit_norm_rope_args;

lastbit_status lastbit_norm_rope(const lastbit_norm_rope_args* args,
                                 const lastbit_options* options);

/* A GDN layer's decode step (step.hpp). Its options are those of the ops that it is made of. */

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
  double beta_scale;
  int32_t state_layout;
  int32_t state_dtype;
  int32_t softplus;
  int32_t activation;
  int32_t wide;
  int32_t profile;
} lastbit_step_args;

lastbit_status lastbit_gdn_decode_step(const lastbit_step_args* args,
                                       const lastbit_options* options);

/* Comparing (compare.hpp) */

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
