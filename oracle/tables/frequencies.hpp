// The frequencies and the attention factor that a config defines. Its numbers are taken as exact.
#pragma once

#include <algorithm>
#include <numbers>
#include <vector>

#include "oracle/scalar/scalar.hpp"
#include "support/problems/tables.hpp"

namespace lastbit::oracle {

/// `S` is a `Wide`.
template <class S>
class Spectrum {
 public:
  explicit Spectrum(const RopeConfig& config)
      : config_(config),
        width_(number(config.width)),
        original_length_(number(config.original_max_position_embeddings)),
        log_theta_(log(S(config.theta)) + log_of_dynamic_stretch()) {}

  [[nodiscard]] S frequency(Index i) const {
    const S plain = exp(-log_theta_ * number(2 * i) / width_);
    if (config_.type == RopeType::longrope) {
      const bool outgrown = config_.sequence_length > config_.original_max_position_embeddings;
      return plain / (outgrown ? config_.long_factor : config_.short_factor)[i];
    }
    if (config_.type == RopeType::proportional && i >= config_.turning_pairs) return 0;
    const S slowed = slowed_share(i, plain);
    return plain * (1 - slowed) + plain / config_.factor * slowed;
  }

  [[nodiscard]] S attention_factor() const {
    if (config_.attention_factor) return *config_.attention_factor;
    if (config_.factor <= 1) return 1;
    const S growth = log(S(config_.factor));
    if (config_.type == RopeType::longrope) return sqrt(1 + growth / log(original_length_));
    if (config_.type != RopeType::yarn) return 1;
    if (config_.mscale == 0 || config_.mscale_all_dim == 0) return 1 + growth / 10;
    return (10 + growth * config_.mscale) / (10 + growth * config_.mscale_all_dim);
  }

 private:
  static S number(Index n) { return static_cast<double>(n); }

  /// Near pi, x + sin x has three times the correct bits of x.
  static const S& two_pi() {
    static const S value = [] {
      S pi = std::numbers::pi;
      for (int step = 0; step < 3; ++step) pi += sin(pi);
      return 2 * pi;
    }();
    return value;
  }

  [[nodiscard]] S log_of_dynamic_stretch() const {
    if (config_.type != RopeType::dynamic) return 0;
    const Index limit = config_.max_position_embeddings;
    const Index length = config_.sequence_length.value_or(0);
    const S stretch = length <= limit ? config_.alpha
                                      : 1 + number(length - limit) * config_.factor / number(limit);
    return log(stretch) * width_ / (width_ - 2);
  }

  /// How much of a pair's frequency is divided by the factor, from 0 to 1.
  [[nodiscard]] S slowed_share(Index i, const S& plain) const {
    switch (config_.type) {
      case RopeType::linear:
      case RopeType::proportional: return 1;
      case RopeType::yarn: return yarn_share(i);
      case RopeType::llama3: return llama3_share(original_length_ * plain / two_pi());
      default: return 0;
    }
  }

  [[nodiscard]] S yarn_share(Index i) const {
    const auto pair_that_turns = [&](double times) {
      return width_ / 2 * log(original_length_ / two_pi() / times) / log_theta_;
    };
    const S fast = pair_that_turns(config_.beta_fast);
    const S slow = pair_that_turns(config_.beta_slow);
    const S low = std::max<S>(config_.truncate ? floor(fast) : fast, 0);
    const S high = std::min<S>(config_.truncate ? -floor(-slow) : slow, width_ - 1);
    return std::clamp<S>((number(i) - low) / (low == high ? S(1) / 1000 : high - low), 0, 1);
  }

  /// `turns` counts a pair's full turns over the original length.
  [[nodiscard]] S llama3_share(const S& turns) const {
    const S high = config_.high_freq_factor;
    if (turns < config_.low_freq_factor) return 1;
    return turns > high ? 0 : (high - turns) / (high - config_.low_freq_factor);
  }

  const RopeConfig& config_;
  S width_;
  S original_length_;
  S log_theta_;
};

}  // namespace lastbit::oracle
