/* Row-major FP32 kernels for the ops that examples/kernel/mine.c leaves out. They work in double.
 */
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

int my_causal_conv1d(const lastbit_causal_conv1d_call* call) {
  const int64_t tokens = call->x->shape[2];
  const int64_t taps = call->weight->shape[1];
  for (int64_t i = 0; i < count(call->x); ++i) {
    const float* last_tap =
        data(call->weight) + (((i / tokens % call->x->shape[1]) + 1) * taps) - 1;
    double sum = 0;
    for (int64_t back = 0; back < taps && back <= i % tokens; ++back) {
      sum += (double)last_tap[-back] * data(call->x)[i - back];
    }
    data(call->out)[i] = (float)(sum * sigmoid(sum));
  }
  return 0;
}

int my_gdn_gates(const lastbit_gdn_gates_call* call) {
  for (int64_t i = 0; i < count(call->a); ++i) {
    const int64_t head = i % call->a->shape[2];
    const double x = (double)data(call->a)[i] + data(call->dt_bias)[head];
    const double log_rate = data(call->A_log)[head];
    data(call->g)[i] = (float)(-exp(log_rate) * (x > 30 ? x : log1p(exp(x))));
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
