/* RoPE's tables (rope_tables.hpp). */
#ifndef LASTBIT_C_ROPE_TABLES_H
#define LASTBIT_C_ROPE_TABLES_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C */
#include "rope.h"

#ifdef __cplusplus
extern "C" {
#endif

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
  const lastbit_array* positions; /* [T] or [B, T]; M-RoPE puts an axis of 3 in front */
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

/* Your own kernel, as the checker calls it (kernel.h) */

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
  const lastbit_array* position_ids; /* int64 [B, T]; for M-RoPE, [3, B, T] */
  const lastbit_array* cos;          /* output, [B, T, width] */
  const lastbit_array* sin;          /* output, as cos */
} lastbit_rope_tables_call;

typedef int lastbit_rope_tables_kernel(const lastbit_rope_tables_call* call);

typedef struct lastbit_rope_positions_call {
  size_t size;
  char* message;
  const lastbit_array* q;            /* [B, H, T, D] */
  const lastbit_array* k;            /* [B, Hk, T, D] */
  const lastbit_array* position_ids; /* int64 [B, T]; for M-RoPE, [3, B, T] */
  const lastbit_call_config* config;
  const lastbit_array* q_out;
  const lastbit_array* k_out;
} lastbit_rope_positions_call;

typedef int lastbit_rope_positions_kernel(const lastbit_rope_positions_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
