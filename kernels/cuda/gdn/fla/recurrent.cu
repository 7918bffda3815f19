// FLA's recurrent rule, whose result kernels/cpu/gdn/fla/recurrent.cpp defines. A warp keeps 16
// columns of the state in registers and needs no other warp. A thread holds the rows of one chain,
// so a column's sum is that chain and a butterfly.
#include "kernels/cuda/gdn/fla/chunked.cuh"

namespace lastbit::cuda::fla {
namespace {

using arith::add_rn;
using arith::mul_rn;

constexpr int warp_cols = 16;
constexpr int block_warps = 2;
constexpr int block_cols = block_warps * warp_cols;

struct StepParams {
  Divisor heads;
  Divisor heads_per_key;
  float scale;
  bool l2norm;
  bool swaps_fourth_column;
  bool states_grouped;  ///< whether a thread's columns of a state move at once
  CompactView initial_state, q, k, v, g, beta, out, final_state;
};

struct SequenceParams {
  StepParams step;
  GdnProblem problem;
};

template <class T>
__device__ __forceinline__ T& element(void* address) {
  return *static_cast<T*>(address);
}

/// A warp reads only 64 bytes of a state's row. This brings 256 into the L2 cache, for the warps
/// beside it, so that DRAM is read in longer runs.
__device__ __forceinline__ Floats<4> load_with_neighbours(const void* from) {
  Floats<4> x;
  asm volatile("ld.global.L2::256B.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "l"(from)
               : "memory");
  return x;
}

/// A `plain` call is the usual decode step, which is so short that every instruction shows in its
/// time: one token, both states, no offsets or slots, and rows that move in groups.
template <class T, int size, int chains, bool plain>
class RecurrentWarp {
 public:
  static constexpr int rows = size / chains;
  /// q or k, by chains. The padding spreads them over the banks.
  using Weights = std::array<Floats<rows + 4>, chains>;

  __device__ RecurrentWarp(const StepParams& params, unsigned head, int first_col)
      : params_(params), head_(head), col_(first_col + lane_ % threads_across * cols) {}

  __device__ __forceinline__ void run_step(unsigned n, Weights& q, Weights& k) {
    const Token token = load(n, 0);
    load_state(n);
    update(token, q, k);
    store_state(n);
    store_output(n, 0, q);
  }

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
      update(token, q, k);
      store_output(sequence.row, t, q);
    }
    store_state(slot);
  }

 private:
  static constexpr int threads_across = warp_size / chains;
  static constexpr int cols = warp_cols / threads_across;
  static constexpr int run_length = size / warp_size;

  template <int count>
  struct alignas(sizeof(T) * count) Run : std::array<T, count> {};

  struct Token {
    Run<run_length> q;
    Run<run_length> k;
    Run<cols> v;
    std::uint32_t g;  // as stored: nothing waits for a load until its token is due
    std::uint32_t beta;
  };

  template <int count>
  __device__ __forceinline__ static Run<count> load_run(const CompactView& view, unsigned row,
                                                        Index t, unsigned head, unsigned first) {
    if constexpr (plain) return element<Run<count>>(view.at(row, t, head) + first * sizeof(T));
    Run<count> x;
    unrolled<count>([&](int i) { x[i] = element<T>(view.at(row, t, head, first + i)); });
    return x;
  }

  [[nodiscard]] __device__ __forceinline__ Token load(unsigned row, Index t) const {
    const unsigned key_head = params_.heads_per_key.quotient(head_);
    Token token;
    token.k = load_run<run_length>(params_.k, row, t, key_head, lane_ * run_length);
    token.q = load_run<run_length>(params_.q, row, t, key_head, lane_ * run_length);
    token.v = load_run<cols>(params_.v, row, t, head_, col_);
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
  [[nodiscard]] __device__ __forceinline__ Floats<cols> read(const Floats<rows>& weights,
                                                             bool swaps_fourth = false) const {
    Floats<cols> sums;
    unrolled<cols>([&](int j) {
      sums[j] = arith::fla::chain(
          rows, [&](int i) { return weights[i]; }, [&](int i) { return state_[i][j]; },
          swaps_fourth && j % 4 == 3);
    });
#pragma unroll
    for (int half = warp_size / 2; half >= threads_across; half /= 2) {
      unrolled<cols>(
          [&](int j) { sums[j] = add_rn(sums[j], __shfl_xor_sync(all_lanes, sums[j], half)); });
    }
    return sums;
  }

  __device__ __forceinline__ void update(const Token& token, Weights& q, Weights& k) {
    share(token.k, 1, k);
    share(token.q, params_.scale, q);
    __syncwarp();
    const float decay = arith::fla::token_decay(widen_bits(params_.g.dtype, token.g));
    const float beta = widen_bits(params_.beta.dtype, token.beta);
    for_state([&](int i, int j) { state_[i][j] = mul_rn(state_[i][j], decay); });
    const Floats<rows> key = own_weights(k);
    Floats<cols> delta = read(key, !plain && chains == 8 && params_.swaps_fourth_column);
    unrolled<cols>(
        [&](int j) { delta[j] = mul_rn(arith::sub_rn(arith::widen(token.v[j]), delta[j]), beta); });
    for_state([&](int i, int j) { state_[i][j] = arith::fma_rn(key[i], delta[j], state_[i][j]); });
  }

  __device__ __forceinline__ void store_output(unsigned row, Index t, const Weights& q) const {
    const Floats<cols> out = read(own_weights(q));
    if (chain_ != 0) return;
    if constexpr (plain)
      return store_floats(&element<T>(params_.out.at(row, t, head_)) + col_, out);
    unrolled<cols>([&](int j) {
      element<T>(params_.out.at(row, t, head_, col_ + j)) = arith::narrow<T>(out[j]);
    });
  }

  template <class Visit>
  __device__ __forceinline__ static void for_state(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < rows * cols; ++i) visit(i / cols, i % cols);
  }

  __device__ __forceinline__ void load_state(Index slot) {
    const CompactView& view = params_.initial_state;
    if (!plain && view.data == nullptr) return;
    char* first = view.at(slot, head_, chain_, col_);
    const Index step = chains * view.strides[2];
    if constexpr (plain) {
      unrolled<rows>([&](int i) { state_[i] = load_with_neighbours(first + i * step); });
    } else if (params_.states_grouped) {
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
    if (!plain && view.data == nullptr) return;
    char* first = view.at(slot, head_, chain_, col_);
    const Index step = chains * view.strides[2];
    if (plain || params_.states_grouped) {
#pragma unroll
      for (int i = 0; i < rows; ++i) store_floats(&element<float>(first + i * step), state_[i]);
    } else {
      for_state([&](int i, int j) {
        element<float>(first + i * step + j * view.strides[3]) = state_[i][j];
      });
    }
  }

  const StepParams& params_;
  int lane_ = lane_index();
  int chain_ = lane_ / threads_across;
  unsigned head_;
  int col_;
  Tile<rows, cols> state_{};
};

/// Which columns of which head a block takes.
template <int size>
struct BlockPlace {
  static constexpr unsigned blocks_across = size / block_cols;
  unsigned n;
  unsigned head;
  int first_col = static_cast<int>(blockIdx.x % blocks_across * block_cols);

  __device__ explicit BlockPlace(const Divisor& heads)
      : n(heads.quotient(blockIdx.x / blocks_across)),
        head(heads.remainder(blockIdx.x / blocks_across)) {}
};

template <class T, int size>
__global__ void __launch_bounds__(block_warps* warp_size, 16 / block_warps)
    step_kernel(const __grid_constant__ StepParams params) {
  using Warp = RecurrentWarp<T, size, 8, true>;
  alignas(16) __shared__ std::array<typename Warp::Weights, block_warps> q, k;
  const BlockPlace<size> place(params.heads);
  const int warp = warp_index();
  Warp(params, place.head, place.first_col + warp * warp_cols).run_step(place.n, q[warp], k[warp]);
}

template <class T, int size, int chains>
__global__ void __launch_bounds__(block_warps* warp_size, (chains == 8 ? 16 : 8) / block_warps)
    sequence_kernel(const __grid_constant__ SequenceParams params) {
  using Warp = RecurrentWarp<T, size, chains, false>;
  alignas(16) __shared__ std::array<typename Warp::Weights, block_warps> q, k;
  const GdnProblem& problem = params.problem;
  const auto [n, head, first_col] = BlockPlace<size>(params.step.heads);
  const Sequence sequence = problem.sequence(n);
  if (!problem.takes(sequence.length)) return;
  if (!has_slot(problem, n)) return fill_missing_output(problem, n, head, first_col, block_cols);
  const int warp = warp_index();
  Warp(params.step, head, first_col + warp * warp_cols)
      .run(sequence, problem.slot(n), q[warp], k[warp]);
}

bool is_plain(const GdnProblem& problem) {
  const GdnInputs& in = problem.in;
  const GdnOutputs& out = problem.out;
  const std::array views{&in.q, &in.k, &in.v, &in.initial_state, &out.out, &out.final_state};
  return problem.sizes.tokens == 1 && !in.cu_seqlens.given() && !in.state_indices.given() &&
         std::ranges::all_of(views,
                             [](const View* x) { return x->given() && moves_in_groups(*x, 4); });
}

}  // namespace

void recurrent_gdn(const GdnProblem& problem, const arith::fla::Plan& plan,
                   const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  if (sizes.value_heads == 0) return;
  const GdnInputs& in = problem.in;
  const GdnOutputs& out = problem.out;
  const StepParams step{
      .heads = Divisor(sizes.value_heads),
      .heads_per_key = Divisor(sizes.value_heads / sizes.key_heads),
      .scale = plan.scale,
      .l2norm = problem.l2norm,
      .swaps_fourth_column = plan.swaps_fourth_column,
      .states_grouped = moves_in_groups(in.initial_state, 4) && moves_in_groups(out.final_state, 4),
      .initial_state = CompactView::of(in.initial_state),
      .q = CompactView::of(in.q),
      .k = CompactView::of(in.k),
      .v = CompactView::of(in.v),
      .g = CompactView::of(in.g),
      .beta = CompactView::of(in.beta),
      .out = CompactView::of(out.out),
      .final_state = CompactView::of(out.final_state)};
  Launcher launcher(in.q.device, context);
  const Index blocks = sizes.sequences * sizes.value_heads * sizes.value_size / block_cols;
  with_shape(problem, [&]<class T>(T, auto tiles) {
    constexpr int size = tiles * tile_size;
    constexpr int threads = block_warps * warp_size;
    if (is_plain(problem)) return launcher.launch(step_kernel<T, size>, blocks, threads, 0, step);
    SequenceParams params{step, problem};
    if (const std::size_t bytes = packing_bytes(problem); bytes > 0) {
      check_packing(launcher, params.problem, chunk, launcher.scratch(bytes));
    }
    launcher.launch(plan.chains == 8 ? sequence_kernel<T, size, 8> : sequence_kernel<T, size, 2>,
                    blocks, threads, 0, params);
  });
}

}  // namespace lastbit::cuda::fla
