// The two scans. A state's columns are independent of each other, so a block carries 32 of them
// through one sequence's chunks in a window. Each chunk takes two products, and the way back has
// the same shape as the way forward:
//
//   forward    delta = U - W S                        S = S decay + k_to_end^T delta
//   back       d_delta = [d_out's] + k_to_end d_S     d_S = d_S decay + [d_out's] - W^T d_delta
//
// While one product runs, the left operand of the other is copied to shared memory.
#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/gdn/backward/window.cuh"

namespace lastbit::cuda::backward {
namespace {

using arith::add_rn;
using arith::finish_product;
using arith::mul_rn;

constexpr int scan_cols = 32;

template <int key_cols>
struct alignas(16) ScanShared {
  /// Padding puts neighbouring rows in different banks.
  using Left = Tile<chunk, key_cols + 4>;

  Left reader;  ///< multiplies the state
  Left writer;  ///< its transpose multiplies `delta`
  Tile<key_cols, scan_cols> state;
  Tile<chunk, scan_cols> delta;
};

/// `state` and `delta` stand for their gradients on the way back.
template <Direction direction, int key_cols>
class Scan {
 public:
  __device__ Scan(const Window& window, Index head, int first_col)
      : window_(window), head_(head), first_col_(first_col) {}

  /// Through chunks [begin, end).
  __device__ __forceinline__ void run(Index begin, Index end) const {
    const Index step = back ? -1 : 1;
    const Index last = back ? begin : end - 1;
    Index c = back ? end - 1 : begin;
    start_copy(reader_of(window_.record(c, head_)), shared_.reader);
    for (;; c += step) {
      const Record record = window_.record(c, head_);
      wait_for_block_copies();
      start_copy(back ? record.w() : record.k_to_end(), shared_.writer);
      const float decay = record.scalars().from_start[chunk - 1];
      find_delta(record);
      wait_for_block_copies();
      if (c != last) start_copy(reader_of(window_.record(c + step, head_)), shared_.reader);
#pragma unroll 1
      for (int row = 0; row < key_cols; row += 128) update_state(record, row, decay);
      if (c == last) break;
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
  static constexpr bool back = direction == Direction::back;
  using Shared = ScanShared<key_cols>;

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
      for (int i = 0; i < key_cols; i += block_threads / scan_cols) {
        const int row = i + threadIdx.x / scan_cols;
        visit(shared_.state[row][col], column + row * step, row < rows);
      }
    });
  }

  __device__ static Matrix reader_of(const Record& record) {
    return back ? record.k_to_end() : record.w();
  }

  __device__ __forceinline__ static void start_copy(const Matrix& from, auto& to) {
    constexpr int threads_per_row = key_cols / 4;
    const int col = threadIdx.x % threads_per_row * 4;
#pragma unroll
    for (int i = 0; i < chunk; i += block_threads / threads_per_row) {
      const int row = threadIdx.x / threads_per_row + i;
      copy_async(&to[row][col], from.data + row * key_cols + col);
    }
  }

  /// A thread takes 4 columns of 4 rows that lie 16 apart.
  __device__ __forceinline__ void find_delta(const Record& record) const {
    const auto row = [&](int i) { return place_.row + 16 * i; };
    Tile<4, 4> given;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      given[i] = (back ? record.d_delta() : record.u()).load(row(i), first_col_ + col_);
    }
    Tile<4, 4> sums{};
#pragma unroll 8
    for (int k = 0; k < key_cols; k += 4) {
      Tile<4, 4> a;
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = load_floats<4>(&shared_.reader[row(i)][k]);
#pragma unroll
      for (int next = 0; next < 4; ++next) {
        const Floats<4> b = load_floats<4>(&shared_.state[k + next][col_]);
#pragma unroll
        for (int step = 0; step < 16; ++step) {
          const auto [i, j] = serpentine(step, 4);
          sums[i][j] = arith::fma_rn(a[i][next], b[j], sums[i][j]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Floats<4> delta;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float product = finish_product(sums[i][j]);
        delta[j] = add_rn(given[i][j], back ? product : -product);
      }
      store_floats(&shared_.delta[row(i)][col_], delta);
      if (window_.for_checkpoint) continue;
      (back ? record.d_delta() : record.delta()).store(row(i), first_col_ + col_, delta);
    }
  }

  /// 128 rows of the state. A thread takes 4 columns of two groups of 4 rows. The record gets the
  /// state as it was before.
  __device__ __forceinline__ void update_state(const Record& record, int first_row,
                                               float decay) const {
    const auto row = [&](int i) { return first_row + place_.row * 4 + i / 4 * 64 + i % 4; };
    const Matrix kept = back ? record.d_state() : record.state();
    Tile<8, 4> by_d_out;
#pragma unroll
    for (int i = 0; back && i < 8; ++i) by_d_out[i] = kept.load(row(i), first_col_ + col_);
    Tile<8, 4> sums{};
#pragma unroll 16
    for (int k = 0; k < chunk; ++k) {
      const std::array a{load_floats<4>(&shared_.writer[k][row(0)]),
                         load_floats<4>(&shared_.writer[k][row(4)])};
      const Floats<4> b = load_floats<4>(&shared_.delta[k][col_]);
#pragma unroll
      for (int step = 0; step < 32; ++step) {
        const auto [i, j] = serpentine(step, 4);
        sums[i][j] = arith::fma_rn(back ? -a[i / 4][i % 4] : a[i / 4][i % 4], b[j], sums[i][j]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Floats<4> state = load_floats<4>(&shared_.state[row(i)][col_]);
      if (!window_.for_checkpoint) kept.store(row(i), first_col_ + col_, state);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        state[j] = mul_rn(state[j], decay);
        if constexpr (back) state[j] = add_rn(state[j], by_d_out[i][j]);
        state[j] = add_rn(state[j], finish_product(sums[i][j]));
      }
      store_floats(&shared_.state[row(i)][col_], state);
    }
  }

  const Window& window_;
  Index head_;
  int first_col_;
  ThreadGrid place_{threadIdx.x};
  int col_ = place_.col * 4;
  Shared& shared_ = shared_as<Shared>();
};

constexpr Index blocks_per_head(const GdnSizes& sizes) {
  return ceil_div(sizes.value_size, scan_cols);
}

template <Direction direction, int key_cols>
__global__ void __launch_bounds__(block_threads, 2)
    scan_kernel(const __grid_constant__ Window window) {
  const GdnBackwardProblem& problem = window.problem;
  const Index slices = blocks_per_head(problem.sizes);
  const Index head = blockIdx.x / slices % problem.sizes.value_heads;
  const Index n = window.first_sequence + blockIdx.x / slices / problem.sizes.value_heads;
  const Index first = window.first_chunk_of(n);
  const Index after = window.first_chunk_of(n + 1);
  const Index begin = std::max(first, window.begin);
  const Index end = std::min(after, window.end);
  // The state of a sequence with no tokens still has a gradient, which the first window passes on.
  const bool empty = first == after && window.number == 0 && direction == Direction::back;
  if (!empty && (begin >= end || !window.takes(n))) return;

  const Scan<direction, key_cols> scan(window, head,
                                       static_cast<int>(blockIdx.x % slices) * scan_cols);
  const bool starts_here = first >= window.begin;
  const bool ends_here = after <= window.end || empty;
  if constexpr (direction == Direction::forward) {
    scan.load_state(starts_here ? problem.in.initial_state : window.checkpoints,
                    starts_here ? n : window.number);
    scan.run(begin, end);
    if (window.for_checkpoint) scan.store_state(window.checkpoints, window.number + 1);
  } else {
    scan.load_state(ends_here ? problem.out.final_state : window.checkpoints,
                    ends_here ? n : window.number + 1);
    if (!empty) scan.run(begin, end);
    scan.store_state(starts_here ? problem.gradients.initial_state : window.checkpoints,
                     starts_here ? n : window.number);
  }
}

template <int key_cols>
void launch(const Launcher& launcher, const Window& window, Direction direction) {
  const GdnSizes& sizes = window.problem.sizes;
  launcher.launch(direction == Direction::back ? scan_kernel<Direction::back, key_cols>
                                               : scan_kernel<Direction::forward, key_cols>,
                  window.sequences * sizes.value_heads * blocks_per_head(sizes), block_threads,
                  sizeof(ScanShared<key_cols>), window);
}

}  // namespace

void launch_scan(const Launcher& launcher, const Window& window, Direction direction) {
  (window.first_record.key_cols == 128 ? launch<128> : launch<256>)(launcher, window, direction);
}

}  // namespace lastbit::cuda::backward
