// The chunked rule's first kernel. A block of two warps makes one record after another, in four
// steps each:
//
//   1. gamma, the running sum of g, and the decays that come from it
//   2. the norms of q and k
//   3. scores = (q k^T) D and L = ((beta k) k^T) D, with D_ij = exp(gamma_i - gamma_j)
//   4. (I + L) [W, U] = [beta k exp(gamma), beta v]
//
// Blocks are small, so that a multiprocessor holds four, each at another step. To that end the
// inputs stay in their own dtype in shared memory, and only 16 columns at a time are widened.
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
static_assert(block_threads == 2 * warp_size);

/// The columns of [W, U] that are solved at once, two by each thread.
constexpr int solve_cols = 2 * block_threads;

constexpr unsigned stagger_nanoseconds = 12000;  // a quarter of a record's time
/// On a multiprocessor, with all the registers that a thread can have.
constexpr int max_blocks = 4;

/// With `lone` it passes over all records but a lone one (kernels/arith/products.hpp), which the
/// usual kernel has made already, and makes its scores, W and U again with cuBLAS's split sums.
template <class T, bool lone>
class Prepare {
 public:
  __device__ explicit Prepare(const ChunkedParams& params) : params_(params) {}

  __device__ __forceinline__ void run() {
    // The two warps of a scheduler fill each other's stalls best when they are at different steps.
    if (blockIdx.x >= gridDim.x / 2 && params_.record_count() > 2 * gridDim.x) {
      __nanosleep(stagger_nanoseconds);
    }
    start_chunk(blockIdx.x);
#pragma unroll 1
    while (chunk_.tokens > 0) {
      record_ = params_.record_at(chunk_.number);
      const arith::SequenceOrders orders =
          params_.plan.orders(params_.problem.sizes, chunk_.sequence_length);
      const Floats<2> gates{widen_gate(0), widen_gate(1)};
      if (has_g()) {
        find_decays(gates, orders.scan_width);
      } else {
        shared_.factors[beta][strided_position(thread_ - warp_size)] = gates[0];
        shared_.factors[beta][strided_position(thread_)] = gates[1];
      }
      wait_for_block_copies();  // of q and k
      find_norms(orders.norm);
      __syncthreads();
      multiply();
#pragma unroll 1
      for (int col = 0; col < layout_.key_cols + layout_.value_cols; col += solve_cols) {
        if (col + solve_cols > layout_.key_cols) wait_for_block_copies();  // of v
        solve(orders.solve, col);  // The last one starts the next chunk.
      }
    }
  }

 private:
  /// The first warp looks after g, and the second after beta. Lane i has tokens i and i + 32.
  [[nodiscard]] __device__ bool has_g() const { return thread_ < warp_size; }
  [[nodiscard]] __device__ const View& own_gates() const {
    return has_g() ? params_.problem.in.g : params_.problem.in.beta;
  }

  /// Finds the next chunk and starts to load its gates, k and q, without waiting for them.
  __device__ __forceinline__ void start_chunk(unsigned number) {
    const GdnInputs& in = params_.problem.in;
    chunk_ = Chunk::find<lone>(params_, number);
    if (chunk_.tokens == 0) return;
    const View& gates = own_gates();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = thread_ % warp_size + half * warp_size;
      const Index offset = gates.offset(chunk_.row, chunk_.start + token, chunk_.head);
      gate_bits_[half] = token < chunk_.tokens ? load_bits(gates, offset) : 0;
    }
    // As a loop, k and q share one copy of the code.
#pragma unroll 1
    for (int is_q = 0; is_q < 2; ++is_q) {
      chunk_.rows(is_q == 1 ? in.q : in.k, chunk_.head / params_.heads_per_key)
          .fetch(params_.keys_grouped, is_q == 1 ? q_ : k_);
    }
  }

  [[nodiscard]] __device__ float widen_gate(int half) const {
    return widen_bits(own_gates().dtype, gate_bits_[half]);
  }

  /// Step 1, by the first warp.
  __device__ __forceinline__ void find_decays(const Floats<2>& g, int scan_width) {
    const int lane = thread_;
    const int chunk = params_.plan.chunk;
    const Floats<2> gamma = warp_scan_of_64(g, scan_width);
    const float last = __shfl_sync(all_lanes, chunk > warp_size ? gamma[1] : gamma[0], chunk - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = strided_position(lane + half * warp_size);
      shared_.gamma[i] = gamma[half];
      shared_.factors[from_start][i] = cuda_exp(gamma[half]);
      shared_.factors[to_end][i] = cuda_exp(sub_rn(last, gamma[half]));
    }
    record_[Record::decay + lane] = cuda_exp(last);
  }

  /// Step 2, with a thread to a token. Without l2norm the factors are 1.
  __device__ __forceinline__ void find_norms(arith::SumOrder order) {
    const auto cols = static_cast<int>(params_.problem.sizes.key_size);
#pragma unroll 1
    for (int is_q = 0; is_q < 2; ++is_q) {
      float factor = 1;
      if (params_.problem.l2norm) {
        const float sum = sum_squares(is_q == 1 ? q_ : k_, cols, order);
        factor = arith::cuda_rsqrt(add_rn(sum, arith::l2norm_epsilon));
      }
      shared_.factors[is_q == 1 ? q_norm : k_norm][strided_position(thread_)] = factor;
    }
  }

  /// Step 3. It is the last use of q, so v is then loaded into q's tiles.
  __device__ __forceinline__ void multiply() {
    const View& v = params_.problem.in.v;
    LowerProducts<T> products(params_, q_, k_, record_);
    if constexpr (lone) {
      const Index length = chunk_.sequence_length;
      products.take_split_products(params_.plan.products.splits(
          params_.problem.batch_head(chunk_.row, chunk_.head), (length - 1) / chunk_rows, length));
    } else {
#pragma unroll 1
      for (int col = 0; col < layout_.key_cols; col += ColumnTile::cols) {
        products.stage_columns(col);
        const bool last_but_one = col + 2 * ColumnTile::cols == layout_.key_cols;
        if (last_but_one) chunk_.rows(v, chunk_.head).prefetch_columns();
        products.add_columns();
      }
    }
    chunk_.rows(v, chunk_.head).fetch(params_.values_grouped, q_);
    products.finish();
  }

  /// Loads columns `col` and `col + 1` of [beta k exp(gamma), beta v] into `x`. Returns where their
  /// solution goes in the record, or null past the last column.
  __device__ __forceinline__ float* load_right_sides(int col, Tile<chunk_rows, 2>& x) const {
    const bool is_key = col < layout_.key_cols;
    if (!is_key) col -= layout_.key_cols;
    const bool exists = is_key || col < layout_.value_cols;
    const T* from = entry_of(is_key ? k_ : q_, 0, exists ? col : 0);
#pragma unroll
    for (int i = 0; i < chunk_rows; ++i) x[i] = load_floats<2>(from + i * input_tile_stride);

    // k is multiplied by its norm's factor, beta and exp(gamma), in that order, and v only by beta.
    static_assert(beta == k_norm + 1 && from_start == beta + 1);
    const int first = is_key ? k_norm : beta;
    const int last = is_key ? from_start : beta;
#pragma unroll 1
    for (int factor = first; factor <= last; ++factor) {
      const auto factors = load_floats<chunk_rows>(shared_.factors[factor].data());
#pragma unroll
      for (int i = 0; i < chunk_rows; ++i) {
        const float of_token = factors[strided_position(i)];
        x[i] = {mul_rn(x[i][0], of_token), mul_rn(x[i][1], of_token)};
      }
    }
    if (is_key) {
      return record_ + Record::wq_tile(col) + OperandTile::upper(0, col % OperandTile::terms);
    }
    return exists ? record_ + layout_.u() + OperandTile::upper(0, col) : nullptr;
  }

  /// Step 4, for `solve_cols` columns. A thread keeps its two columns in registers.
  __device__ __forceinline__ void solve(arith::SolveOrder order, int first_col) {
    Tile<chunk_rows, 2> columns;
    float* to = load_right_sides(first_col + 2 * thread_, columns);
    if (first_col + solve_cols >= layout_.key_cols + layout_.value_cols) {
      // The input tiles are free now, so the next chunk arrives while this one is being solved.
      __syncthreads();
      start_chunk(chunk_.number + gridDim.x);
    }
    const auto store = [to]<std::size_t rows>(int first_row, const std::array<Floats<2>, rows>& x) {
      constexpr int floats_per_row = OperandTile::upper(1, 0) / fragment_rows;
#pragma unroll
      for (int c = 0; c < 2; ++c) {
#pragma unroll
        for (int i = 0; i < static_cast<int>(rows); i += fragment_rows) {
          if (to == nullptr) continue;
          store_floats(to + floats_per_row * first_row + OperandTile::upper(i / fragment_rows, c),
                       Floats<4>{x[i][c], x[i + 1][c], x[i + 2][c], x[i + 3][c]});
        }
      }
    };
    if (order == arith::SolveOrder::blocked) {
      return solve_columns<arith::SolveOrder::blocked, LowerLayout::by_columns, chunk_rows, 2>(
          shared_.l_transposed, chunk_rows / arith::solve_block, columns, store);
    }
    // Only tiny calls get the other order, so it works in place in the record.
    store(0, columns);
#pragma unroll 1
    for (int c = 0; c < 2 && to != nullptr; ++c) {
      solve_column_by_dots<LowerLayout::by_columns, chunk_rows>(
          shared_.l_transposed, chunk_rows, [=](int i) -> float& {
            return to[OperandTile::upper(i / fragment_rows, c) + i % fragment_rows];
          });
    }
  }

  const ChunkedParams& params_;
  const Record& layout_ = params_.record;
  Chunk chunk_;
  std::array<std::uint32_t, 2> gate_bits_{};
  float* record_ = nullptr;
  PrepareShared& shared_ = shared_as<PrepareShared>();
  InputTile<T>* k_ = reinterpret_cast<InputTile<T>*>(&shared_ + 1);
  InputTile<T>* q_ = k_ + input_tiles_for(layout_.key_cols);
  int thread_ = static_cast<int>(threadIdx.x);
};

template <class T, bool lone>
__global__ void __launch_bounds__(block_threads, max_blocks)
    prepare_kernel(const __grid_constant__ ChunkedParams params) {
  Prepare<T, lone>(params).run();
}

template <class T>
std::size_t shared_bytes(const Record& layout) {
  const int key_tiles = input_tiles_for(layout.key_cols);
  const int tiles = key_tiles + std::max(key_tiles, input_tiles_for(layout.value_cols));
  return sizeof(PrepareShared) + tiles * sizeof(InputTile<T>);
}

template <class T, bool lone>
void launch_as(const Launcher& launcher, const ChunkedParams& params) {
  const int device = params.problem.in.q.device;
  const std::size_t bytes = shared_bytes<T>(params.record);
  const Index resident =
      multiprocessor_count(device) * std::clamp(blocks_that_fit(device, bytes), 1, max_blocks);
  launcher.launch(prepare_kernel<T, lone>, std::min(params.record_count(), resident), block_threads,
                  bytes, params);
}

/// Whether the segment can hold a lone record. Packed lengths are known only on the GPU.
bool may_have_lone_record(const ChunkedParams& params) {
  const arith::ProductChoices& products = params.plan.products;
  const GdnSizes& sizes = params.problem.sizes;
  const Segment& segment = params.segment;
  if (segment.chunk_starts != nullptr) {
    return products.heads * ceil_div(sizes.tokens, chunk_rows) > arith::largest_piece;
  }
  const Index last_row = segment.first_sequence + segment.sequences - 1;
  return products.is_lone_chunk(params.problem.batch_head(last_row, sizes.value_heads - 1),
                                segment.first_chunk + segment.chunks - 1, sizes.tokens);
}

}  // namespace

void launch_prepare(const Launcher& launcher, const ChunkedParams& params) {
  const GdnInputs& in = params.problem.in;
  const bool one_dtype = in.q.dtype == in.k.dtype && in.k.dtype == in.v.dtype;
  arith::with_float_type(one_dtype ? in.q.dtype : DType::float32,
                         [&]<class T>(T) { launch_as<T, false>(launcher, params); });
  // FP32 tiles take any dtype. Hopper has room for them, and no other GPU is promised eager's bits.
  if (may_have_lone_record(params) &&
      blocks_that_fit(in.q.device, shared_bytes<float>(params.record)) > 0) {
    launch_as<float, true>(launcher, params);
  }
}

}  // namespace lastbit::cuda
