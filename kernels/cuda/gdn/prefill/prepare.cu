// The chunked rule's first kernel: a block makes records, one after the other. For each it takes
// the lower halves of (beta k) k^T and q k^T, and solves for W and U.
//
// Blocks are small, so that a multiprocessor holds four, each at another step. To that end the
// inputs stay in their own dtype, and only a strip of them at a time is widened.
#include "kernels/arith/exp.hpp"
#include "kernels/arith/rsqrt.hpp"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/gdn/prefill/prepare_products.cuh"

namespace lastbit::cuda {
namespace {

using arith::add_rn;
using arith::cuda_exp;
using arith::mul_rn;
using arith::sub_rn;

constexpr int block_threads = chunk_rows;
constexpr unsigned stagger_nanoseconds = 12000;  // a quarter of a record's time
/// On a multiprocessor, with all the registers that a thread can have.
constexpr int max_blocks = 4;

template <class T>
class Prepare {
 public:
  __device__ explicit Prepare(const ChunkedParams& params) : params_(params) {}

  /// A chunk's inputs arrive during the last solve of the chunk before.
  __device__ __forceinline__ void run() {
    // The two warps of a scheduler fill each other's stalls best when they are at different steps.
    if (blockIdx.x >= gridDim.x / 2 && params_.record_count() > 2 * gridDim.x) {
      __nanosleep(stagger_nanoseconds);
    }
    start_chunk(blockIdx.x);
#pragma unroll 1
    while (chunk_.tokens > 0) {
      record_ = params_.records + Index{chunk_.number} * layout_.floats();
      const arith::SequenceOrders orders =
          params_.plan.orders(params_.problem.sizes, chunk_.sequence_length);
      const Floats<2> gates{widen_gate(0), widen_gate(1)};
      if (thread_ < warp_size) {
        find_decays(gates, orders.scan_width);
      } else {
        shared_.factors[beta][spread(thread_ - warp_size)] = gates[0];
        shared_.factors[beta][spread(thread_)] = gates[1];
      }
      wait_for_block_copies();
      find_norms(orders.norm);
      __syncthreads();
      multiply();
#pragma unroll 1
      for (int col = 0; col < layout_.key_cols + layout_.value_cols; col += 2 * block_threads) {
        if (col + 2 * block_threads > layout_.key_cols) wait_for_block_copies();
        solve(orders.solve, col);
      }
    }
  }

 private:
  /// The first warp looks after g, and the second after beta.
  [[nodiscard]] __device__ const View& own_gates() const {
    return thread_ < warp_size ? params_.problem.in.g : params_.problem.in.beta;
  }

  __device__ __forceinline__ void start_chunk(unsigned number) {
    const GdnInputs& in = params_.problem.in;
    chunk_ = Chunk::find(params_, number);
    if (chunk_.tokens == 0) return;
    const View& gates = own_gates();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = thread_ % warp_size + half * warp_size;
      const Index offset = gates.offset(chunk_.row, chunk_.start + token, chunk_.head);
      gate_bits_[half] = 0;
      if (token >= chunk_.tokens) continue;
      gate_bits_[half] = gates.dtype == DType::float32
                             ? elements<const std::uint32_t>(gates)[offset]
                             : elements<const std::uint16_t>(gates)[offset];
    }
#pragma unroll 1
    for (int of_q = 0; of_q < 2; ++of_q) {
      chunk_.rows(of_q == 1 ? in.q : in.k, chunk_.head / params_.heads_per_key)
          .fetch(params_.keys_grouped, of_q == 1 ? q_ : k_);
    }
  }

  /// Widening a gate as it is loaded would wait for it.
  [[nodiscard]] __device__ float widen_gate(int half) const {
    if (own_gates().dtype == DType::float32) return arith::from_bits(gate_bits_[half]);
    const auto bits = static_cast<std::uint16_t>(gate_bits_[half]);
    return own_gates().dtype == DType::bfloat16 ? arith::widen(arith::BFloat16{bits})
                                                : arith::widen(arith::Float16{bits});
  }

  __device__ __forceinline__ void find_norms(arith::SumOrder order) {
    const auto cols = static_cast<int>(params_.problem.sizes.key_size);
#pragma unroll 1
    for (int of_q = 0; of_q < 2; ++of_q) {
      float factor = 1;
      if (params_.problem.l2norm) {
        const float sum = sum_squares(of_q == 1 ? q_ : k_, cols, order);
        factor = arith::cuda_rsqrt(add_rn(sum, arith::l2norm_epsilon));
      }
      shared_.factors[of_q == 1 ? q_norm : k_norm][spread(thread_)] = factor;
    }
  }

  /// `arith::ordered_scan` by one warp, whose lane i holds tokens i and i + 32.
  __device__ __forceinline__ void find_decays(const Floats<2>& g, int scan_width) {
    const int lane = thread_;
    const int chunk = params_.plan.chunk;
    const Floats<2> gamma = warp_scan_of_64(g, scan_width);
    const float last = __shfl_sync(all_lanes, chunk > warp_size ? gamma[1] : gamma[0], chunk - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = spread(lane + half * warp_size);
      shared_.gamma[i] = gamma[half];
      shared_.factors[from_start][i] = cuda_exp(gamma[half]);
      shared_.factors[to_end][i] = cuda_exp(sub_rn(last, gamma[half]));
    }
    record_[Record::decays + lane] = cuda_exp(last);
  }

  /// Once q is done with, v is sent for.
  __device__ __forceinline__ void multiply() {
    const View& v = params_.problem.in.v;
    LowerProducts<T> products(params_, q_, k_, record_);
#pragma unroll 1
    for (int col = 0; col < layout_.key_cols; col += Strip::cols) {
      products.stage_strip(col);
      if (col + 2 * Strip::cols == layout_.key_cols) chunk_.rows(v, chunk_.head).prefetch_columns();
      products.add_strip();
    }
    chunk_.rows(v, chunk_.head).fetch(params_.values_grouped, q_);
    products.finish();
  }

  /// Loads two columns of [beta k exp(gamma), beta v], and returns their place in the record. Past
  /// the last column it is null.
  __device__ __forceinline__ float* load_sides(int col, Tile<chunk_rows, 2>& x) const {
    const bool is_key = col < layout_.key_cols;
    if (!is_key) col -= layout_.key_cols;
    const bool exists = is_key || col < layout_.value_cols;
    const T* from = entry_of(is_key ? k_ : q_, 0, exists ? col : 0);
#pragma unroll
    for (int i = 0; i < chunk_rows; ++i) x[i] = load_floats<2>(from + i * page_stride);
    // k's norm, beta and exp(gamma) lie one after the other, and v gets only beta.
#pragma unroll 1
    for (int step = is_key ? 0 : 1; step < (is_key ? 3 : 2); ++step) {
      const auto factors = load_floats<chunk_rows>(shared_.factors[k_norm + step].data());
#pragma unroll
      for (int i = 0; i < chunk_rows; ++i) {
        x[i] = {mul_rn(x[i][0], factors[spread(i)]), mul_rn(x[i][1], factors[spread(i)])};
      }
    }
    if (is_key) return record_ + Record::read_panel(col) + Panel::upper(0, col % Panel::depth);
    return exists ? record_ + layout_.u() + Panel::upper(0, col) : nullptr;
  }

  /// W and U are one system. This solves 128 of its columns, two to a thread.
  __device__ __forceinline__ void solve(arith::SolveOrder order, int first_col) {
    Tile<chunk_rows, 2> rest;
    float* to = load_sides(first_col + 2 * thread_, rest);
    if (first_col + 2 * block_threads >= layout_.key_cols + layout_.value_cols) {
      __syncthreads();
      start_chunk(chunk_.number + gridDim.x);
    }
    const auto store = [to]<std::size_t rows>(int first_row, const std::array<Floats<2>, rows>& x) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
#pragma unroll
        for (int i = 0; i < static_cast<int>(rows); i += 4) {
          if (to == nullptr) continue;
          store_floats(to + 4 * first_row + Panel::upper(i / 4, c),
                       Floats<4>{x[i][c], x[i + 1][c], x[i + 2][c], x[i + 3][c]});
        }
      }
    };
    if (order == arith::SolveOrder::blocked) {
      return solve_columns<arith::SolveOrder::blocked, LowerLayout::by_columns, chunk_rows, 2>(
          shared_.l_transposed, chunk_rows / arith::solve_block, rest, store);
    }
    store(0, rest);
#pragma unroll 1
    for (int c = 0; c < 2 && to != nullptr; ++c) {
      solve_column_by_dots<LowerLayout::by_columns, chunk_rows>(
          shared_.l_transposed, chunk_rows,
          [=](int i) -> float& { return to[Panel::upper(i / 4, c) + i % 4]; });
    }
  }

  const ChunkedParams& params_;
  const Record& layout_ = params_.record;
  Chunk chunk_;
  std::array<std::uint32_t, 2> gate_bits_{};
  float* record_ = nullptr;
  PrepareShared& shared_ = shared_as<PrepareShared>();
  Page<T>* k_ = reinterpret_cast<Page<T>*>(&shared_ + 1);
  Page<T>* q_ = k_ + pages_for(layout_.key_cols);
  int thread_ = static_cast<int>(threadIdx.x);
};

template <class T>
__global__ void __launch_bounds__(block_threads, max_blocks)
    prepare_kernel(const __grid_constant__ ChunkedParams params) {
  Prepare<T>(params).run();
}

}  // namespace

void launch_prepare(const Launcher& launcher, const ChunkedParams& params) {
  const GdnInputs& in = params.problem.in;
  const bool one_dtype = in.q.dtype == in.k.dtype && in.k.dtype == in.v.dtype;
  const int key_pages = pages_for(params.record.key_cols);
  const int pages = key_pages + std::max(key_pages, pages_for(params.record.value_cols));
  arith::with_float_type(one_dtype ? in.q.dtype : DType::float32, [&]<class T>(T) {
    const std::size_t bytes = sizeof(PrepareShared) + pages * sizeof(Page<T>);
    const Index resident = multiprocessor_count(in.q.device) *
                           std::clamp(blocks_that_fit(in.q.device, bytes), 1, max_blocks);
    launcher.launch(prepare_kernel<T>, std::min(params.record_count(), resident), block_threads,
                    bytes, params);
  });
}

}  // namespace lastbit::cuda
