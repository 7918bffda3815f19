// The small operands of a decode step, an entry to a thread. Each class starts its loads when it is
// made, and waits for them only when it is asked for a value, so that they are all in flight
// together.
#pragma once

#include "kernels/arith/conv_step.hpp"
#include "kernels/arith/gates_step.hpp"
#include "kernels/arith/norm_step.hpp"
#include "kernels/cuda/gdn/decode/recurrent.cuh"

namespace lastbit::cuda::step {

inline constexpr int head_size = 128;
inline constexpr int taps = 4;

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
  float beta_factor;
  Softplus softplus;
  Activation activation;
  arith::NormPlan norm;
  RecurrentParams rule;
};

/// One element of an array.
class Element {
 public:
  template <class... Indices>
  __device__ __forceinline__ explicit Element(const CompactView& view, Indices... indices)
      : bits_(view.load_bits(view.at(indices...))), dtype_(view.dtype) {}

  [[nodiscard]] __device__ float value() const { return widen_bits(dtype_, bits_); }

 private:
  std::uint32_t bits_;
  DType dtype_;
};

/// Channel c of the convolution, all of whose arrays have x's dtype.
class Channel {
 public:
  __device__ __forceinline__ Channel(const StepParams& params, const BlockWork& work, unsigned c)
      : params_(params), newest_(params.conv_state.at(work.slot, c, params.kept - 1)) {
    const CompactView& x = params.x;
#pragma unroll
    for (int j = 0; j < taps; ++j) {
      inputs_[j] = x.load_bits(j + 1 < taps ? kept_input(taps - 2 - j) : x.at(work.n, c));
      weights_[j] = x.load_bits(params.conv_weight.at(c, j));
    }
    if (params.conv_bias.data != nullptr) bias_ = x.load_bits(params.conv_bias.at(c));
  }

  /// As `arith::convolve` gives it.
  [[nodiscard]] __device__ __forceinline__ float value() const {
    return arith::with_float_type(params_.x.dtype, [&]<class T>(T) {
      const float bias = widen<T>(bias_);
      float sum = params_.bias_last ? 0.0F : bias;
#pragma unroll
      for (int j = 0; j < taps; ++j) {
        sum = arith::fma_rn(widen<T>(weights_[j]), widen<T>(inputs_[j]), sum);
      }
      return arith::activate<T>(sum, true, params_.bias_last, bias);
    });
  }

  __device__ __forceinline__ void store_state() const {
#pragma unroll
    for (int age = 0; age < taps; ++age) {
      if (age == taps - 1 && params_.kept < taps) return;
      const std::uint32_t bits = inputs_[taps - 1 - age];
      if (params_.x.dtype == DType::float32) {
        *reinterpret_cast<std::uint32_t*>(kept_input(age)) = bits;
      } else {
        *reinterpret_cast<std::uint16_t*>(kept_input(age)) = bits;
      }
    }
  }

 private:
  /// Where the state has the input that is `age` tokens older than its newest.
  [[nodiscard]] __device__ char* kept_input(int age) const {
    return newest_ - age * params_.conv_state.strides[2];
  }

  template <class T>
  __device__ static float widen(std::uint32_t bits) {
    if constexpr (sizeof(T) == 4) {
      return arith::from_bits(bits);
    } else {
      return arith::widen(T{static_cast<std::uint16_t>(bits)});
    }
  }

  const StepParams& params_;
  char* newest_;
  std::array<std::uint32_t, taps> inputs_;  ///< oldest first
  std::array<std::uint32_t, taps> weights_;
  std::uint32_t bias_ = 0;
};

/// exp(g) for one row of the state.
class Decay {
 public:
  __device__ __forceinline__ Decay(const StepParams& params, const BlockWork& work, unsigned row)
      : params_(params),
        a_(params.rule.along_k[2], work.n, 0, work.head, row),
        a_log_(params.a_log, work.head),
        dt_bias_(params.dt_bias, work.head, row) {}

  [[nodiscard]] __device__ __forceinline__ float value() const {
    const float a = a_.value();
    const float a_log = a_log_.value();
    const float bias = dt_bias_.value();
    return arith::cuda_exp(params_.bounded
                               ? arith::bounded_decay_gate(a, a_log, bias, params_.lower_bound)
                               : arith::decay_gate(a, a_log, bias, params_.softplus));
  }

 private:
  const StepParams& params_;
  Element a_;
  Element a_log_;
  Element dt_bias_;
};

}  // namespace lastbit::cuda::step
