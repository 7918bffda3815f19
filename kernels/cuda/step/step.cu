// A GDN layer's decode step as one kernel. The norm needs a whole head, so a block takes one value
// head of one row. While the state is on its way, each of its four warpgroups prepares one operand,
// with a thread to an entry:
//
//     threads   0-127   convolve q
//     threads 128-255   convolve k
//     threads 256-383   make the decays
//     threads 384-511   convolve v and make beta; later they finish the sums and take the norm
//
// The value heads of a key head all read the same q and k from the convolution's state. They form a
// cluster, whose first block updates that state once all have read it.
#include "kernels/cuda/step/step.hpp"

#include "kernels/arith/conv_step.hpp"
#include "kernels/arith/gates_step.hpp"
#include "kernels/cuda/common/barrier.cuh"
#include "kernels/cuda/common/device.hpp"
#include "kernels/cuda/gdn/decode/state_tile.cuh"

namespace lastbit::cuda {
namespace {

using arith::mul_rn;

constexpr int head_size = 128;
constexpr int taps = 4;
constexpr int block_threads = threads_per_column * head_size;
constexpr int largest_cluster = 8;

enum Role : std::uint8_t { makes_q, makes_k, makes_decay, makes_v };
static_assert(block_threads == (makes_v + 1) * head_size && head_size <= max_tile_cols);

struct StepParams {
  CompactView x;
  CompactView conv_state;
  CompactView conv_weight;
  CompactView conv_bias;
  CompactView a_log;
  CompactView dt_bias;  ///< [Hv, K], with the stride 0 along K for a gate with one channel
  CompactView z;
  CompactView norm_weight;
  unsigned key_heads;
  unsigned kept;  ///< how many inputs the convolution's state holds
  bool bias_last;
  bool bounded;
  float lower_bound;
  float beta_scale;
  Softplus softplus;
  Activation activation;
  arith::NormPlan norm;
  RecurrentParams rule;
};

__device__ __forceinline__ float widen(const CompactView& view, std::uint32_t bits) {
  return widen_bits(view.dtype, bits);
}

/// One channel of the convolution. The constructor only starts its loads.
class Channel {
 public:
  Channel() = default;

  __device__ __forceinline__ Channel(const StepParams& params, const BlockWork& work, unsigned c) {
    const CompactView& state = params.conv_state;
    const CompactView& weight = params.conv_weight;
    newest_ = state.at(work.slot, c, params.kept - 1);
#pragma unroll
    for (int j = 0; j < taps; ++j) {
      inputs_[j] = j + 1 < taps ? state.load_bits(newest_ - (taps - 2 - j) * state.strides[2])
                                : params.x.load_bits(params.x.at(work.n, c));
      weights_[j] = weight.load_bits(weight.at(c, j));
    }
    if (params.conv_bias.data != nullptr)
      bias_ = params.conv_bias.load_bits(params.conv_bias.at(c));
  }

  /// As `arith::convolve` gives it, in x's dtype.
  [[nodiscard]] __device__ __forceinline__ float output(const StepParams& params) const {
    const float bias = widen(params.conv_weight, bias_);
    float sum = params.bias_last ? 0.0F : bias;
#pragma unroll
    for (int j = 0; j < taps; ++j) {
      sum = arith::fma_rn(widen(params.conv_weight, weights_[j]), input(params, j), sum);
    }
    const float y = arith::with_float_type(params.conv_weight.dtype, [&]<class T>(T) {
      return arith::activate<T>(sum, true, params.bias_last, bias);
    });
    return arith::round_to(params.x.dtype, y);
  }

  __device__ __forceinline__ void store_state(const StepParams& params) const {
    const CompactView& state = params.conv_state;
#pragma unroll
    for (int age = 0; age < taps; ++age) {
      if (age < params.kept) {
        state.store(newest_ - age * state.strides[2], input(params, taps - 1 - age));
      }
    }
  }

 private:
  /// Input j of the window, oldest first, in the weight's dtype.
  [[nodiscard]] __device__ float input(const StepParams& params, int j) const {
    return arith::round_to(params.conv_weight.dtype,
                           widen(j + 1 < taps ? params.conv_state : params.x, inputs_[j]));
  }

  char* newest_ = nullptr;  ///< the state's last input
  std::array<std::uint32_t, taps> inputs_{};
  std::array<std::uint32_t, taps> weights_{};
  std::uint32_t bias_ = 0;
};

/// exp(g) for row i of the state.
__device__ __forceinline__ float decay_of(const StepParams& params, const BlockWork& work,
                                          unsigned i) {
  const CompactView& view = params.rule.along_k[2];
  const std::uint32_t a_bits = view.load_bits(view.at(work.n, 0, work.head, i));
  const std::uint32_t a_log_bits = params.a_log.load_bits(params.a_log.at(work.head));
  const std::uint32_t bias_bits = params.dt_bias.load_bits(params.dt_bias.at(work.head, i));
  const float a = widen(view, a_bits);
  const float a_log = widen(params.a_log, a_log_bits);
  const float bias = widen(params.dt_bias, bias_bits);
  return arith::cuda_exp(params.bounded
                             ? arith::bounded_decay_gate(a, a_log, bias, params.lower_bound)
                             : arith::decay_gate(a, a_log, bias, params.softplus));
}

/// All up to the norm. Returns the rule's output in the threads that make v.
template <VectorAxis axis>
__device__ __forceinline__ float run_rule(const StepParams& params, const BlockWork& work,
                                          StepShared<head_size>& shared, int warp) {
  const RecurrentParams& rule = params.rule;
  const int role = warp / (head_size / warp_size);
  const unsigned i = threadIdx.x % head_size;
  const unsigned key_head = rule.heads_per_key.quotient(work.head);
  const unsigned head_in_x =
      role == makes_v ? 2 * params.key_heads + work.head : role * params.key_heads + key_head;

  Channel channel;
  if (role != makes_decay) channel = Channel(params, work, head_in_x * head_size + i);
  const std::uint32_t b = rule.beta.load_bits(rule.beta.at(work.n, 0, work.head));
  StateTile<head_size, axis, true> state(rule, shared, 0);
  state.load(work.slot, work.head);

  const float value = role == makes_decay ? decay_of(params, work, i) : channel.output(params);
  if (role == makes_q) shared.q[i] = value;
  if (role == makes_k) shared.k[i] = value;
  if (role == makes_decay) shared.decay[i] = value;
  sync_cluster();
  const bool first_of_key_head = rule.heads_per_key.remainder(work.head) == 0;
  if (role == makes_v || (role != makes_decay && first_of_key_head)) channel.store_state(params);

  float beta = 0;
  if (role == makes_v) {
    beta = arith::beta_gate(widen(rule.beta, b), rule.beta.dtype, params.beta_scale);
  } else if (warp < 2) {
    float* entries = &(warp == 0 ? shared.q : shared.k)[4 * lane_index()];
    std::array<Floats<4>, 1> rows{load_floats<4>(entries)};
    normalise<head_size, true>(rule, 1, rule.channel_gates, nullptr, rows);
#pragma unroll
    for (float& x : rows[0]) x = mul_rn(x, warp == 0 ? rule.scale : 1.0F);
    store_floats(entries, rows[0]);
  }
  state.update(value, beta);
  state.store(work.slot, work.head);
  return state.output();
}

template <VectorAxis axis>
__global__ void __launch_bounds__(block_threads, 2)
    step_kernel(const __grid_constant__ StepParams params) {
  __shared__ StepShared<head_size> shared;
  const RecurrentParams& rule = params.rule;
  const int warp = uniform_warp_index();
  const bool takes_norm = warp >= makes_v * head_size / warp_size;
  const unsigned i = threadIdx.x % head_size;
  BlockWork work;
  work.locate(rule, head_size);
  std::uint32_t z = 0;
  std::uint32_t weight = 0;
  if (takes_norm) {
    z = params.z.load_bits(params.z.at(work.n, work.head, i));
    weight = params.norm_weight.load_bits(params.norm_weight.at(i));
  }

  float out = missing_output(work.slot);
  if (rule.plain || is_in_pool(rule.problem, work.slot))
    out = run_rule<axis>(params, work, shared, warp);
  if (!takes_norm) return;

  // `delta` is free by now, and takes the squares.
  out = arith::round_to(rule.out.dtype, out);
  shared.delta[i] = mul_rn(out, out);
  NamedBarrier<head_size>{1}.sync();
  const float factor =
      params.norm.factor(warp_sum_of_128(load_floats<4>(&shared.delta[4 * lane_index()])));
  const float weighted = arith::with_float_type(rule.out.dtype, [&]<class T>(T) {
    return params.norm.weighted<T>(out, factor, widen(params.norm_weight, weight));
  });
  rule.out.store(rule.out.at(work.n, 0, work.head, i),
                 arith::apply_gate(weighted, widen(params.z, z), params.activation));
}

CompactView by_head_and_channel(const View& dt_bias, const GdnProblem& rule) {
  CompactView view = CompactView::of(dt_bias);
  if (has_channel_gates(rule.in)) view.strides = {view.strides[0] * head_size, view.strides[0]};
  return view;
}

}  // namespace

bool try_decode_step(const StepProblem& problem, const Context& context) {
  const StepInputs& in = problem.in;
  const GdnSizes& sizes = problem.rule.sizes;
  const Index cluster = sizes.value_heads / sizes.key_heads;
  if (sizes.key_size != head_size || sizes.value_size != head_size || cluster > largest_cluster ||
      in.conv_weight.shape[1] != taps || in.conv_state.shape[2] > taps ||
      in.conv_state.shape[2] < taps - 1 || !is_hopper(in.x.device)) {
    return false;
  }
  StepParams params{.x = CompactView::of(in.x),
                    .conv_state = CompactView::of(in.conv_state),
                    .conv_weight = CompactView::of(in.conv_weight),
                    .conv_bias = CompactView::of(in.conv_bias),
                    .a_log = CompactView::of(in.a_log),
                    .dt_bias = by_head_and_channel(in.dt_bias, problem.rule),
                    .z = CompactView::of(in.z),
                    .norm_weight = CompactView::of(in.norm_weight),
                    .key_heads = static_cast<unsigned>(sizes.key_heads),
                    .kept = static_cast<unsigned>(in.conv_state.shape[2]),
                    .bias_last = problem.bias_last,
                    .bounded = problem.gates.lower_bound.has_value(),
                    .lower_bound = static_cast<float>(problem.gates.lower_bound.value_or(0)),
                    .beta_scale = static_cast<float>(problem.gates.beta_scale),
                    .softplus = problem.gates.softplus,
                    .activation = problem.activation,
                    .norm = problem.norm,
                    .rule = recurrent_params(problem.rule, problem.plan)};
  const VectorAxis axis = choose_vector_axis(params.rule);
  if (!params.rule.initial_grouped) return false;
  Launcher(in.x.device, context)
      .launch(axis == VectorAxis::v ? step_kernel<VectorAxis::v> : step_kernel<VectorAxis::k>,
              sizes.sequences * sizes.value_heads, block_threads, 0, params,
              static_cast<int>(cluster));
  return true;
}

void with_scratch(int device, const Context& context, std::size_t bytes,
                  const std::function<void(void*)>& use) {
  Launcher launcher(device, context);
  use(launcher.scratch(bytes));
}

}  // namespace lastbit::cuda
