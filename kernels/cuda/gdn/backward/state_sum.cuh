// The sum over a whole state of d_state times state, in `arith::StateSumOrder`. That order goes
// along the state's rows, and the record holds its transpose. So the terms pass through shared
// memory, 64 rows at a time, as a list of *groups* of 4 adjacent terms.
#pragma once

#include "kernels/cuda/gdn/backward/shared_matrix.cuh"

namespace lastbit::cuda::backward {

class StateSum {
 public:
  /// No warp may still be using `workspace`.
  __device__ StateSum(arith::StateSumOrder order, int key_size, int value_size,
                      SharedMatrix workspace)
      : width_(order.width),
        threads_(order.width * order.height),
        key_size_(key_size),
        value_size_(value_size),
        workspace_(workspace) {}

  /// Only the first warp gets the result. Each warp may then use its own rows of the workspace.
  [[nodiscard]] __device__ __forceinline__ float of(const Record& record) const {
    // A thread stands for two of torch's.
    static_assert(arith::StateSumOrder::max_threads == 2 * block_threads);
    Tile<2, 4> accumulators{};
#pragma unroll 1
    for (int first_row = 0; first_row < key_size_; first_row += chunk) {
#pragma unroll 1
      for (int first_col = 0; first_col < value_size_; first_col += tile_cols) {
        list_terms(record, first_row, first_col);
      }
      __syncthreads();
      accumulate(threadIdx.x, first_row, accumulators[0]);
      accumulate(threadIdx.x + block_threads, first_row, accumulators[1]);
      __syncthreads();
    }
    thread_sum(threadIdx.x) = chain(accumulators[0]);
    thread_sum(threadIdx.x + block_threads) = chain(accumulators[1]);
    __syncthreads();
    fold_rows_of_threads();
    __syncthreads();
    if (warp_index() > 0) return 0;
    // Lanes past torch's last row of threads bring +0.
    const int first = lane_index() * width_;
    const float of_row = first < threads_ ? thread_sum(first) : 0.0F;
    __syncwarp();
    return warp_fold(of_row);
  }

 private:
  /// The list fills the workspace's first tile row by row, and then its second.
  [[nodiscard]] __device__ float* listed(unsigned group) const {
    constexpr int per_row = tile_cols / 4;
    return &workspace_(group / per_row % chunk,
                       group / (per_row * chunk) * tile_cols + group % per_row * 4);
  }

  /// These lie in rows that the first warp owns.
  [[nodiscard]] __device__ float& thread_sum(unsigned thread) const {
    return workspace_(thread / tile_cols, thread % tile_cols);
  }

  /// For one tile of the state.
  __device__ __forceinline__ void list_terms(const Record& record, int first_row,
                                             int first_col) const {
    // Each 8 lanes take 16 rows, which are adjacent in the record, by two groups.
    const int row = 4 * (threadIdx.x % 4 + threadIdx.x / 8 % 4 * 4);
    const auto col = [&](int half) {
      return first_col + 4 * (threadIdx.x / 4 % 2) + 8 * warp_index() + half * tile_cols / 2;
    };
    const auto load = [&](const Matrix& from) {
      return std::array{transposed(load_group(from, col(0), first_row + row)),
                        transposed(load_group(from, col(1), first_row + row))};
    };
    const auto d_state = load(record.d_state());
    const auto state = load(record.state());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (col(half) >= value_size_) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_floats(listed((row + i) * groups_per_row_ + col(half) / 4),
                     mul(d_state[half][i], state[half][i]));
      }
    }
  }

  /// torch's thread t has the state's groups t, t + threads, and so on. This adds those in the
  /// list.
  __device__ __forceinline__ void accumulate(int thread, int first_row,
                                             Floats<4>& accumulators) const {
    if (thread >= threads_) return;
    const int groups = std::min(key_size_ - first_row, int{chunk}) * groups_per_row_;
    const int first = (thread - first_row * groups_per_row_) & (threads_ - 1);  // a power of two
#pragma unroll 2
    for (int i = first; i < groups; i += threads_) {
      accumulators = add(accumulators, load_floats<4>(listed(i)));
    }
  }

  /// A warp takes a row, which has at least 32 threads, and leaves its sum in the first place.
  __device__ __forceinline__ void fold_rows_of_threads() const {
#pragma unroll 1
    for (int first = warp_index() * width_; first < threads_; first += block_warps * width_) {
      const int own = first + lane_index();
#pragma unroll 1
      for (int half = width_ / 2; half >= warp_size; half /= 2) {
#pragma unroll 1
        for (int i = own; i < first + half; i += warp_size) {
          thread_sum(i) = arith::add_rn(thread_sum(i), thread_sum(i + half));
        }
      }
      thread_sum(own) = warp_fold(thread_sum(own));
    }
  }

  int width_;
  int threads_;
  int key_size_;
  int value_size_;
  int groups_per_row_ = (value_size_ + 3) / 4;
  SharedMatrix workspace_;
};

}  // namespace lastbit::cuda::backward
