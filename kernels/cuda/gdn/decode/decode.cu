// The recurrent rule for a few tokens. A step reads and writes the state once and does little else.
// So with a large batch the aim is a copy's speed, and with a small one it is to wait for memory
// only once: all the loads are under way before any of them is used.
#include "kernels/arith/exp.hpp"
#include "kernels/cuda/gdn/decode/state_tile.cuh"

namespace lastbit::cuda {
namespace {

constexpr int narrow_cols = 32;
constexpr int wide_cols = 64;

/// Warps 0, 1 and 2 bring a token's q, k and g to shared memory. The threads that finish a column,
/// which lie in later warps, keep its v and beta.
template <int capacity, bool full>
class TokenLoader {
 public:
  __device__ TokenLoader(const RecurrentParams& params, const BlockWork& work, int value_col)
      : params_(params), work_(work), value_col_(value_col) {}

  /// Starts the loads of token t.
  __device__ __forceinline__ void fetch(Index t) {
    bits_ = {};
    if (warp_ <= g_warp) {
      const CompactView& view = params_.along_k[warp_];
      const unsigned key_head = params_.heads_per_key.quotient(work_.head);
      const char* row = work_.token(view, t, warp_ == g_warp ? work_.head : key_head);
#pragma unroll
      for (int i = 0; i < Row::each; ++i) {
        if (!full && Row::index(i) >= params_.key_size) continue;
        bits_[i] = view.load_bits(row + Row::index(i) * view.strides[3]);
      }
    } else if (value_col_ >= 0) {
      const CompactView& v = params_.v;
      bits_[0] = v.load_bits(work_.token(v, t, work_.head) + value_col_ * v.strides[3]);
      bits_[1] = params_.beta.load_bits(work_.token(params_.beta, t, work_.head));
    }
  }

  __device__ __forceinline__ void share(StepShared<capacity>& shared) const {
    if (warp_ > g_warp) return;
    float* to = (warp_ == q_warp ? shared.q : warp_ == g_warp ? shared.decay : shared.k).data();
    std::array<typename Row::Values, 1> rows;
    auto& row = rows[0];
#pragma unroll
    for (int i = 0; i < Row::each; ++i) row[i] = widen_bits(params_.along_k[warp_].dtype, bits_[i]);
    if (warp_ == g_warp) {
#pragma unroll
      for (float& x : row) x = arith::cuda_exp(x);
    } else {
      normalise<capacity, full>(params_, work_.sequence.length, params_.channel_gates, to, rows);
#pragma unroll
      for (float& x : row) x = arith::mul_rn(x, warp_ == q_warp ? params_.scale : 1.0F);
    }
#pragma unroll
    for (int i = 0; i < Row::each; i += 4) {
      store_floats(to + Row::index(i), Floats<4>{row[i], row[i + 1], row[i + 2], row[i + 3]});
    }
  }

  [[nodiscard]] __device__ float v() const { return widen_bits(params_.v.dtype, bits_[0]); }
  [[nodiscard]] __device__ float beta() const { return widen_bits(params_.beta.dtype, bits_[1]); }

 private:
  using Row = WarpRow<capacity>;
  static constexpr int q_warp = 0;
  static constexpr int g_warp = 2;
  static_assert((g_warp + 1) * warp_size <= (threads_per_column - 1) * narrow_cols);

  const RecurrentParams& params_;
  const BlockWork& work_;
  int value_col_;  ///< negative if the thread has none
  int warp_ = uniform_warp_index();
  std::array<std::uint32_t, Row::each> bits_{};
};

/// As many blocks as a multiprocessor has the registers for.
constexpr int blocks_together(int capacity, bool full) {
  if (capacity > 128) return 2;
  return full ? 4 : 3;
}

/// With `speculative` it stores the state after each token.
template <int capacity, VectorAxis axis, bool full, bool speculative>
__global__ void __launch_bounds__(threads_per_column* wide_cols, blocks_together(capacity, full))
    decode_kernel(const __grid_constant__ RecurrentParams params) {
  using State = StateTile<capacity, axis, full>;
  __shared__ StepShared<capacity> shared;
  BlockWork work;
  work.locate<speculative>(params, State::cols());
  if (work.skip(params, State::cols())) return;
  const int col = static_cast<int>(work.first_col) + State::finished_col();
  const bool has_col = State::finished_col() >= 0 && col < params.value_size;
  const Index length = work.sequence.length;

  TokenLoader<capacity, full> token(params, work, has_col ? col : -1);
  State state(params, shared, work.first_col);
  if (length > 0) token.fetch(0);
  state.load(work.slot, work.head);
#pragma unroll 1
  for (Index t = 0; t < length; ++t) {
    token.share(shared);
    state.update(token.v(), token.beta());
    const float out = state.output();
    if constexpr (speculative) {
      if (const Index slot = params.problem.slot_after(work.n, t); slot >= 0) {
        state.store(slot, work.head);
      }
      state.round_as_stored();
    }
    if (t + 1 < length) token.fetch(t + 1);
    const CompactView& view = params.out;
    if (has_col) view.store(work.token(view, t, work.head) + col * view.strides[3], out);
  }
  if constexpr (!speculative) state.store(work.slot, work.head);
}

/// The usual decode step: one token for each sequence, and a `full` tile with K = 128. It is so
/// short that the loop above shows in its time. The state leaves before the output is summed.
template <VectorAxis axis>
__global__ void __launch_bounds__(threads_per_column* wide_cols, blocks_together(128, true))
    one_token_kernel(const __grid_constant__ RecurrentParams params) {
  using State = StateTile<128, axis, true>;
  __shared__ StepShared<128> shared;
  BlockWork work;
  work.locate(params, State::cols());
  if (work.skip(params, State::cols())) return;
  const int col = static_cast<int>(work.first_col) + State::finished_col();
  const bool has_col = State::finished_col() >= 0;

  TokenLoader<128, true> token(params, work, has_col ? col : -1);
  State state(params, shared, work.first_col);
  token.fetch(0);
  state.load(work.slot, work.head);
  token.share(shared);
  state.update(token.v(), token.beta());
  state.store(work.slot, work.head);
  const float out = state.output();
  if (has_col) params.out.store(params.out.at(work.n, 0, work.head, col), out);
}

template <int capacity, bool full = false>
auto* decode_kernel_for(VectorAxis axis, bool speculative) {
  using enum VectorAxis;
  if (speculative)
    return axis == v ? decode_kernel<capacity, v, full, true>
                     : decode_kernel<capacity, k, full, true>;
  return axis == v ? decode_kernel<capacity, v, full, false>
                   : decode_kernel<capacity, k, full, false>;
}

}  // namespace

void launch_decode(const Launcher& launcher, RecurrentParams params) {
  const GdnSizes& sizes = params.problem.sizes;
  const Index states = sizes.sequences * sizes.value_heads;
  // Narrow tiles spread a small batch better, and wide ones suit DRAM better.
  const bool small = states * ceil_div(sizes.value_size, wide_cols) <=
                     4 * multiprocessor_count(params.problem.in.q.device);
  const int cols = small ? narrow_cols : wide_cols;
  params.blocks_per_head = Divisor(ceil_div(sizes.value_size, cols));
  const VectorAxis axis = choose_vector_axis(params);
  const bool full = sizes.key_size == 128 && sizes.value_size % cols == 0 &&
                    params.initial_grouped && params.final_grouped;
  auto* kernel = decode_kernel_for<max_head_size>(axis, params.stores_each_token);
  if (sizes.key_size <= 128) kernel = decode_kernel_for<128>(axis, params.stores_each_token);
  if (full) kernel = decode_kernel_for<128, true>(axis, params.stores_each_token);
  if (full && sizes.tokens == 1 && !params.problem.in.cu_seqlens.given() &&
      !params.stores_each_token) {
    kernel =
        axis == VectorAxis::v ? one_token_kernel<VectorAxis::v> : one_token_kernel<VectorAxis::k>;
  }
  launcher.launch(kernel, states * params.blocks_per_head.value, threads_per_column * cols, 0,
                  params);
}

}  // namespace lastbit::cuda
