// The causal convolution and SiLU. A thread slides its window along a stretch of one channel, or
// of four in a model's layout, and neighbouring threads follow whichever axis is closer in memory.
//
// The first launch takes each row as one sequence, from its W-th token on, so that no window
// reaches a state. The second does the start of every sequence and its state, and so overwrites the
// outputs whose windows crossed from one packed sequence into the next. Short rows need only that.
#include "kernels/arith/conv_step.hpp"
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/cuda/conv/conv.hpp"

namespace lastbit::cuda {
namespace {

constexpr int block_threads = 256;
constexpr Index stretch = 16;

struct ConvParams {
  ConvProblem problem;
  Index tokens;  ///< of each sequence, that the second launch does
  Index stretches;
  bool channels_adjacent;
};

__global__ void __launch_bounds__(block_threads)
    conv_kernel(const __grid_constant__ ConvParams params) {
  const View& x = params.problem.in.x;
  const Index channels = x.shape[1];
  const Index thread = Index{blockIdx.x} * block_threads + threadIdx.x;
  const Index b = thread / (channels * params.stretches);
  if (b >= x.shape[0]) return;
  const Index within = thread - b * channels * params.stretches;
  const Index c = params.channels_adjacent ? within % channels : within / params.stretches;
  const Index begin =
      params.tokens +
      stretch * (params.channels_adjacent ? within / channels : within % params.stretches);
  arith::convolve(params.problem, {.row = b}, c, begin, std::min(begin + stretch, x.shape[2]));
}

__global__ void __launch_bounds__(block_threads)
    conv_start_kernel(const __grid_constant__ ConvParams params) {
  const ConvProblem& problem = params.problem;
  const Index channels = problem.in.x.shape[1];
  const Index tokens = problem.in.x.shape[2];
  const Index thread = Index{blockIdx.x} * block_threads + threadIdx.x;
  const Index n = thread / channels;
  const Index c = thread % channels;
  if (n >= problem.sequences) return;

  // The host has not seen the offsets and slots, which live on the GPU.
  const ConvSequence sequence = problem.sequence(n);
  const Index end = sequence.start + sequence.length;
  const bool inside = 0 <= sequence.start && sequence.start <= end && end <= tokens;
  const bool covers =
      (n > 0 || sequence.start == 0) && (n + 1 < problem.sequences || end == tokens);
  if (!inside || !covers) {
    arith::fill_conv_outputs(problem.out.out, {.length = tokens}, c, arith::quiet_nan());
  } else if (problem.in.state_indices.given() && sequence.slot >= problem.in.state.shape[0]) {
    arith::fill_conv_outputs(problem.out.out, sequence, c, arith::quiet_nan());
  } else {
    arith::start_sequence(problem, sequence, c, params.tokens);
  }
}

/// A model's prefill has 4 taps, one dtype, and adjacent channels.
struct Common {
  static constexpr int width = 4;
  static constexpr int channels = 4;  ///< for each thread
  static constexpr int batch = 8;     ///< tokens that are loaded together
  static constexpr int stretch = 4 * batch;

  static View channels_last(View view) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
    return view;
  }

  static bool takes(const ConvProblem& problem) {
    const auto fits = [&](const View& view) {
      return view.dtype == problem.in.weight.dtype &&
             moves_in_groups(channels_last(view), channels);
    };
    return problem.in.weight.shape[1] == width && problem.in.x.shape[2] > stretch &&
           fits(problem.in.x) && fits(problem.out.out);
  }
};

template <class T, bool bias_last>
__global__ void __launch_bounds__(block_threads)
    common_conv_kernel(const __grid_constant__ ConvParams params) {
  using Group = Packed<T, Common::channels>;
  const ConvInputs& in = params.problem.in;
  const View& out = params.problem.out.out;
  const Index groups = in.x.shape[1] / Common::channels;
  const Index thread = Index{blockIdx.x} * block_threads + threadIdx.x;
  const Index c = thread % groups * Common::channels;
  const Index begin = params.tokens + thread / groups % params.stretches * Common::stretch;
  const Index b = thread / groups / params.stretches;
  if (b >= in.x.shape[0]) return;

  const T* from = elements<const T>(in.x) + in.x.offset(b, c, begin - params.tokens);
  T* to = elements<T>(out) + out.offset(b, c, begin);
  Tile<Common::width, Common::channels> window;
#pragma unroll
  for (int j = 1; j < Common::width; ++j, from += in.x.strides[2])
    window[j] = Group::at(from).floats();
  Tile<Common::width, Common::channels> taps;
  Floats<Common::channels> bias{};
#pragma unroll
  for (int i = 0; i < Common::channels; ++i) {
    if (in.bias.given()) bias[i] = arith::widen(elements<const T>(in.bias)[in.bias.offset(c + i)]);
#pragma unroll
    for (int j = 0; j < Common::width; ++j) {
      taps[j][i] = arith::widen(elements<const T>(in.weight)[in.weight.offset(c + i, j)]);
    }
  }
#pragma unroll 1
  for (auto left = static_cast<int>(std::min<Index>(Index{Common::stretch}, in.x.shape[2] - begin));
       left > 0; left -= Common::batch) {
    std::array<Group, Common::batch> loaded;
#pragma unroll
    for (int t = 0; t < Common::batch; ++t, from += in.x.strides[2]) {
      loaded[t] = t < left ? Group::at(from) : Group{};
    }
#pragma unroll
    for (int t = 0; t < Common::batch; ++t, to += out.strides[2]) {
      window = {window[1], window[2], window[3], loaded[t].floats()};
      Floats<Common::channels> y = bias_last ? Floats<Common::channels>{} : bias;
#pragma unroll
      for (int i = 0; i < Common::channels; ++i) {
#pragma unroll
        for (int j = 0; j < Common::width; ++j)
          y[i] = arith::fma_rn(taps[j][i], window[j][i], y[i]);
        y[i] = arith::activate<T>(y[i], in.silu, bias_last, bias[i]);
      }
      if (t < left) store_floats(to, y);
    }
  }
}

}  // namespace

void causal_conv1d(const ConvProblem& problem, const Context& context) {
  const View& x = problem.in.x;
  const Launcher launcher(x.device, context);
  const Index tokens = x.shape[2];
  const Index channels = x.shape[0] * x.shape[1];
  const Index first = tokens <= stretch ? tokens : problem.in.weight.shape[1] - 1;
  ConvParams params{problem, first, ceil_div(tokens - first, stretch), x.strides[1] < x.strides[2]};
  const auto launch = [&](auto kernel, Index threads) {
    launcher.launch(kernel, ceil_div(threads, block_threads), block_threads, 0, params);
  };
  if (Common::takes(problem)) {
    params.stretches = ceil_div(tokens - first, Common::stretch);
    const Index threads = channels / Common::channels * params.stretches;
    if (problem.bias_last) {  // only FP16 goes to cuDNN
      launch(common_conv_kernel<arith::Float16, true>, threads);
    } else {
      arith::with_float_type(x.dtype,
                             [&]<class T>(T) { launch(common_conv_kernel<T, false>, threads); });
    }
  } else {
    launch(conv_kernel, channels * params.stretches);
  }
  launch(conv_start_kernel, problem.sequences * x.shape[1]);
}

}  // namespace lastbit::cuda
