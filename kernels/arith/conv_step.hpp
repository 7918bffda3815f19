// One channel of the causal convolution, as torch's depthwise kernel and SiLU compute it.
#pragma once

#include <array>

#include "kernels/arith/activations.hpp"
#include "kernels/arith/approximate.hpp"
#include "kernels/arith/formats.hpp"
#include "support/problems/conv.hpp"

namespace lastbit::arith {

/// Input t of a sequence's channel c, in the weight's dtype. A negative t reaches into the state.
LASTBIT_HD float conv_input(const ConvInputs& in, const ConvSequence& sequence, Index c, Index t) {
  const DType dtype = in.weight.dtype;
  if (t >= 0) return round_to(dtype, load(in.x, in.x.offset(sequence.row, c, sequence.start + t)));
  if (!in.state.given()) return 0;
  return round_to(dtype, load(in.state, in.state.offset(sequence.slot, c, in.state.shape[2] + t)));
}

/// `silu` in a third of the instructions, for the kernels. Its last bits differ, but for no BF16 x
/// does that show once the result is rounded to BF16: a test tries them all. The quarters keep the
/// reciprocal from being subnormal, which the hardware would flush to zero.
LASTBIT_HD float silu_of_bfloat16(float x) {
  constexpr float log2e = 0x1.715476p0F;
  const float quarter_of_sum = fma_rn(ex2_approx(mul_rn(x, -log2e)), 0.25F, 0.25F);
  return mul_rn(mul_rn(x, 0.25F), rcp_approx(quarter_of_sum));
}

/// An output, from its sum, which has started from the bias unless `bias_last`. T is the weight's
/// dtype.
template <class T>
LASTBIT_HD float activate(float sum, bool with_silu, bool bias_last = false, float bias = 0) {
  float y = round_to<T>(sum);
  if (bias_last) y = round_to<T>(add_rn(y, bias));
  constexpr bool shortcut = LASTBIT_DEVICE_OR_HOST((std::is_same_v<T, BFloat16>), false);
  return with_silu ? round_to<T>(shortcut ? silu_of_bfloat16(y) : silu(y)) : y;
}

/// Outputs [begin, end) of a sequence's channel c. The taps and the window of inputs are aligned at
/// their ends.
LASTBIT_HD void convolve(const ConvProblem& problem, const ConvSequence& sequence, Index c,
                         Index begin, Index end) {
  constexpr int slots = max_conv_width;
  const ConvInputs& in = problem.in;
  const View& out = problem.out.out;
  const int unused = slots - static_cast<int>(in.weight.shape[1]);
  const float bias = in.bias.given() ? load(in.bias, in.bias.offset(c)) : 0.0F;
  std::array<float, slots> taps{};
  std::array<float, slots> window{};
  for (int j = 0; j < slots; ++j) {
    if (j >= unused) taps[j] = load(in.weight, in.weight.offset(c, j - unused));
    if (j > unused) window[j] = conv_input(in, sequence, c, begin - slots + j);
  }
  for (Index t = begin; t < end; ++t) {
    for (int j = 0; j + 1 < slots; ++j) window[j] = window[j + 1];
    window[slots - 1] = conv_input(in, sequence, c, t);
    // Padding is skipped, not multiplied.
    const Index first = in.state.given() ? unused : std::max<Index>(unused, slots - 1 - t);
    float sum = problem.bias_last ? 0.0F : bias;
    for (int j = 0; j < slots; ++j) {
      if (j >= first) sum = fma_rn(taps[j], window[j], sum);
    }
    const float y = with_float_type(in.weight.dtype, [&]<class T>(T) {
      return activate<T>(sum, in.silu, problem.bias_last, bias);
    });
    store(out, out.offset(sequence.row, c, sequence.start + t), y);
  }
}

LASTBIT_HD void fill_conv_outputs(const View& out, const ConvSequence& sequence, Index c, float y) {
  for (Index t = 0; t < sequence.length; ++t) {
    store(out, out.offset(sequence.row, c, sequence.start + t), y);
  }
}

/// All of a sequence's channel that touches the state: its first `tokens` outputs, and then the new
/// state. Padding gets zeros for all its outputs.
LASTBIT_HD void start_sequence(const ConvProblem& problem, const ConvSequence& sequence, Index c,
                               Index tokens) {
  if (sequence.slot < 0) return fill_conv_outputs(problem.out.out, sequence, c, 0);
  convolve(problem, sequence, c, 0, std::min(tokens, sequence.length));
  const View& state = problem.out.state;
  if (!state.given()) return;
  // Oldest first, so that in place each entry is read before it is replaced.
  for (Index j = 0; j < state.shape[2]; ++j) {
    const Index t = sequence.length - state.shape[2] + j;
    store(state, state.offset(sequence.slot, c, j), conv_input(problem.in, sequence, c, t));
  }
}

}  // namespace lastbit::arith
