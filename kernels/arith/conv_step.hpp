// One channel of the causal convolution, as torch's depthwise kernel and SiLU compute it.
#pragma once

#include <array>

#include "kernels/arith/exp.hpp"
#include "kernels/arith/formats.hpp"
#include "support/problems/conv.hpp"

namespace lastbit::arith {

/// Input t of a channel in the weight's dtype. A negative t reaches into the state.
LASTBIT_HD float conv_input(const ConvInputs& in, Index b, Index c, Index t) {
  if (t >= 0) return round_to(in.weight.dtype, load(in.x, in.x.offset(b, c, t)));
  if (!in.state.given()) return 0;
  return round_to(in.weight.dtype, load(in.state, in.state.offset(b, c, in.state.shape[2] + t)));
}

LASTBIT_HD float silu(float x) { return div_rn(x, add_rn(1.0F, cuda_exp(-x))); }

/// An output, from its sum. T is the weight's dtype.
template <class T>
LASTBIT_HD float activate(float sum, bool with_silu) {
  const float y = round_to<T>(sum);
  return with_silu ? round_to<T>(silu(y)) : y;
}

/// Outputs [begin, end) of a channel. The taps and the window of inputs are aligned at their ends.
LASTBIT_HD void convolve(const ConvProblem& problem, Index b, Index c, Index begin, Index end) {
  constexpr int slots = max_conv_width;
  const ConvInputs& in = problem.in;
  const int unused = slots - static_cast<int>(in.weight.shape[1]);
  const float bias = in.bias.given() ? load(in.bias, in.bias.offset(c)) : 0.0F;
  std::array<float, slots> taps{};
  std::array<float, slots> window{};
  for (int j = 0; j < slots; ++j) {
    if (j >= unused) taps[j] = load(in.weight, in.weight.offset(c, j - unused));
    if (j > unused) window[j] = conv_input(in, b, c, begin - slots + j);
  }
  for (Index t = begin; t < end; ++t) {
    for (int j = 0; j + 1 < slots; ++j) window[j] = window[j + 1];
    window[slots - 1] = conv_input(in, b, c, t);
    // Padding is skipped, not multiplied.
    const Index first = in.state.given() ? unused : std::max<Index>(unused, slots - 1 - t);
    float sum = bias;
    for (int j = 0; j < slots; ++j) {
      if (j >= first) sum = fma_rn(taps[j], window[j], sum);
    }
    store(problem.out.out, problem.out.out.offset(b, c, t),
          with_float_type(in.weight.dtype, [&]<class T>(T) { return activate<T>(sum, in.silu); }));
  }
}

/// Oldest first, so that in place each entry is read before it is replaced.
LASTBIT_HD void shift_conv_state(const ConvProblem& problem, Index b, Index c) {
  const View& state = problem.out.state;
  if (!state.given()) return;
  for (Index j = 0; j < state.shape[2]; ++j) {
    const Index t = problem.in.x.shape[2] - state.shape[2] + j;
    store(state, state.offset(b, c, j), conv_input(problem.in, b, c, t));
  }
}

}  // namespace lastbit::arith
