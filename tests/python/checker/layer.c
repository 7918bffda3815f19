/* Row-major FP32 kernels for what examples/kernel/mine.c leaves out. They work in double. */
#include <lastbit/kernel.h>
#include <math.h>

/* NOLINTBEGIN(misc-use-internal-linkage): the checker finds them by name */

static float* data(const lastbit_array* x) { return x->data; }

static int64_t count(const lastbit_array* x) { return x->shape[0] * x->strides[0]; }

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double inverse_rms(const float* x, int64_t size, double eps) {
  double sum = 0;
  for (int64_t i = 0; i < size; ++i) sum += (double)x[i] * x[i];
  return 1 / sqrt((sum / (double)size) + eps);
}

static void turn(float* first, float* second, double a, double b, double cosine, double sine) {
  *first = (float)((a * cosine) - (b * sine));
  *second = (float)((b * cosine) + (a * sine));
}

static void rotate(const lastbit_rope_positions_call* call, const lastbit_array* x, float* out) {
  const int64_t half = x->shape[3] / 2;
  const int64_t* positions = call->position_ids->data;
  for (int64_t at = 0; at < count(x); at += 2 * half) {
    const int64_t token = (at / x->strides[0] * x->shape[2]) + (at / x->strides[2] % x->shape[2]);
    for (int64_t i = at, j = at + half; i < at + half; ++i, ++j) {
      const double frequency = pow(call->config->rope_theta, (double)(at - i) / (double)half);
      const double angle = (double)positions[token] * frequency;
      turn(&out[i], &out[j], data(x)[i], data(x)[j], cos(angle), sin(angle));
    }
  }
}

int my_rope_positions(const lastbit_rope_positions_call* call) {
  rotate(call, call->q, data(call->q_out));
  rotate(call, call->k, data(call->k_out));
  return 0;
}

static void norm_and_rotate(const lastbit_norm_rope_call* call, const lastbit_array* x,
                            const float* weight, float* out) {
  const int64_t half = x->shape[3] / 2;
  for (int64_t at = 0; at < count(x); at += 2 * half) {
    const int64_t row = at / x->strides[0] % call->cos->shape[0];
    const int64_t entry = (row * call->cos->strides[0]) + (at % x->strides[1]);
    const double factor = inverse_rms(data(x) + at, 2 * half, call->eps);
    for (int64_t i = 0, j = half; i < half; ++i, ++j) {
      turn(&out[at + i], &out[at + j], data(x)[at + i] * factor * (1.0 + weight[i]),
           data(x)[at + j] * factor * (1.0 + weight[j]), data(call->cos)[entry + i],
           data(call->sin)[entry + i]);
    }
  }
}

int my_norm_rope(const lastbit_norm_rope_call* call) {
  norm_and_rotate(call, call->q, data(call->q_weight), data(call->q_out));
  norm_and_rotate(call, call->k, data(call->k_weight), data(call->k_out));
  return 0;
}

static int64_t index_at(const lastbit_array* x, int64_t i) { return ((const int32_t*)x->data)[i]; }

/* One channel of one sequence. `state` holds the `taps` inputs before it, or is null. */
static void convolve(const float* x, int64_t tokens, const float* weight, int64_t taps, double bias,
                     float* state, float* out) {
  for (int64_t t = 0; t < tokens; ++t) {
    double sum = bias;
    for (int64_t back = 0; back < taps && (state || back <= t); ++back) {
      sum += (double)weight[taps - 1 - back] * (back <= t ? x[t - back] : state[taps + t - back]);
    }
    out[t] = (float)(sum * sigmoid(sum));
  }
  for (int64_t i = 0; state && i < taps; ++i) {
    state[i] = i + tokens < taps ? state[i + tokens] : x[i + tokens - taps];
  }
}

int my_causal_conv1d(const lastbit_causal_conv1d_call* call) {
  const lastbit_array* offsets = call->cu_seqlens;
  const int64_t channels = call->x->shape[1];
  const int64_t taps = call->weight->shape[1];
  for (int64_t n = 0; n < (offsets ? offsets->shape[0] - 1 : call->x->shape[0]); ++n) {
    const int64_t slot = call->state_indices ? index_at(call->state_indices, n) : n;
    const int64_t start = offsets ? index_at(offsets, n) : n * call->x->strides[0];
    const int64_t tokens = offsets ? index_at(offsets, n + 1) - start : call->x->shape[2];
    for (int64_t c = 0; c < channels && slot >= 0; ++c) {
      const int64_t at = start + (c * call->x->shape[2]);
      float* state = call->state ? data(call->state) + (((slot * channels) + c) * taps) : NULL;
      convolve(data(call->x) + at, tokens, data(call->weight) + (c * taps), taps,
               call->bias ? data(call->bias)[c] : 0, state, data(call->out) + at);
    }
  }
  return 0;
}

static double log_decay(double a, double log_rate, double dt_bias) {
  const double x = a + dt_bias;
  return -exp(log_rate) * (x > 30 ? x : log1p(exp(x)));
}

enum { MAX_STATE = 1024 };

/* Takes one head's state, [V, K], through a token, with raw gates for each channel. `row` counts
 * the heads of all tokens. */
static void advance(const lastbit_gated_delta_rule_call* call, int64_t row, double* state) {
  const int64_t head = row % call->v->shape[2];
  const int64_t keys = call->k->shape[3];
  const float* q = data(call->q) + (row * keys);
  const float* k = data(call->k) + (row * keys);
  for (int64_t j = 0; j < call->v->shape[3]; ++j, state += keys) {
    const int64_t at = (row * call->v->shape[3]) + j;
    double delta = data(call->v)[at];
    for (int64_t i = 0; i < keys; ++i) {
      state[i] *= exp(log_decay(data(call->a)[(row * keys) + i], data(call->A_log)[head],
                                data(call->dt_bias)[(head * keys) + i]));
      delta -= state[i] * k[i];
    }
    double read = 0;
    for (int64_t i = 0; i < keys; ++i) {
      state[i] += k[i] * delta * sigmoid(data(call->b)[row]);
      read += state[i] * q[i];
    }
    data(call->out)[at] = (float)(read / sqrt((double)keys));
  }
}

/* The slot of sequence n's state after its token t. */
static int64_t slot_of(const lastbit_gated_delta_rule_call* call, int64_t n, int64_t t) {
  if (call->accepted_tokens) return index_at(call->state_indices, (n * call->v->shape[1]) + t);
  return call->state_indices ? index_at(call->state_indices, n) : n;
}

/* The rule as a server has it, without the l2norm. Slot 0 of a pool is padding. */
int my_gated_delta_rule(const lastbit_gated_delta_rule_call* call) {
  const int64_t tokens = call->v->shape[1];
  const int64_t heads = call->v->shape[2];
  const int64_t size = call->k->shape[3] * call->v->shape[3];
  if (size > MAX_STATE) return 1;
  for (int64_t i = 0; i < call->v->shape[0] * heads; ++i) {
    const int64_t n = i / heads;
    const int64_t last = call->accepted_tokens ? index_at(call->accepted_tokens, n) - 1 : 0;
    if (call->state_indices && slot_of(call, n, last) == 0) continue;
    double state[MAX_STATE] = {0};
    for (int64_t e = 0; call->initial_state && e < size; ++e) {
      state[e] =
          data(call->initial_state)[(((slot_of(call, n, last) * heads) + (i % heads)) * size) + e];
    }
    for (int64_t t = 0; t < tokens; ++t) {
      advance(call, (((n * tokens) + t) * heads) + (i % heads), state);
      for (int64_t e = 0; call->final_state && e < size; ++e) {
        data(call->final_state)[(((slot_of(call, n, t) * heads) + (i % heads)) * size) + e] =
            (float)state[e];
      }
    }
  }
  return 0;
}

int my_gdn_gates(const lastbit_gdn_gates_call* call) {
  for (int64_t i = 0; i < count(call->a); ++i) {
    const int64_t head = i % call->a->shape[2];
    data(call->g)[i] =
        (float)log_decay(data(call->a)[i], data(call->A_log)[head], data(call->dt_bias)[head]);
    data(call->beta)[i] = (float)sigmoid(data(call->b)[i]);
  }
  return 0;
}

int my_gated_rms_norm(const lastbit_gated_rms_norm_call* call) {
  const int64_t size = call->x->shape[3];
  for (int64_t at = 0; at < count(call->x); at += size) {
    const double factor = inverse_rms(data(call->x) + at, size, call->eps);
    for (int64_t i = 0; i < size; ++i) {
      const double gate = data(call->gate)[at + i];
      const double normed = data(call->x)[at + i] * factor * data(call->weight)[i];
      data(call->out)[at + i] = (float)(normed * gate * sigmoid(gate));
    }
  }
  return 0;
}

/* NOLINTEND(misc-use-internal-linkage) */
