// The causal convolution and SiLU in one pass. A thread slides its window along a stretch of one
// channel, and neighbouring threads follow whichever axis is closer in memory.
#include "kernels/arith/conv_step.hpp"
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/cuda/conv/conv.hpp"

namespace lastbit::cuda {
namespace {

constexpr int block_threads = 256;
// Longer than any state, so that only a channel's first thread reads the state, and may replace it.
constexpr Index stretch = 16;
static_assert(stretch >= max_conv_width);

struct ConvParams {
  ConvProblem problem;
  Index tokens;  ///< how many the general kernel does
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
      stretch * (params.channels_adjacent ? within / channels : within % params.stretches);
  arith::convolve(params.problem, b, c, begin, std::min(begin + stretch, params.tokens));
  if (begin == 0) arith::shift_conv_state(params.problem, b, c);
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

/// The tokens from `params.tokens` on, whose windows reach neither the padding nor the state.
template <class T>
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
      Floats<Common::channels> y = bias;
#pragma unroll
      for (int i = 0; i < Common::channels; ++i) {
#pragma unroll
        for (int j = 0; j < Common::width; ++j)
          y[i] = arith::fma_rn(taps[j][i], window[j][i], y[i]);
        y[i] = arith::activate<T>(y[i], in.silu);
      }
      if (t < left) store_floats(to, y);
    }
  }
}

}  // namespace

void causal_conv1d(const ConvProblem& problem, const Context& context) {
  const View& x = problem.in.x;
  const Launcher launcher(x.device, context);
  const bool common = Common::takes(problem);
  const Index tokens = common ? Common::width - 1 : x.shape[2];
  ConvParams params{problem, tokens, std::max<Index>(ceil_div(tokens, stretch), 1),
                    x.strides[1] < x.strides[2]};
  const Index channels = x.shape[0] * x.shape[1];
  launcher.launch(conv_kernel, ceil_div(channels * params.stretches, block_threads), block_threads,
                  0, params);
  if (!common) return;
  params.stretches = ceil_div(x.shape[2] - tokens, Common::stretch);
  arith::with_float_type(x.dtype, [&]<class T>(T) {
    launcher.launch(common_conv_kernel<T>,
                    ceil_div(channels / Common::channels * params.stretches, block_threads),
                    block_threads, 0, params);
  });
}

}  // namespace lastbit::cuda
