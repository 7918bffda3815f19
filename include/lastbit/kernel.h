/* What a function in C, C++ or CUDA looks like to the checker:
 *
 *     lastbit check ./libmine.so:my_rope --op rope
 *
 * It takes one struct, fills in the outputs and returns 0. To refuse a call it returns anything
 * else, and may say why in `message`. It needs this header, and links with nothing of lastbit's.
 * An op's struct, such as lastbit_rope_call, is at the end of its header in c/.
 *
 * The checker owns all memory. Every array has strides. They are row-major, and the data is aligned
 * to 64 bytes, unless `--supports` names strides or model_layout. A field that belongs to an
 * optional feature is zero or null unless `--supports` names that feature. Shapes are given in HF's
 * conventions, and follow those that `--convention` declares. With `--device cuda` the arrays are
 * on the GPU, and the checker synchronises it before and after the call.
 *
 * The structs grow at their ends, and `size` is the checker's sizeof. The checker reads the headers
 * for their layout, so each field is one declaration of 8 bytes.
 */
#ifndef LASTBIT_KERNEL_H
#define LASTBIT_KERNEL_H

#include "lastbit.h"

/* NOLINTNEXTLINE(performance-enum-size, readability-identifier-naming): this is C */
enum { LASTBIT_MESSAGE_SIZE = 256 /* the bytes at `message`, with the final null */ };

#endif
