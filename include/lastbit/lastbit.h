/* The C ABI: C99, and stable for ever. Each op has a header in c/, which names the C++
 * header that has the details.
 *
 * Every struct that starts with `size` can grow. Zero it all, set `size` to its sizeof, and then
 * set what you need: zero, or a null pointer, is a field's default. A field that an older library
 * does not know is an error unless it is zero.
 *
 * The caller owns all memory, and no pointer is kept after a call. Any thread may call.
 */
#ifndef LASTBIT_LASTBIT_H
#define LASTBIT_LASTBIT_H

#include "c/common.h"
#include "c/compare.h"
#include "c/conv.h"
#include "c/gates.h"
#include "c/gdn.h"
#include "c/norm.h"
#include "c/rope.h"
#include "c/rope_tables.h"
#include "c/step.h"
#include "c/tri_inverse.h"

#endif
