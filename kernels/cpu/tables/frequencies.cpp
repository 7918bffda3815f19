// HF's frequencies, rounding for rounding. Python's scalars are doubles, which torch rounds to FP32
// where they meet a tensor, and a scalar over a tensor is a reciprocal and then a product.
//
// A model is built on the host. Only when a sequence outgrows it do dynamic and longrope compute
// again on the GPU, where a tensor over a scalar is a product with the reciprocal too.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/arith/pow.hpp"
#include "kernels/cpu/tables/tables.hpp"

namespace lastbit::cpu {
namespace {

using arith::add_rn, arith::cuda_pow, arith::div_rn, arith::mul_rn, arith::sub_rn;

constexpr double two_pi = 2 * std::numbers::pi;

template <class Number>
float fl(Number x) {
  return static_cast<float>(x);
}

float reciprocal(float x) { return div_rn(1.0F, x); }

/// The one step that is not torch's own: its `pow` depends on the host, and is within an ULP of
/// this.
float host_pow(float base, float exponent) { return fl(std::pow(double{base}, double{exponent})); }

/// theta^(2i / width), the positions for each radian.
float host_period(double theta, Index width, Index i) {
  return host_pow(fl(theta), div_rn(fl(2 * i), fl(width)));
}
float gpu_period(float theta, Index width, Index i) {
  return cuda_pow(theta, mul_rn(fl(2 * i), reciprocal(fl(width))));
}

float dynamic_frequency(const RopeConfig& config, Index i) {
  const auto width = static_cast<double>(config.width);
  const double exponent = width / (width - 2);
  const Index length = config.sequence_length.value_or(0);
  if (length <= config.max_position_embeddings) {
    const double theta = config.theta * std::pow(config.alpha, exponent);
    return reciprocal(host_period(theta, config.width, i));
  }
  const float growth =
      mul_rn(mul_rn(fl(config.factor), fl(length)), reciprocal(fl(config.max_position_embeddings)));
  const float stretch = cuda_pow(sub_rn(growth, fl(config.factor - 1)), fl(exponent));
  return reciprocal(gpu_period(mul_rn(stretch, fl(config.theta)), config.width, i));
}

/// 0 for the fast pairs, which yarn leaves alone, rising to 1 for the slow ones.
float yarn_ramp(const RopeConfig& config, Index i) {
  const auto width = static_cast<double>(config.width);
  const auto pair_that_turns = [&](double times) {
    const auto length = static_cast<double>(config.original_max_position_embeddings);
    return width * std::log(length / (times * two_pi)) / (2 * std::log(config.theta));
  };
  double low = pair_that_turns(config.beta_fast);
  double high = pair_that_turns(config.beta_slow);
  low = std::max(config.truncate ? std::floor(low) : low, 0.0);
  high = std::min(config.truncate ? std::ceil(high) : high, width - 1);
  if (low == high) high += 0.001;
  return std::clamp(div_rn(sub_rn(fl(i), fl(low)), fl(high - low)), 0.0F, 1.0F);
}

float yarn_frequency(const RopeConfig& config, float period, Index i) {
  const float kept = sub_rn(1.0F, yarn_ramp(config, i));
  const float slowed = reciprocal(mul_rn(fl(config.factor), period));
  return add_rn(mul_rn(slowed, sub_rn(1.0F, kept)), mul_rn(reciprocal(period), kept));
}

float llama3_frequency(const RopeConfig& config, float plain) {
  const auto length = static_cast<double>(config.original_max_position_embeddings);
  const float wavelength = mul_rn(reciprocal(plain), fl(two_pi));
  if (wavelength > fl(length / config.low_freq_factor)) return div_rn(plain, fl(config.factor));
  if (wavelength < fl(length / config.high_freq_factor)) return plain;
  const float turns = mul_rn(reciprocal(wavelength), fl(length));
  const float kept = div_rn(sub_rn(turns, fl(config.low_freq_factor)),
                            fl(config.high_freq_factor - config.low_freq_factor));
  return add_rn(div_rn(mul_rn(sub_rn(1.0F, kept), plain), fl(config.factor)), mul_rn(kept, plain));
}

float frequency(const RopeConfig& config, Index i) {
  const float period = host_period(config.theta, config.width, i);
  const float plain = reciprocal(period);
  switch (config.type) {
    case RopeType::plain: break;
    case RopeType::linear: return div_rn(plain, fl(config.factor));
    case RopeType::dynamic: return dynamic_frequency(config, i);
    case RopeType::yarn: return yarn_frequency(config, period, i);
    case RopeType::longrope:
      if (config.sequence_length <= config.original_max_position_embeddings) {
        return reciprocal(mul_rn(fl(config.short_factor[i]), period));
      }
      return reciprocal(
          mul_rn(fl(config.long_factor[i]), gpu_period(fl(config.theta), config.width, i)));
    case RopeType::llama3: return llama3_frequency(config, plain);
    case RopeType::proportional:
      return i < config.turning_pairs ? div_rn(plain, fl(config.factor)) : 0.0F;
  }
  return plain;
}

}  // namespace

void rope_frequencies(const RopeConfig& config, std::span<float> frequencies) {
  for (Index i = 0; i < pair_count(config); ++i) frequencies[i] = frequency(config, i);
}

double attention_factor(const RopeConfig& config) {
  if (config.attention_factor) return *config.attention_factor;
  if (config.factor <= 1) return 1;
  const double growth = std::log(config.factor);
  if (config.type == RopeType::longrope) {
    const auto length = static_cast<double>(config.original_max_position_embeddings);
    return std::sqrt(1 + growth / std::log(length));
  }
  if (config.type != RopeType::yarn) return 1;
  const auto gain = [&](double mscale) { return 0.1 * mscale * growth + 1; };
  if (config.mscale == 0 || config.mscale_all_dim == 0) return gain(1);
  return gain(config.mscale) / gain(config.mscale_all_dim);
}

}  // namespace lastbit::cpu
