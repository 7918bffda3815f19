// A GDN layer's decode step as one kernel. A block takes one value head of one row:
//
//     1. Its lower 128 threads convolve q, and make the decays and the norm's gate. Its upper 128
//        convolve k and v, and make beta.
//     2. It runs the rule on the state's two tiles of 64 columns, one after the other.
//     3. Its lower threads take the gated norm.
//
// The state is loaded only after step 1. A warp has few scoreboards, so ptxas gives all these loads
// the same one, and a thread that waited for x would wait for the state too.
//
// A multiprocessor takes over a microsecond to read a head and as long to write it. So in a batch
// too small to fill the GPU, a head is *split*: two blocks take a tile each, and the second sends
// its outputs to the first for the norm.
//
// The blocks of a key head all read the same q and k from the convolution's state. They form a
// cluster, whose first block updates that state once all have read it.
#include "kernels/cuda/step/step.hpp"

#include "kernels/cuda/common/cluster.cuh"
#include "kernels/cuda/common/device.hpp"
#include "kernels/cuda/gdn/decode/state_tile.cuh"
#include "kernels/cuda/step/operands.cuh"

namespace lastbit::cuda {
namespace {

using arith::mul_rn;
using namespace step;

constexpr int tile_cols = head_size / 2;
constexpr int block_threads = threads_per_column * tile_cols;
constexpr int largest_cluster = 8;
static_assert(block_threads == 2 * head_size && tile_cols <= max_tile_cols);

/// What waits here takes no registers from the rule.
struct HeadShared {
  StepShared<head_size> rule;
  Floats<head_size> v;
  Floats<head_size> out;   ///< the rule's
  Floats<head_size> gate;  ///< the norm's, after its activation
  Floats<head_size> norm_weight;
  float beta;
  Mailbox from_second_block;
};

__device__ bool is_split(const StepParams& params) { return params.rule.blocks_per_head.value > 1; }

/// For the lower threads.
__device__ __forceinline__ void share_gates(const StepParams& params, const BlockWork& work,
                                            HeadShared& shared) {
  const unsigned i = threadIdx.x;
  const Decay decay(params, work, i);
  const Element z(params.z, work.n, work.head, i);
  const Element weight(params.norm_weight, i);
  shared.rule.decay[i] = decay.value();
  shared.gate[i] = arith::apply_gate(1, z.value(), params.activation);
  shared.norm_weight[i] = weight.value();
}

/// For the upper threads, of which one has each of the block's columns.
__device__ __forceinline__ void share_values(const StepParams& params, const BlockWork& work,
                                             HeadShared& shared) {
  const unsigned i = threadIdx.x - head_size;
  if (is_split(params) && i >= tile_cols) return;
  const unsigned col = work.first_col + i;
  const CompactView& view = params.rule.beta;
  const Channel v(params, work, (2 * params.key_heads + work.head) * head_size + col);
  const Element b(view, work.n, 0, work.head);
  shared.v[col] = v.value();
  v.store_state();
  if (i == 0) shared.beta = arith::beta_gate(b.value(), view.dtype, params.beta_factor);
}

/// Applies l2norm and then a factor to q or k, with one warp.
__device__ __forceinline__ void normalise_row(const RecurrentParams& rule, Floats<head_size>& row,
                                              float factor) {
  float* entries = &row[4 * lane_index()];
  std::array<Floats<4>, 1> rows{load_floats<4>(entries)};
  normalise<head_size, true>(rule, 1, rule.channel_gates, nullptr, rows);
#pragma unroll
  for (float& x : rows[0]) x = mul_rn(x, factor);
  store_floats(entries, rows[0]);
}

/// Sends for a 16-bit state, a cache line to a thread, into the L2 cache. Without this the blocks
/// have too few bytes in flight. An FP32 state gains nothing by it.
template <VectorAxis axis>
__device__ __forceinline__ void prefetch_state(const CompactView& pool, const BlockWork& work) {
  if (pool.dtype == DType::float32) return;
  const Index step = pool.strides[axis == VectorAxis::v ? 2 : 3];
  const char* line = pool.at(work.slot, work.head) + threadIdx.x / 2 * step + threadIdx.x % 2 * 128;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

/// Steps 1 and 2. They leave the rule's output in the shared memory of the head's first block.
template <VectorAxis axis>
__device__ __forceinline__ void run_rule(const StepParams& params, const BlockWork& work,
                                         HeadShared& shared, int warp) {
  using State = StateTile<head_size, axis, true>;
  const RecurrentParams& rule = params.rule;
  const bool lower = warp < head_size / warp_size;
  const bool first_block = work.first_col == 0;
  const bool receives = is_split(params) && first_block;
  const unsigned i = threadIdx.x % head_size;
  const unsigned head_in_x =
      (lower ? 0 : params.key_heads) + rule.heads_per_key.quotient(work.head);

  const Channel q_or_k(params, work, head_in_x * head_size + i);
  prefetch_state<axis>(rule.initial_state, work);
  if (receives && threadIdx.x == 0) shared.from_second_block.init();
  if (lower) {
    share_gates(params, work, shared);
  } else {
    share_values(params, work, shared);
  }
  (lower ? shared.rule.q : shared.rule.k)[i] = q_or_k.value();
  State state(rule, shared.rule, work.first_col);
  state.load(work.slot, work.head);
  __syncthreads();
  arrive_at_cluster();
  if (warp < 2) {
    normalise_row(rule, warp == 0 ? shared.rule.q : shared.rule.k, warp == 0 ? rule.scale : 1);
  }
  wait_for_cluster();
  if (receives && threadIdx.x == 0) shared.from_second_block.expect(tile_cols);
  if (first_block && rule.heads_per_key.remainder(work.head) == 0) q_or_k.store_state();

  const auto run_tile = [&](unsigned first_col) {
    const unsigned col = first_col + threadIdx.x % tile_cols;
    state.update(shared.v[col], shared.beta);
    state.store(work.slot, work.head);
    const float out = state.output();
    if (State::finished_col() < 0) return;
    if (!first_block) return shared.from_second_block.send_back(&shared.out[col], out);
    shared.out[col] = out;
  };
  run_tile(work.first_col);
  if (!is_split(params)) {
    state.move_to(tile_cols);
    state.load(work.slot, work.head);
    run_tile(tile_cols);
  }
  if (receives && lower) shared.from_second_block.wait();
}

/// Step 3.
__device__ __forceinline__ void store_norm(const StepParams& params, const BlockWork& work,
                                           const HeadShared& shared) {
  const CompactView& out = params.rule.out;
  const unsigned i = threadIdx.x;
  arith::with_float_type(out.dtype, [&]<class T>(T) {
    using arith::round_to;
    Floats<4> squares = load_floats<4>(&shared.out[4 * lane_index()]);
#pragma unroll
    for (float& x : squares) x = mul_rn(round_to<T>(x), round_to<T>(x));
    const float factor = params.norm.factor(warp_sum_of_128(squares));
    const float y =
        params.norm.weighted<T>(round_to<T>(shared.out[i]), factor, shared.norm_weight[i]);
    *reinterpret_cast<T*>(out.at(work.n, 0, work.head, i)) =
        arith::narrow<T>(mul_rn(y, shared.gate[i]));
  });
}

/// Along K a thread needs more registers, since its entries have four times as many rows.
template <VectorAxis axis>
__global__ void __launch_bounds__(block_threads, axis == VectorAxis::v ? 4 : 3)
    step_kernel(const __grid_constant__ StepParams params) {
  __builtin_assume(blockDim.x == block_threads);
  __shared__ HeadShared shared;
  const RecurrentParams& rule = params.rule;
  const int warp = uniform_warp_index();
  const bool lower = warp < head_size / warp_size;
  BlockWork work;
  work.locate(rule, tile_cols);
  if (rule.plain || is_in_pool(rule.problem, work.slot)) {
    run_rule<axis>(params, work, shared, warp);
  } else if (lower) {
    share_gates(params, work, shared);
    shared.out[threadIdx.x] = missing_output(work.slot);
  }
  if (work.first_col != 0) return;
  __syncthreads();
  if (lower) store_norm(params, work, shared);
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
  const Index group = sizes.value_heads / sizes.key_heads;
  const bool one_dtype = in.conv_weight.dtype == in.x.dtype && in.conv_state.dtype == in.x.dtype;
  if (sizes.key_size != head_size || sizes.value_size != head_size || group > largest_cluster ||
      in.conv_weight.shape[1] != taps || in.conv_state.shape[2] > taps ||
      in.conv_state.shape[2] < taps - 1 || !one_dtype || !is_hopper(in.x.device)) {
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
                    .beta_factor = static_cast<float>(problem.gates.beta_factor),
                    .softplus = problem.gates.softplus,
                    .activation = problem.activation,
                    .norm = problem.norm,
                    .rule = recurrent_params(problem.rule, problem.plan)};
  const VectorAxis axis = choose_vector_axis(params.rule);
  if (!params.rule.initial_grouped) return false;
  const Index heads = sizes.sequences * sizes.value_heads;
  const bool split = 2 * group <= largest_cluster && 2 * heads <= multiprocessor_count(in.x.device);
  const int blocks_per_head = split ? 2 : 1;
  params.rule.blocks_per_head = Divisor(blocks_per_head);
  Launcher(in.x.device, context)
      .launch(axis == VectorAxis::v ? step_kernel<VectorAxis::v> : step_kernel<VectorAxis::k>,
              heads * blocks_per_head, block_threads, 0, params,
              {.cluster = static_cast<int>(group) * blocks_per_head});
  return true;
}

void with_scratch(int device, const Context& context, std::size_t bytes,
                  const std::function<void(void*)>& use) {
  Launcher launcher(device, context);
  use(launcher.scratch(bytes));
}

}  // namespace lastbit::cuda
