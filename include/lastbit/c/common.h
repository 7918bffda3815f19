/* What the ops of the C ABI share. */
#ifndef LASTBIT_C_COMMON_H
#define LASTBIT_C_COMMON_H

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

/* Profiles (profile.hpp) */

enum {
  LASTBIT_PROFILE_HF_5_17_HOPPER = 0,
  LASTBIT_PROFILE_HF_4_57_HOPPER = 1,
  LASTBIT_PROFILE_INVARIANT_1 = 2,
  LASTBIT_PROFILE_FLA_0_6_HOPPER = 3
};

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
