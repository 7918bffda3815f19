/* Plain FP32 kernels in the form that the checker calls. In a port, each of these functions would
 * hand the arrays to the port's own kernel.
 *
 *     lastbit check ./libmine.so:my_gated_delta_rule --dtypes float32 --supports grouped_heads
 */
#include <lastbit/kernel.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* These let the compiler check the signatures. */
/* NOLINTBEGIN(misc-use-internal-linkage): the checker finds them by name */
lastbit_rope_kernel my_rope;
lastbit_rope_tables_kernel my_rope_tables;
lastbit_gated_delta_rule_kernel my_gated_delta_rule;
lastbit_tri_inverse_kernel my_tri_inverse;
/* NOLINTEND(misc-use-internal-linkage) */

static int refuse(char* message, const char* reason) {
  (void)snprintf(message, LASTBIT_MESSAGE_SIZE, "%s", reason);
  return 1;
}

/* The address of x[i, j, k]. An array of three axes has one element there, and one of four a row.
 */
static float* at(const lastbit_array* x, int64_t i, int64_t j, int64_t k) {
  return (float*)x->data + (i * x->strides[0]) + (j * x->strides[1]) + (k * x->strides[2]);
}

static void rotate(const lastbit_rope_call* call, const lastbit_array* x,
                   const lastbit_array* result) {
  const int64_t half = x->shape[3] / 2;
  for (int64_t b = 0; b < x->shape[0]; ++b) {
    const int64_t table_row = call->cos->shape[0] == 1 ? 0 : b;
    for (int64_t h = 0; h < x->shape[1]; ++h) {
      for (int64_t t = 0; t < x->shape[2]; ++t) {
        const float* in = at(x, b, h, t);
        const float* c = at(call->cos, table_row, t, 0);
        const float* s = at(call->sin, table_row, t, 0);
        float* out = at(result, b, h, t);
        for (int64_t i = 0, j = half; i < half; ++i, ++j) {
          out[i] = (in[i] * c[i]) - (in[j] * s[i]);
          out[j] = (in[j] * c[j]) + (in[i] * s[j]);
        }
      }
    }
  }
}

int my_rope(const lastbit_rope_call* call) {
  if (call->q->dtype != LASTBIT_FLOAT32) return refuse(call->message, "FP32 only");
  rotate(call, call->q, call->q_out);
  rotate(call, call->k, call->k_out);
  return 0;
}

int my_rope_tables(const lastbit_rope_tables_call* call) {
  if (call->cos->dtype != LASTBIT_FLOAT32) return refuse(call->message, "FP32 only");
  const lastbit_call_config* config = call->config;
  if (config->rope_type != LASTBIT_ROPE_DEFAULT && config->rope_type != LASTBIT_ROPE_LINEAR) {
    return refuse(call->message, "no such scaling");
  }
  const int64_t* positions = call->position_ids->data;
  const int64_t pairs = config->width / 2;
  for (int64_t b = 0; b < call->cos->shape[0]; ++b) {
    for (int64_t t = 0; t < call->cos->shape[1]; ++t) {
      const double position = (double)*positions++ / config->factor;
      float* c = at(call->cos, b, t, 0);
      float* s = at(call->sin, b, t, 0);
      for (int64_t i = 0; i < pairs; ++i) {
        const double angle = position * pow(config->rope_theta, -(double)i / (double)pairs);
        c[i] = c[i + pairs] = (float)cos(angle);
        s[i] = s[i + pairs] = (float)sin(angle);
      }
    }
  }
  return 0;
}

static float inverse_norm(const float* x, int64_t n) {
  float sum = 0;
  for (int64_t i = 0; i < n; ++i) sum += x[i] * x[i];
  return 1 / sqrtf(sum + 1e-6F);
}

/* Takes one head's state, [K, V], through one token. */
static void step(const lastbit_gated_delta_rule_call* call, int64_t b, int64_t t, int64_t h,
                 float* state) {
  const int64_t key_size = call->k->shape[3];
  const int64_t value_size = call->v->shape[3];
  const int64_t key_head = h / (call->v->shape[2] / call->k->shape[2]);
  const float* q = at(call->q, b, t, key_head);
  const float* k = at(call->k, b, t, key_head);
  const float q_factor = call->use_qk_l2norm_in_kernel ? inverse_norm(q, key_size) : 1;
  const float k_factor = call->use_qk_l2norm_in_kernel ? inverse_norm(k, key_size) : 1;
  const float scale = call->scale != 0 ? (float)call->scale : 1 / sqrtf((float)key_size);
  const float decay = expf(*at(call->g, b, t, h));
  for (int64_t j = 0; j < value_size; ++j) {
    float recalled = 0;
    for (int64_t i = 0; i < key_size; ++i) {
      state[(i * value_size) + j] *= decay;
      recalled += state[(i * value_size) + j] * (k[i] * k_factor);
    }
    const float delta = (at(call->v, b, t, h)[j] - recalled) * *at(call->beta, b, t, h);
    float read = 0;
    for (int64_t i = 0; i < key_size; ++i) {
      state[(i * value_size) + j] += k[i] * k_factor * delta;
      read += state[(i * value_size) + j] * (q[i] * q_factor);
    }
    at(call->out, b, t, h)[j] = read * scale;
  }
}

int my_gated_delta_rule(const lastbit_gated_delta_rule_call* call) {
  if (call->q->dtype != LASTBIT_FLOAT32) return refuse(call->message, "FP32 only");
  const size_t bytes = (size_t)(call->k->shape[3] * call->v->shape[3]) * sizeof(float);
  float* state = malloc(bytes);
  if (!state) return refuse(call->message, "out of memory");
  for (int64_t b = 0; b < call->v->shape[0]; ++b) {
    for (int64_t h = 0; h < call->v->shape[2]; ++h) {
      memset(state, 0, bytes);
      if (call->initial_state) memcpy(state, at(call->initial_state, b, h, 0), bytes);
      for (int64_t t = 0; t < call->v->shape[1]; ++t) step(call, b, t, h, state);
      if (call->final_state) memcpy(at(call->final_state, b, h, 0), state, bytes);
    }
  }
  free(state);
  return 0;
}

int my_tri_inverse(const lastbit_tri_inverse_call* call) {
  if (call->l->dtype != LASTBIT_FLOAT32) return refuse(call->message, "FP32 only");
  const int64_t n = call->l->shape[2];
  for (int64_t m = 0; m < call->l->shape[0]; ++m) {
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < n; ++j) {
        float x = i == j ? 1 : 0;
        for (int64_t k = j; k < i; ++k) x -= *at(call->l, m, i, k) * *at(call->inverse, m, k, j);
        *at(call->inverse, m, i, j) = x;
      }
    }
  }
  return 0;
}
