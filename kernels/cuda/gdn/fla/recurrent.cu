// FLA's recurrent rule, whose result kernels/cpu/gdn/fla/recurrent.cpp defines. A warp keeps 16
// columns of the state in registers and needs no other warp. A thread holds the rows of one chain,
// so a column's sum is that chain and a butterfly.
#include "kernels/cuda/common/compact.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/gdn/fla/fla.hpp"
#include "kernels/cuda/gdn/sequences.cuh"

namespace lastbit::cuda::fla {
namespace {

using arith::add_rn;
using arith::mul_rn;

constexpr int warp_cols = 16;
constexpr int block_warps = 2;

struct RecurrentParams {
  Index tokens;
  Divisor heads;
  Divisor heads_per_key;
  float scale;
  bool l2norm;
  bool states_grouped;  ///< whether a thread's columns of a state move at once
  bool indexed;         ///< whether there are offsets or slots to look up in `problem`
  CompactView initial_state, q, k, v, g, beta, out, final_state;
  GdnProblem problem;
};

template <class T>
__device__ __forceinline__ T& element(void* address) {
  return *static_cast<T*>(address);
}

template <class T, int size, int chains>
class RecurrentWarp {
 public:
  static constexpr int rows = size / chains;
  /// q or k, by chains. The padding spreads them over the banks.
  using Weights = std::array<Floats<rows + 4>, chains>;

  __device__ RecurrentWarp(const RecurrentParams& params, unsigned head, int first_col)
      : params_(params), head_(head), col_(first_col + lane_ % threads_across * cols) {}

  __device__ __forceinline__ void run(const Sequence& sequence, Index slot, Weights& q,
                                      Weights& k) {
    Token next{};
    if (sequence.length > 0) next = load(sequence.row, sequence.start);
    load_state(slot);
    const Index end = sequence.start + sequence.length;
#pragma unroll 1
    for (Index t = sequence.start; t < end; ++t) {
      const Token token = next;
      if (t + 1 < end) next = load(sequence.row, t + 1);
      __syncwarp();
      share(token.k, 1, k);
      share(token.q, params_.scale, q);
      __syncwarp();
      const Floats<cols> out = step(token, q, k);
      if (chain_ != 0) continue;
      unrolled<cols>([&](int j) {
        element<T>(params_.out.at(sequence.row, t, head_, col_ + j)) = arith::narrow<T>(out[j]);
      });
    }
    store_state(slot);
  }

 private:
  static constexpr int threads_across = warp_size / chains;
  static constexpr int cols = warp_cols / threads_across;
  static constexpr int run_length = size / warp_size;

  struct Token {
    std::array<T, run_length> q;
    std::array<T, run_length> k;
    std::array<T, cols> v;
    std::uint32_t g;  // as stored: nothing waits for a load until its token is due
    std::uint32_t beta;
  };

  [[nodiscard]] __device__ __forceinline__ Token load(unsigned row, Index t) const {
    const unsigned key_head = params_.heads_per_key.quotient(head_);
    Token token;
    unrolled<run_length>([&](int i) {
      token.k[i] = element<T>(params_.k.at(row, t, key_head, lane_ * run_length + i));
      token.q[i] = element<T>(params_.q.at(row, t, key_head, lane_ * run_length + i));
    });
    unrolled<cols>([&](int j) { token.v[j] = element<T>(params_.v.at(row, t, head_, col_ + j)); });
    token.g = params_.g.load_bits(params_.g.at(row, t, head_));
    token.beta = params_.beta.load_bits(params_.beta.at(row, t, head_));
    return token;
  }

  /// Normalises and scales the warp's row of q or k, and hands it to the threads that need it.
  __device__ __forceinline__ void share(const std::array<T, run_length>& x, float scale,
                                        Weights& to) const {
    const auto own = [&](int i) { return arith::widen(x[i]); };
    const float sum = warp_fold(arith::fla::chain(run_length, own, own));
    const float factor = params_.l2norm ? arith::fla::norm_factor(sum) : 1.0F;
    unrolled<run_length>([&](int i) {
      const int row = lane_ * run_length + i;
      to[row % chains][row / chains] = mul_rn(mul_rn(own(i), factor), scale);
    });
  }

  [[nodiscard]] __device__ __forceinline__ Floats<rows> own_weights(const Weights& shared) const {
    return load_floats<rows>(shared[chain_].data());
  }

  /// S^T weights, in this thread's columns.
  [[nodiscard]] __device__ __forceinline__ Floats<cols> read(const Floats<rows>& weights) const {
    Floats<cols> sums;
    unrolled<cols>([&](int j) {
      sums[j] = arith::fla::chain(
          rows, [&](int i) { return weights[i]; }, [&](int i) { return state_[i][j]; });
    });
#pragma unroll
    for (int half = warp_size / 2; half >= threads_across; half /= 2) {
      unrolled<cols>(
          [&](int j) { sums[j] = add_rn(sums[j], __shfl_xor_sync(all_lanes, sums[j], half)); });
    }
    return sums;
  }

  __device__ __forceinline__ Floats<cols> step(const Token& token, const Weights& q,
                                               const Weights& k) {
    const float decay = arith::fla::token_decay(widen_bits(params_.g.dtype, token.g));
    const float beta = widen_bits(params_.beta.dtype, token.beta);
    for_state([&](int i, int j) { state_[i][j] = mul_rn(state_[i][j], decay); });
    const Floats<rows> key = own_weights(k);
    Floats<cols> delta = read(key);
    unrolled<cols>(
        [&](int j) { delta[j] = mul_rn(arith::sub_rn(arith::widen(token.v[j]), delta[j]), beta); });
    for_state([&](int i, int j) { state_[i][j] = arith::fma_rn(key[i], delta[j], state_[i][j]); });
    return read(own_weights(q));
  }

  template <class Visit>
  __device__ __forceinline__ static void for_state(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < rows * cols; ++i) visit(i / cols, i % cols);
  }

  __device__ __forceinline__ void load_state(Index slot) {
    const CompactView& view = params_.initial_state;
    if (view.data == nullptr) return;
    char* first = view.at(slot, head_, chain_, col_);
    const Index step = chains * view.strides[2];
    if (params_.states_grouped) {
#pragma unroll
      for (int i = 0; i < rows; ++i)
        state_[i] = load_floats<cols>(&element<float>(first + i * step));
    } else {
      for_state([&](int i, int j) {
        state_[i][j] = element<float>(first + i * step + j * view.strides[3]);
      });
    }
    for_state([&](int i, int j) { state_[i][j] = add_rn(state_[i][j], 0); });
  }

  __device__ __forceinline__ void store_state(Index slot) const {
    const CompactView& view = params_.final_state;
    if (view.data == nullptr) return;
    char* first = view.at(slot, head_, chain_, col_);
    const Index step = chains * view.strides[2];
    if (params_.states_grouped) {
#pragma unroll
      for (int i = 0; i < rows; ++i) store_floats(&element<float>(first + i * step), state_[i]);
    } else {
      for_state([&](int i, int j) {
        element<float>(first + i * step + j * view.strides[3]) = state_[i][j];
      });
    }
  }

  const RecurrentParams& params_;
  int lane_ = lane_index();
  int chain_ = lane_ / threads_across;
  unsigned head_;
  int col_;
  Tile<rows, cols> state_{};
};

template <class T, int size, int chains>
__global__ void __launch_bounds__(block_warps* warp_size, chains == 8 ? 8 : 4)
    recurrent_kernel(const __grid_constant__ RecurrentParams params) {
  using Warp = RecurrentWarp<T, size, chains>;
  constexpr int block_cols = block_warps * warp_cols;
  constexpr unsigned blocks_across = size / block_cols;
  alignas(16) __shared__ std::array<std::array<typename Warp::Weights, 2>, block_warps> weights;

  const auto first_col = static_cast<int>(blockIdx.x % blocks_across * block_cols);
  const unsigned head = params.heads.remainder(blockIdx.x / blocks_across);
  const unsigned n = params.heads.quotient(blockIdx.x / blocks_across);
  Sequence sequence{n, 0, params.tokens};
  Index slot = n;
  if (params.indexed) {
    const GdnProblem& problem = params.problem;
    sequence = problem.sequence(n);
    slot = problem.slot(n);
    if (!problem.takes(sequence.length)) return;
    if (!has_slot(problem, n)) return fill_missing_output(problem, n, head, first_col, block_cols);
  }
  const int warp = warp_index();
  Warp(params, head, first_col + warp * warp_cols)
      .run(sequence, slot, weights[warp][0], weights[warp][1]);
}

template <class T>
auto kernel_for(Index size, int chains) {
  if (size == 64) return chains == 8 ? recurrent_kernel<T, 64, 8> : recurrent_kernel<T, 64, 2>;
  return chains == 8 ? recurrent_kernel<T, 128, 8> : recurrent_kernel<T, 128, 2>;
}

}  // namespace

void recurrent_gdn(const GdnProblem& problem, const arith::fla::Plan& plan,
                   const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  if (sizes.value_heads == 0) return;
  const GdnInputs& in = problem.in;
  const GdnOutputs& out = problem.out;
  RecurrentParams params{
      .tokens = sizes.tokens,
      .heads = Divisor(sizes.value_heads),
      .heads_per_key = Divisor(sizes.value_heads / sizes.key_heads),
      .scale = plan.scale,
      .l2norm = problem.l2norm,
      .states_grouped = moves_in_groups(in.initial_state, 4) && moves_in_groups(out.final_state, 4),
      .indexed = in.cu_seqlens.given() || in.state_indices.given(),
      .initial_state = CompactView::of(in.initial_state),
      .q = CompactView::of(in.q),
      .k = CompactView::of(in.k),
      .v = CompactView::of(in.v),
      .g = CompactView::of(in.g),
      .beta = CompactView::of(in.beta),
      .out = CompactView::of(out.out),
      .final_state = CompactView::of(out.final_state),
      .problem = problem};
  Launcher launcher(in.q.device, context);
  if (const std::size_t bytes = packing_bytes(problem); bytes > 0) {
    check_packing(launcher, params.problem, arith::fla::chunk, launcher.scratch(bytes));
  }
  auto* kernel = in.q.dtype == DType::float16
                     ? kernel_for<arith::Float16>(sizes.key_size, plan.chains)
                     : kernel_for<arith::BFloat16>(sizes.key_size, plan.chains);
  const Index warps = sizes.sequences * sizes.value_heads * sizes.value_size / warp_cols;
  launcher.launch(kernel, warps / block_warps, block_warps * warp_size, 0, params);
}

}  // namespace lastbit::cuda::fla
