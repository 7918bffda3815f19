// `scan`. A state's columns are independent of each other, so a block carries 32 of them
// through one sequence's chunks in a window. Each chunk takes two products, and the way back has
// the same shape as the way forward:
//
//   forward    delta = U - W S                        S = S decay + k_to_end^T delta
//   back       d_delta = [d_out's] + k_to_end d_S     d_S = d_S decay + [d_out's] - W^T d_delta
//
// Neither way needs the other's results, so they run side by side, in different blocks. The left
// operand of the first product is called the *reader*, and that of the second the *writer*. While
// the first product runs, this chunk's writer and the next chunk's reader are loaded.
#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/gdn/backward/register_tile.cuh"
#include "kernels/cuda/gdn/backward/window.cuh"

namespace lastbit::cuda::backward {
namespace {

using arith::add_rn;
using arith::mul_rn;

constexpr int scan_threads = 128;
constexpr int scan_cols = 32;

template <int rows, int cols, int skew = 0>
struct alignas(128) SharedRows {
  using Layout = RowLayout<cols, skew>;

  Floats<Layout::offset(rows)> floats;

  [[nodiscard]] __device__ float* at(int row, int col) {
    return &floats[Layout::offset(row) + col];
  }
  [[nodiscard]] __device__ Floats<4> load(int row, int col) { return load_floats<4>(at(row, col)); }
  __device__ void store(int row, int col, const Floats<4>& x) { store_floats(at(row, col), x); }
};

template <int key_cols>
struct ScanShared {
  SharedRows<key_cols, chunk, 4> reader;  ///< transposed
  SharedRows<chunk, key_cols> writer;
  SharedRows<key_cols, scan_cols, 4> state;
  SharedRows<chunk, scan_cols> delta;
};

/// `state` and `delta` stand for their gradients on the way back.
template <int key_cols>
class Scan {
 public:
  __device__ Scan(const Window& window, bool back, Index head, int first_col)
      : window_(window), back_(back), head_(head), first_col_(first_col) {}

  /// Through chunks [begin, end).
  __device__ __forceinline__ void run(Index begin, Index end) const {
    Record record = window_.record(back_ ? end - 1 : begin, head_);
    const Index step = (back_ ? -1 : 1) * window_.problem.sizes.value_heads * record.floats();
    store_reader(load_reader(record));
#pragma unroll 1
    for (auto left = static_cast<int>(end - begin); left > 0; --left) {
      Record next = record;
      if (left > 1) next.data += step;
      __syncthreads();
      start_writer_copy(record);
      const float decay = record.scalars()[static_cast<int>(Scalar::from_start)][chunk - 1];
      const Reader reader = load_reader(next);
      find_delta(record);
      wait_for_block_copies();
      store_reader(reader);
#pragma unroll 1
      for (int row = 0; row < key_cols; row += 128) update_state(record, row, decay);
      record = next;
    }
  }

  /// From row `index` of states [*, Hv, K, V]; zeros if there are none.
  __device__ void load_state(const View& view, Index index) const {
    for_state(view, index, [](float& x, const auto* element, bool inside) {
      x = inside ? arith::widen(*element) : 0.0F;
    });
  }

  __device__ void store_state(const View& view, Index index) const {
    __syncthreads();
    for_state(view, index, []<class T>(float x, T* element, bool inside) {
      if (inside) *element = arith::narrow<T>(x);
    });
  }

 private:
  using Shared = ScanShared<key_cols>;
  /// A thread's share of the reader: 4 tokens, by a group of 4 columns out of every 32.
  using Reader = std::array<Tile<4, 4>, key_cols / 32>;

  /// Calls `visit(x, element, inside)` with each x of the block's state, and its place in `view`.
  template <class Visit>
  __device__ __forceinline__ void for_state(const View& view, Index index,
                                            const Visit& visit) const {
    const int col = threadIdx.x % scan_cols;
    const int rows = first_col_ + col < view.shape[3] ? static_cast<int>(view.shape[2]) : 0;
    const Index step = view.strides[2];
    arith::with_float_type(view.dtype, [&]<class T>(T) {
      T* column = elements<T>(view) + view.offset(index, head_, 0, first_col_ + col);
#pragma unroll 16
      for (int i = 0; i < key_cols; i += scan_threads / scan_cols) {
        const int row = i + threadIdx.x / scan_cols;
        visit(*shared_.state.at(row, col), column + row * step, row < rows);
      }
    });
  }

  // A 16-byte access to global memory holds up the loads from shared memory for one cycle for each
  // cache line that each 8 lanes touch. So here, and in `update_state`, lanes go along a record's
  // rows.
  __device__ static int reader_token() { return 4 * (threadIdx.x / 8); }
  __device__ static int reader_col(int i) { return 4 * (threadIdx.x % 8) + 32 * i; }

  [[nodiscard]] __device__ __forceinline__ Reader load_reader(const Record& record) const {
    const Matrix from{(back_ ? record.k_to_end() : record.w()).data, key_cols};
    Reader x;
#pragma unroll
    for (int i = 0; i < key_cols / 32; ++i) x[i] = load_group(from, reader_token(), reader_col(i));
    return x;
  }

  __device__ __forceinline__ void store_reader(const Reader& x) const {
#pragma unroll
    for (int i = 0; i < key_cols / 32; ++i) {
      store_group(shared_.reader, reader_col(i), reader_token(), transposed(x[i]));
    }
  }

  __device__ __forceinline__ void start_writer_copy(const Record& record) const {
    const float* from = (back_ ? record.w() : record.k_to_end()).data + 4 * threadIdx.x;
    float* to = shared_.writer.at(0, 4 * threadIdx.x);
#pragma unroll
    for (int i = 0; i < chunk * key_cols; i += 4 * scan_threads) copy_async(to + i, from + i);
  }

  /// A thread takes one group of 4 x 4.
  __device__ __forceinline__ void find_delta(const Record& record) const {
    const ThreadGrid place(threadIdx.x);
    const int row = 4 * place.row;
    const int col = 4 * place.col;
    const Matrix from = back_ ? record.d_delta() : record.u();
    const Matrix to = back_ ? record.d_delta() : record.delta();
    const Tile<4, 4> given = load_group(from, row, first_col_ + col);
    Tile<4, 4> delta = multiply<1>(shared_.reader, row, shared_.state, col, key_cols).group(0, 0);
    const float sign = back_ ? 1 : -1;
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      float& x = delta[n / 4][n % 4];
      x = arith::fma_rn(x, sign, given[n / 4][n % 4]);
    }
    store_group(shared_.delta, row, col, delta);
    if (!window_.for_checkpoint) store_group(to, row, first_col_ + col, delta);
  }

  /// 128 rows of the state, of which a thread takes two groups. The record gets the rows as they
  /// were before.
  __device__ __forceinline__ void update_state(const Record& record, int first_row,
                                               float decay) const {
    // Each two warps are a `ThreadGrid` on its side.
    const ThreadGrid place(threadIdx.x % 64);
    const int own_row = first_row + 4 * (place.col + static_cast<int>(threadIdx.x / 64) * 8);
    const auto row = [&](int i) { return own_row + i * RegisterTile<2, 1>::row_step; };
    const int col = 4 * place.row;
    const Matrix kept{(back_ ? record.d_state() : record.state())[first_col_], key_cols};
    // The way forward adds zeros in their place. That changes no sum with a product, which is never
    // -0.
    std::array<Tile<4, 4>, 2> by_d_out{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (back_) by_d_out[i] = transposed(load_group(kept, col, row(i)));
    }
    const auto product = multiply<2>(shared_.writer, own_row, shared_.delta, col, chunk);
    const float sign = back_ ? -1 : 1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Tile<4, 4> state = load_group(shared_.state, row(i), col);
      if (!window_.for_checkpoint) store_group(kept, col, row(i), transposed(state));
      const Tile<4, 4> update = product.group(i, 0);
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        float& x = state[n / 4][n % 4];
        x = add_rn(mul_rn(x, decay), by_d_out[i][n / 4][n % 4]);
        x = arith::fma_rn(update[n / 4][n % 4], sign, x);
      }
      store_group(shared_.state, row(i), col, state);
    }
  }

  /// A thread's elements of a^T b, from (row, col) on.
  template <int row_groups, class A, class B>
  __device__ __forceinline__ static RegisterTile<row_groups, 1> multiply(A& a, int row, B& b,
                                                                         int col, int terms) {
    RegisterTile<row_groups, 1> product;
    // A scheduler has only one or two warps here, and a long loop lets their loads run further
    // ahead.
    product.template add_terms<typename A::Layout, typename B::Layout, 16>(a.at(0, row),
                                                                           b.at(0, col), terms);
    return product;
  }

  const Window& window_;
  bool back_;
  Index head_;
  int first_col_;
  Shared& shared_ = shared_as<Shared>();
};

template <int key_cols>
__global__ void __launch_bounds__(scan_threads, 2)
    scan_kernel(const __grid_constant__ Window window) {
  const GdnBackwardProblem& problem = window.problem;
  const unsigned each_way = window.for_checkpoint ? gridDim.x : gridDim.x / 2;
  const bool back = blockIdx.x >= each_way;
  const unsigned block = blockIdx.x % each_way;
  const auto blocks_across = static_cast<unsigned>(ceil_div(problem.sizes.value_size, scan_cols));
  const auto heads = static_cast<unsigned>(problem.sizes.value_heads);
  const Index n = window.first_sequence + block / blocks_across / heads;
  const Index first = window.first_chunk_of(n);
  const Index after = window.first_chunk_of(n + 1);
  const Index begin = std::max(first, window.begin);
  const Index end = std::min(after, window.end);
  // The state of a sequence with no tokens still has a gradient, which the first window passes on.
  const bool empty = first == after && window.number == 0 && back;
  if (!empty && (begin >= end || !window.takes(n))) return;

  const Scan<key_cols> scan(window, back, block / blocks_across % heads,
                            static_cast<int>(block % blocks_across) * scan_cols);
  const bool starts_here = first >= window.begin;
  const bool ends_here = after <= window.end || empty;
  const bool from_outside = back ? ends_here : starts_here;
  const View& outside = back ? problem.out.final_state : problem.in.initial_state;
  scan.load_state(from_outside ? outside : window.checkpoints,
                  from_outside ? n : window.number + (back ? 2 : 0));
  if (!empty) scan.run(begin, end);
  if (!back && !window.for_checkpoint) return;
  const bool to_outside = back && starts_here;
  scan.store_state(to_outside ? problem.gradients.initial_state : window.checkpoints,
                   to_outside ? n : window.number + 1);
}

template <int key_cols>
void launch(const Launcher& launcher, const Window& window) {
  const GdnSizes& sizes = window.problem.sizes;
  const Index each_way =
      window.sequences * sizes.value_heads * ceil_div(sizes.value_size, scan_cols);
  launcher.launch(scan_kernel<key_cols>, window.for_checkpoint ? each_way : 2 * each_way,
                  scan_threads, sizeof(ScanShared<key_cols>), window);
}

}  // namespace

void launch_scan(const Launcher& launcher, const Window& window) {
  (window.first_record.key_cols == 128 ? launch<128> : launch<256>)(launcher, window);
}

}  // namespace lastbit::cuda::backward
