/* A binary built against the released lastbit.h keeps working with today's library.
 *
 * Every struct is followed by set bits, so a library that reads past a struct's `size` finds
 * nonsense, and one that writes there is seen. The expected values are exact, and worked by hand.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "0.1.0/include/lastbit/lastbit.h"

enum { ROOM = 1024, FILLER = 0xFF };

typedef union {
  unsigned char bytes[ROOM];
  lastbit_array array;
  lastbit_comparison comparison;
} slot;

static int failures = 0;

static void check(int holds, const char* text, int line) {
  if (holds) return;
  printf("line %d: %s is false. %s\n", line, text, lastbit_message());
  ++failures;
}

static void* fenced(const void* value, size_t size) {
  static slot slots[128];
  static size_t used = 0;
  if (used == sizeof slots / sizeof *slots) abort();
  memset(&slots[used], FILLER, sizeof(slot));
  return memcpy(&slots[used++], value, size);
}

#define CHECK(condition) check(condition, #condition, __LINE__)
#define STRUCT(type, ...) ((type*)fenced(&(type){.size = sizeof(type), __VA_ARGS__}, sizeof(type)))
#define ARRAY(kind, values, axes, ...)                                                             \
  ((lastbit_array*)fenced(                                                                         \
      &(lastbit_array){.data = (values), .dtype = (kind), .ndim = (axes), .shape = {__VA_ARGS__}}, \
      sizeof(lastbit_array)))
#define FLOATS(values, axes, ...) ARRAY(LASTBIT_FLOAT32, values, axes, __VA_ARGS__)
#define VALUES(...) ((float[]){__VA_ARGS__})
#define CHECK_VALUES(actual, ...) \
  CHECK(same(actual, VALUES(__VA_ARGS__), sizeof VALUES(__VA_ARGS__) / sizeof(float)))

static int same(const float* actual, const float* expected, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (actual[i] != expected[i]) return 0;
  }
  return 1;
}

static void rope(const lastbit_options* options) {
  float out[4] = {0};
  lastbit_rope_args* args =
      STRUCT(lastbit_rope_args, .q = FLOATS(VALUES(1, 2, 3, 4), 3, 1, 1, 4),
             .cos = FLOATS(VALUES(2, 2), 2, 1, 2), .sin = FLOATS(VALUES(1, 1), 2, 1, 2),
             .q_out = FLOATS(out, 3, 1, 1, 4), .table = LASTBIT_TABLE_PAIR);
  CHECK(lastbit_rope(args, options) == LASTBIT_OK);
  CHECK_VALUES(out, -1, 0, 7, 10);
  args->pairing = LASTBIT_PAIR_ADJACENT;
  args->backward = 1;
  args->grad_zeros = LASTBIT_ZEROS_KEEP;
  CHECK(lastbit_rope(args, options) == LASTBIT_OK);
  CHECK_VALUES(out, 4, 3, 10, 5);
}

static void rope_tables(const lastbit_options* options) {
  int32_t position = 0;
  float cos[2] = {0};
  float sin[2] = {1, 1};
  const lastbit_rope_tables_args* args =
      STRUCT(lastbit_rope_tables_args, .positions = ARRAY(LASTBIT_INT32, &position, 1, 1),
             .cos_out = FLOATS(cos, 2, 1, 2), .sin_out = FLOATS(sin, 2, 1, 2),
             .rope_type = LASTBIT_ROPE_YARN, .form = LASTBIT_FORM_PAIR, .width = 4,
             .original_max_position_embeddings = 64, .factor = 2, .attention_factor = 1.5);
  CHECK(lastbit_rope_tables(args, options) == LASTBIT_OK);
  CHECK_VALUES(cos, 1.5F, 1.5F);
  CHECK_VALUES(sin, 0, 0);
}

/* With K = V = 1, k = 1 and no decay, each token moves the state halfway to v: 2, 3, 5. */
static void gated_delta_rule(const lastbit_options* options) {
  float out[2] = {0};
  float state = 0;
  lastbit_gdn_args* args =
      STRUCT(lastbit_gdn_args, .q = FLOATS(VALUES(1, 2), 4, 1, 2, 1, 1),
             .k = FLOATS(VALUES(1, 1), 4, 1, 2, 1, 1), .v = FLOATS(VALUES(4, 7), 4, 1, 2, 1, 1),
             .g = FLOATS(VALUES(0, 0), 3, 1, 2, 1), .beta = FLOATS(VALUES(0.5F, 0.5F), 3, 1, 2, 1),
             .initial_state = FLOATS(VALUES(2), 4, 1, 1, 1, 1), .out = FLOATS(out, 4, 1, 2, 1, 1),
             .final_state = FLOATS(&state, 4, 1, 1, 1, 1), .scale = 2, .chunk_size = 16);
  for (args->profile = 0; args->profile <= LASTBIT_PROFILE_INVARIANT_1; ++args->profile) {
    for (args->rule = 0; args->rule <= LASTBIT_RULE_RECURRENT; ++args->rule) {
      out[0] = out[1] = state = 0;
      CHECK(lastbit_gated_delta_rule(args, options) == LASTBIT_OK);
      CHECK_VALUES(out, 6, 20);
      CHECK_VALUES(&state, 5);
    }
  }
}

static void tri_inverse(const lastbit_options* options) {
  float out[4] = {0};
  const int64_t by_columns[] = {1, 2};
  lastbit_array* l = FLOATS(VALUES(9, 3, 9, 9), 2, 2, 2);
  l->strides = by_columns;
  const lastbit_tri_inverse_args* args =
      STRUCT(lastbit_tri_inverse_args, .l = l, .out = FLOATS(out, 2, 2, 2),
             .method = LASTBIT_INVERSE_DOUBLING);
  CHECK(lastbit_tri_inverse(args, options) == LASTBIT_OK);
  CHECK_VALUES(out, 1, 0, -3, 1);

  l->shape[1] = 1;
  CHECK(lastbit_tri_inverse(args, options) == LASTBIT_VALUE_ERROR && *lastbit_message() != '\0');
  l->shape[1] = 2;
  l->dtype = LASTBIT_INT32;
  CHECK(lastbit_tri_inverse(args, options) == LASTBIT_TYPE_ERROR);
}

static void causal_conv1d(const lastbit_options* options) {
  float out[2] = {0};
  const lastbit_conv_args* args =
      STRUCT(lastbit_conv_args, .x = FLOATS(VALUES(1, 2), 3, 1, 1, 2),
             .weight = FLOATS(VALUES(10, 1), 2, 1, 2), .bias = FLOATS(VALUES(0.5F), 1, 1),
             .state = FLOATS(VALUES(3), 3, 1, 1, 1), .out = FLOATS(out, 3, 1, 1, 2), .no_silu = 1);
  CHECK(lastbit_causal_conv1d(args, options) == LASTBIT_OK);
  CHECK_VALUES(out, 31.5F, 12.5F);
}

static void compare(const lastbit_options* options) {
  lastbit_comparison* result = STRUCT(lastbit_comparison, .count = 0);
  CHECK(lastbit_compare(FLOATS(VALUES(0, 5), 1, 2), FLOATS(VALUES(0, 4), 1, 2), result, options) ==
        LASTBIT_OK);
  CHECK(result->size == sizeof *result && result->count == 2 && result->differing == 1);
  CHECK(result->first == 1 && result->max_abs_error == 1 && result->rel_l2_error == 0.25);
  for (size_t i = sizeof *result; i < ROOM; ++i) CHECK(((unsigned char*)result)[i] == FILLER);
}

int main(void) {
  const lastbit_options* twin = STRUCT(lastbit_options, .threads = 1);
  const lastbit_options* oracle = STRUCT(lastbit_options, .oracle_bits = 113);
  const lastbit_options* all[] = {NULL, twin, oracle};
  for (size_t i = 0; i < 3; ++i) {
    rope(all[i]);
    rope_tables(all[i]);
    gated_delta_rule(all[i]);
    tri_inverse(all[i]);
    causal_conv1d(all[i]);
    compare(all[i]);
  }
  printf("A C program of 0.1.0 on lastbit %s: %d failures\n", lastbit_version(), failures);
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
