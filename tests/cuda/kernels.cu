// Every kernel against its twin, through the C++ API. Each array is an allocation of its own, of
// the exact size, which makes this the program to run under compute-sanitizer.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include "kernels/cuda/common/runtime.cuh"
#include "kernels/cuda/gdn/backward/backward.hpp"
#include "src/gdn/profiles.hpp"
#include "tests/cpp/gdn_gradients.hpp"

namespace lastbit::test {
namespace {

/// Copies of CPU arrays on the GPU, a stream, and scratch memory.
class Gpu {
 public:
  Gpu() { cuda::check(cudaStreamCreate(&stream_), "making a stream"); }
  ~Gpu() {
    for (void* memory : owned_) cudaFree(memory);
    cudaStreamDestroy(stream_);
  }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  View operator()(View view) {
    if (!view.given()) return view;
    void* copy = allocate(bytes(view));
    cuda::check(cudaMemcpy(copy, view.data, bytes(view), cudaMemcpyHostToDevice), "uploading");
    view.data = copy;
    view.device = 0;
    return view;
  }

  Context context(bool own_scratch = true) {
    Context context{.stream = stream_};
    if (own_scratch) context.allocate = [this](std::size_t size) { return allocate(size); };
    return context;
  }

  static void check_equals(View on_gpu, const View& twin) {
    std::vector<char> copy(bytes(on_gpu));
    cuda::check(cudaMemcpy(copy.data(), on_gpu.data, copy.size(), cudaMemcpyDeviceToHost),
                "downloading");
    on_gpu.data = copy.data();
    on_gpu.device = cpu_device;
    check_same_bits(on_gpu, twin);
  }

 private:
  static std::size_t bytes(const View& view) { return view.size() * size_of(view.dtype); }

  void* allocate(std::size_t size) {
    cuda::check(cudaMalloc(&owned_.emplace_back(), std::max<std::size_t>(size, 1)), "allocating");
    return owned_.back();
  }

  cudaStream_t stream_ = nullptr;
  std::vector<void*> owned_;
};

using GdnFunction = Parity (*)(const GdnInputs&, const GdnOutputs&, const GdnOptions&,
                               const Context&);

void check_gdn(GdnFunction rule, const GdnCase& c, const View& offsets = {}, Index chunk = 64,
               Profile profile = Profile::hf_5_17_hopper) {
  Gpu gpu;
  const GdnOptions options{.l2norm = true, .chunk_size = chunk, .profile = profile};
  const GdnOutputs outputs{gpu(c.out), gpu(c.final_state)};
  rule({gpu(c.q), gpu(c.k), gpu(c.v), gpu(c.g), gpu(c.beta), gpu(c.state), gpu(offsets)}, outputs,
       options, gpu.context(chunk == 64));
  GdnInputs inputs = c.inputs();
  inputs.cu_seqlens = offsets;
  rule(inputs, c.outputs(), options, {});
  Gpu::check_equals(outputs.out, c.out);
  Gpu::check_equals(outputs.final_state, c.final_state);
}

TEST_CASE("the GDN kernels") {
  constexpr std::array<std::array<Index, 2>, 6> head_sizes{
      {{128, 128}, {64, 64}, {96, 192}, {256, 256}, {7, 5}, {130, 33}}};
  for (std::size_t i = 0; i < head_sizes.size(); ++i) {
    const Index keys = head_sizes[i][0];
    const Index values = head_sizes[i][1];
    const DType dtype = float_dtypes[i % 3];
    CAPTURE(keys);
    check_gdn(chunk_gated_delta_rule, {{1, 150, 1, 2, 4, keys, values}, dtype});
    check_gdn(recurrent_gated_delta_rule, {{2, 3, 2, 1, 2, keys, values}, dtype});
  }
  check_gdn(chunk_gated_delta_rule, {{1, 70, 1, 2, 2, 128, 128}, DType::float32, 1e-44});
  check_gdn(chunk_gated_delta_rule, {{1, 40, 1, 2, 2, 64, 64}}, {}, 16);
  check_gdn(chunk_gated_delta_rule, {{1, 0, 1, 2, 2, 64, 64}});
  check_gdn(gated_delta_rule, {{1, 72, 4, 1, 2, 128, 128}}, Array::indices({0, 1, 1, 70, 72}));
}

/// Little scratch memory makes a window of every chunk or two.
void check_gdn_backward(const GdnCase& c, Index scratch_bytes, const View& offsets = {}) {
  Gpu gpu;
  const GradientArrays twin(c);
  const GdnOptions options{.l2norm = true};
  const GdnBackwardProblem problem{
      {{gpu(c.q), gpu(c.k), gpu(c.v), gpu(c.g), gpu(c.beta), gpu(c.state), gpu(offsets)},
       {gpu(c.out), gpu(c.final_state)},
       c.sizes,
       options.l2norm},
      twin.views(std::ref(gpu))};
  cuda::chunked_gdn_backward(problem, plan_for(options, problem, 64), gpu.context(), scratch_bytes);
  GdnInputs inputs = c.inputs();
  inputs.cu_seqlens = offsets;
  chunk_gated_delta_rule_backward(inputs, c.outputs(), twin.views(), options);
  const auto& [q, k, v, g, beta, state] = problem.gradients;
  const std::array found{q, k, v, g, beta, state};
  for (std::size_t i = 0; i < found.size(); ++i) Gpu::check_equals(found[i], twin.arrays[i]);
}

TEST_CASE("the kernels of GDN's gradients") {
  check_gdn_backward({{1, 270, 1, 1, 2, 128, 128}}, 2 << 20);
  check_gdn_backward({{2, 65, 2, 1, 1, 192, 33}, DType::float32}, 1);
  check_gdn_backward({{1, 140, 4, 2, 2, 7, 256}, DType::float16}, 4 << 20,
                     Array::indices({0, 1, 1, 135, 140}));
  check_gdn_backward({{1, 0, 1, 2, 2, 64, 64}}, 1);
}

TEST_CASE("each form of the scan, as an H100 picks them by the number of heads") {
  for (const Index heads : {20, 64, 104}) {
    CAPTURE(heads);
    check_gdn(chunk_gated_delta_rule, {{1, 70, 1, 1, heads, 96, 128}});
  }
  // One read panel, and several records for each block of `prepare`.
  check_gdn(chunk_gated_delta_rule, {{1, 260, 1, 1, 108, 32, 32}});
}

TEST_CASE("the kernels with FLA's bits") {
  constexpr Profile fla = Profile::fla_0_6_hopper;
  for (const Index size : {64, 128}) {
    CAPTURE(size);
    for (const Index heads : {2, 68}) {  // two kernels, and the fused one
      check_gdn(chunk_gated_delta_rule, {{1, 200, 1, 1, heads, size, size}}, {}, 64, fla);
    }
    check_gdn(recurrent_gated_delta_rule, {{2, 1, 2, 1, 2, size, size}}, {}, 64, fla);
    check_gdn(gated_delta_rule, {{1, 72, 4, 1, 2, size, size}}, Array::indices({0, 1, 1, 70, 72}),
              64, fla);
  }
}

TEST_CASE("the kernel for long recurrent sequences") {
  for (const Index keys : {64, 128, 130}) {
    CAPTURE(keys);
    check_gdn(recurrent_gated_delta_rule, {{1, 53, 1, 1, 2, keys, 33}});
  }
  check_gdn(recurrent_gated_delta_rule, {{1, 49, 3, 1, 2, 128, 64}},
            Array::indices({0, 16, 16, 49}));
}

TEST_CASE("the kernels for a lone head and its lone chunk") {
  // All of the 65,536 heads but the last row's are padding, and every row has the same inputs.
  constexpr Index rows = 2048;
  const GdnCase c{{1, 3, 1, 32, 32, 64, 64}};
  std::vector<Index> slots(rows, -1);
  slots.back() = 0;
  const Array indices = Array::indices(slots);
  const Array out(c.dtype, {rows, 3, 32, 64});
  const auto run = [&](auto&& place, const Context& context) {
    const auto in_each_row = [&](const View& row) {
      View view = place(row);
      view.shape[0] = rows;
      view.strides[0] = 0;
      return view;
    };
    const GdnOutputs outputs{place(out), place(c.state)};
    chunk_gated_delta_rule({in_each_row(c.q),
                            in_each_row(c.k),
                            in_each_row(c.v),
                            in_each_row(c.g),
                            in_each_row(c.beta),
                            outputs.final_state,
                            {},
                            place(indices)},
                           outputs, {.l2norm = true}, context);
    return outputs;
  };
  Gpu gpu;
  const GdnOutputs kernel = run(gpu, gpu.context());
  const GdnOutputs twin = run([](const View& view) { return view; }, {});
  Gpu::check_equals(kernel.out, twin.out);
  Gpu::check_equals(kernel.final_state, twin.final_state);
}

TEST_CASE("speculative decoding in a server's pool") {
  for (const Index keys : {128, 64}) {
    const GdnCase c{{2, 2, 2, 1, 2, keys, 128}};
    const Array pool = Array::random(DType::bfloat16, {5, 2, 128, keys}, {7});
    const Array slots = Array::of<Index>(DType::int64, {2, 2}, {4, 1, 0, 3});
    const Array accepted = Array::indices({1, 2});
    const PoolFormat format{StateLayout::vk, DType::bfloat16, 0};
    Gpu gpu;
    const GdnOutputs outputs{gpu(c.out), gpu(pool)};
    recurrent_gated_delta_rule({gpu(c.q),
                                gpu(c.k),
                                gpu(c.v),
                                gpu(c.g),
                                gpu(c.beta),
                                outputs.final_state,
                                {},
                                gpu(slots),
                                gpu(accepted),
                                format},
                               outputs, {.l2norm = true}, gpu.context());
    recurrent_gated_delta_rule({c.q, c.k, c.v, c.g, c.beta, pool, {}, slots, accepted, format},
                               {c.out, pool}, {.l2norm = true});
    Gpu::check_equals(outputs.out, c.out);
    Gpu::check_equals(outputs.final_state, pool);
  }
}

TEST_CASE("the decode step's kernel") {
  PoolFormat pool;
  Index heads = 0;  // 5 for each key head are too many to be split
  SUBCASE("split, in FP32 of [K, V]") { heads = 6; }
  SUBCASE("whole, in FP32 of [K, V]") { heads = 10; }
  SUBCASE("split, in BF16 of [V, K], with padding") {
    heads = 2;
    pool = {StateLayout::vk, DType::bfloat16, 0};
  }
  SUBCASE("whole, in FP16 of [V, K]") {
    heads = 10;
    pool = {StateLayout::vk, DType::float16};
  }
  constexpr DType dtype = DType::bfloat16;
  const Index channels = (2 * 2 + heads) * 128;
  const std::array arrays{Array::random(dtype, {2, channels}, {1}),
                          Array::random(dtype, {2, heads}, {2}),
                          Array::random(dtype, {2, heads}, {3}),
                          Array::random(dtype, {2, heads, 128}, {4}),
                          Array::random(dtype, {2, channels, 4}, {5}),
                          Array::random(pool.dtype, {2, heads, 128, 128}, {6}),
                          Array::random(dtype, {channels, 4}, {7}),
                          Array::random(dtype, {heads}, {8}),
                          Array::random(dtype, {heads}, {9}),
                          Array::random(dtype, {128}, {10})};
  const Array y(dtype, {2, heads, 128});
  Gpu gpu;
  const Array slots = Array::indices({1, 0});
  const auto kernel = std::apply(
      [&](const auto&... x) { return StepInputs{gpu(x)..., {}, gpu(slots), pool}; }, arrays);
  const auto twin =
      std::apply([&](const auto&... x) { return StepInputs{x..., {}, slots, pool}; }, arrays);
  const View out = gpu(y);
  gdn_decode_step(kernel, out, {}, gpu.context());
  gdn_decode_step(twin, y);
  Gpu::check_equals(out, y);
  Gpu::check_equals(kernel.conv_state, twin.conv_state);
  Gpu::check_equals(kernel.state, twin.state);
}

TEST_CASE("the RoPE kernel") {
  for (const DType dtype : float_dtypes) {
    for (const Index size : {64, 37}) {
      for (int kind = 0; kind < 9; ++kind) {
        const RopeRecipe recipe{static_cast<Pairing>(kind % 3), static_cast<Rounding>(kind % 8),
                                static_cast<TableLayout>(kind / 3), static_cast<Slice>(kind % 2)};
        const RopeCase c{.size = size, .dtype = dtype};
        for (const auto pass : {rope, rope_backward}) {
          Gpu gpu;
          const RopeOutputs outputs{gpu(c.q_out), gpu(c.k_out)};
          pass({gpu(c.q), gpu(c.k), gpu(c.cos), gpu(c.sin)}, outputs, recipe, gpu.context());
          pass(c.inputs(), c.outputs(), recipe, {});
          Gpu::check_equals(outputs.q, c.q_out);
          Gpu::check_equals(outputs.k, c.k_out);
        }
      }
    }
  }
}

TEST_CASE("the inverse kernels") {
  for (const Index n : {1, 13, 32, 44, 64, 101, 128}) {
    for (const auto method :
         {InverseMethod::substitution, InverseMethod::doubling, InverseMethod::torch}) {
      for (const Index count : {2, 9}) {
        CAPTURE(n);
        const DType dtype = count == 2 ? DType::bfloat16 : DType::float32;
        const Array l = Array::random(dtype, {count, n, n}, {.scale = 0.2});
        const Array inverse(dtype, {count, n, n});
        Gpu gpu;
        const View out = gpu(inverse);
        tri_inverse(gpu(l), out, method, gpu.context());
        tri_inverse(l, inverse, method);
        Gpu::check_equals(out, inverse);
      }
    }
  }
}

TEST_CASE("the convolution kernel for adjacent channels") {
  const auto transposed = [](View view) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
    return view;
  };
  for (const DType dtype : float_dtypes) {
    const Array x = Array::random(dtype, {2, 77, 12}, {1});
    const Array weight = Array::random(dtype, {12, 4}, {2});
    const Array bias = Array::random(dtype, {12}, {3});
    const Array y(dtype, {2, 77, 12});
    Gpu gpu;
    const View out = gpu(y);
    causal_conv1d({transposed(gpu(x)), gpu(weight), gpu(bias)}, {transposed(out)}, gpu.context());
    causal_conv1d({transposed(x), weight, bias}, {transposed(y)});
    Gpu::check_equals(out, y);
  }
}

TEST_CASE("the gates' kernel") {
  const Array a = Array::random(DType::bfloat16, {2, 9, 3, 5}, {.seed = 1, .scale = 10});
  const Array b = Array::random(DType::bfloat16, {2, 9, 3}, {2});
  const Array a_log = Array::random(DType::float32, {3}, {3});
  const Array dt_bias = Array::random(DType::float32, {15}, {4});
  const Array g(DType::float32, {2, 9, 3, 5});
  const Array beta(DType::bfloat16, {2, 9, 3});
  Gpu gpu;
  const GateOutputs outputs{gpu(g), gpu(beta)};
  gdn_gates({gpu(a), gpu(b), gpu(a_log), gpu(dt_bias)}, outputs, {}, gpu.context());
  gdn_gates({a, b, a_log, dt_bias}, {g, beta});
  Gpu::check_equals(outputs.g, g);
  Gpu::check_equals(outputs.beta, beta);
}

TEST_CASE("the norms' kernels, and RoPE from positions") {
  for (const Index size : {128, 256, 37}) {
    CAPTURE(size);
    const RopeCase c{.size = size};
    const Array weight = Array::random(c.dtype, {size}, {5});
    const Array positions = Array::of<Index>(DType::int64, {1, 5}, {0, 7, 300, 5000, 90000});
    Gpu gpu;
    const RopeInputs inputs{gpu(c.q), gpu(c.k), gpu(c.cos), gpu(c.sin)};
    const RopeOutputs outputs{gpu(c.q_out), gpu(c.k_out)};
    gated_rms_norm({inputs.q, inputs.q, gpu(weight)}, outputs.q, {}, gpu.context());
    gated_rms_norm({c.q, c.q, weight}, c.q_out);
    Gpu::check_equals(outputs.q, c.q_out);

    norm_rope({inputs, gpu(weight), gpu(weight)}, outputs, {}, gpu.context());
    norm_rope({c.inputs(), weight, weight}, c.outputs());
    Gpu::check_equals(outputs.q, c.q_out);
    Gpu::check_equals(outputs.k, c.k_out);

    rope_positions({.width = 16}, {inputs.q, inputs.k, {gpu(positions)}}, outputs, {},
                   gpu.context());
    rope_positions({.width = 16}, {c.q, c.k, {positions}}, c.outputs());
    Gpu::check_equals(outputs.q, c.q_out);
    Gpu::check_equals(outputs.k, c.k_out);
  }
}

TEST_CASE("the convolution kernel on packed sequences in a pool") {
  const Array x = Array::random(DType::bfloat16, {1, 9, 40}, {1});
  const Array weight = Array::random(DType::bfloat16, {9, 4}, {2});
  const Array pool = Array::random(DType::bfloat16, {3, 9, 4}, {3});
  const Array offsets = Array::indices({0, 2, 2, 30, 40});
  const Array slots = Array::indices({2, 0, -1, 1});
  const Array y(DType::bfloat16, {1, 9, 40});
  Gpu gpu;
  const ConvOutputs outputs{gpu(y), gpu(pool)};
  causal_conv1d({gpu(x), gpu(weight), {}, outputs.state, true, gpu(offsets), gpu(slots)}, outputs,
                gpu.context());
  causal_conv1d({x, weight, {}, pool, true, offsets, slots}, {y, pool});
  Gpu::check_equals(outputs.out, y);
  Gpu::check_equals(outputs.state, pool);
}

TEST_CASE("the convolution kernel") {
  for (const Index tokens : {1, 35}) {
    const Array x = Array::random(DType::bfloat16, {2, 9, tokens}, {1});
    const Array weight = Array::random(DType::bfloat16, {9, 4}, {2});
    const Array state = Array::random(DType::bfloat16, {2, 9, 4}, {3});
    const Array y(DType::bfloat16, {2, 9, tokens});
    Gpu gpu;
    const ConvOutputs outputs{gpu(y), gpu(state)};
    causal_conv1d({gpu(x), gpu(weight), {}, outputs.state}, outputs, gpu.context());
    causal_conv1d({x, weight, {}, state}, {y, state});
    Gpu::check_equals(outputs.out, y);
    Gpu::check_equals(outputs.state, state);
  }
}

}  // namespace
}  // namespace lastbit::test
