// A block's columns of a state, held in registers so that they move to and from memory at a copy's
// speed, and one token's step on them. A block has 4 threads for each column.
#pragma once

#include "kernels/cuda/gdn/decode/recurrent.cuh"

namespace lastbit::cuda {

inline constexpr int threads_per_column = 4;
inline constexpr int max_tile_cols = 64;

/// The axis of the state that is contiguous in memory.
enum class VectorAxis : std::uint8_t { v, k };

/// Picks the axis for a call's states, and notes which of them can be moved in vectors along it.
inline VectorAxis choose_vector_axis(RecurrentParams& params) {
  View initial = params.problem.in.initial_state;
  View final = params.problem.out.final_state;
  const View& leader = initial.given() ? initial : final;
  const bool along_k = leader.strides[2] == 1 && leader.strides[3] != 1;
  if (along_k) {
    for (View* view : {&initial, &final}) {
      std::swap(view->shape[2], view->shape[3]);
      std::swap(view->strides[2], view->strides[3]);
    }
  }
  params.initial_grouped = moves_in_groups(initial, 4);
  params.final_grouped = moves_in_groups(final, 4);
  return along_k ? VectorAxis::k : VectorAxis::v;
}

/// What a block's threads pass to each other in a step.
template <int capacity>
struct alignas(16) StepShared {
  Floats<capacity> q;
  Floats<capacity> k;
  Floats<capacity> decay;
  Tile<accumulators, max_tile_cols + 4> partial_sums;
  Floats<max_tile_cols> delta;
};

/// One thread's part of the tile: a vector of 4 entries from every 16 rows, of up to `capacity`.
/// Either way its entries make up 4 whole accumulators of torch's sums, and only those 4 partial
/// sums go through shared memory. In each 16 rows, with t0, t1, ... the threads:
///
///     along V       columns 0-3   4-7  ...          along K       column 0    1   ...
///     row 0                  t0    t1  ...          rows 0-3             t0   t4
///     row 1      and on, row after row              rows 4-7             t1   t5
///     ...                                           rows 8-11            t2   t6
///     row 15                                        rows 12-15           t3   t7
///
/// `full` says that K is `capacity`, that the tile lies within V, and that the states move in
/// vectors. That takes every check out of the code.
template <int capacity, VectorAxis axis, bool full>
class StateTile {
 public:
  static constexpr bool along_v = axis == VectorAxis::v;
  static constexpr int vectors = capacity / accumulators;
  static_assert(threads_per_column * 4 == accumulators);

  /// The tile starts at `first_col` of the state. Its width, a power of two, is the block's size
  /// over 4.
  __device__ __forceinline__ StateTile(const RecurrentParams& params, StepShared<capacity>& shared,
                                       unsigned first_col)
      : params_(params), shared_(shared), first_col_(first_col) {
    const unsigned thread = threadIdx.x;
    const int threads_per_row = along_v ? cols() / 4 : 1;
    row_ = along_v ? thread >> (__ffs(threads_per_row) - 1) : thread % threads_per_column * 4;
    col_ = along_v ? (thread & (threads_per_row - 1)) * 4 : thread / threads_per_column;
  }

  __device__ static int cols() { return static_cast<int>(blockDim.x) / threads_per_column; }

  /// The block's last threads each finish the sums of one column of the tile. This is that column,
  /// or a negative number.
  __device__ static int finished_col() {
    return static_cast<int>(threadIdx.x) - (static_cast<int>(blockDim.x) - cols());
  }

  /// Makes this another tile of the same state, which has yet to be loaded.
  __device__ void move_to(unsigned first_col) { first_col_ = first_col; }

  /// Loads the initial state, or zeros if there is none.
  __device__ __forceinline__ void load(Index slot, unsigned head) {
    const CompactView& view = params_.initial_state;
    state_ = {};
    if (view.data == nullptr) return;
    const char* first = view.at(slot, head, row_, first_col_ + col_);
    if (full || params_.initial_grouped) {
      arith::with_float_type(view.dtype, [&]<class T>(T) {
        std::array<Packed<T, 4>, vectors> raw{};
#pragma unroll
        for (int i = 0; i < vectors; ++i) {
          if (!exists(i, 0)) continue;
          raw[i] = Packed<T, 4>::at(reinterpret_cast<const T*>(first + i * vector_step<T>(view)));
        }
#pragma unroll
        for (int i = 0; i < vectors; ++i) state_[i] = raw[i].floats();
      });
      return;
    }
    // A loop over a copy keeps this rare path's code short, and the state in registers.
    Tile<vectors, 4> copy{};
    for_each_entry([&](int i, int j) {
      copy[i][j] = widen_bits(view.dtype, view.load_bits(first + offset(view, i, j)));
    });
    state_ = copy;
  }

  __device__ __forceinline__ void store(Index slot, unsigned head) const {
    const CompactView& view = params_.final_state;
    if (view.data == nullptr) return;
    char* first = view.at(slot, head, row_, first_col_ + col_);
    if (full || params_.final_grouped) {
      arith::with_float_type(view.dtype, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < vectors; ++i) {
          if (!exists(i, 0)) continue;
          store_floats(reinterpret_cast<T*>(first + i * vector_step<T>(view)), state_[i]);
        }
      });
      return;
    }
    const Tile<vectors, 4> copy = state_;
    for_each_entry([&](int i, int j) { view.store(first + offset(view, i, j), copy[i][j]); });
  }

  __device__ __forceinline__ void round_as_stored() {
    arith::with_float_type(params_.final_state.dtype, [&]<class T>(T) {
#pragma unroll
      for (Floats<4>& vector : state_) vector = Packed<T, 4>::of(vector).floats();
    });
  }

  /// Takes a token into the state. Its q, k and decay have been written to shared memory, with no
  /// barrier since. `v` and `beta` count only in the threads that finish a column.
  __device__ __forceinline__ void update(float v, float beta) {
    using arith::mul_rn;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      const Floats<4> decay = of_rows(shared_.decay, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) state_[i][j] = mul_rn(state_[i][j], decay[j]);
    }
    share_products(shared_.k);
    if (finished_col() >= 0) {
      shared_.delta[finished_col()] = mul_rn(arith::sub_rn(v, finish_sum()), beta);
    }
    __syncthreads();
    const Floats<4> delta =
        along_v ? load_floats<4>(&shared_.delta[col_]) : repeated(shared_.delta[col_]);
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      const Floats<4> k = of_rows(shared_.k, i);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        state_[i][j] = arith::add_rn(state_[i][j], mul_rn(k[j], delta[j]));
    }
  }

  /// S^T q, in the threads that finish a column. On return, q, k and the decay may be replaced.
  __device__ __forceinline__ float output() const {
    share_products(shared_.q);
    return finished_col() >= 0 ? finish_sum() : 0;
  }

 private:
  __device__ static Floats<4> repeated(float x) { return {x, x, x, x}; }

  /// Whether entry j of vector i lies within the state.
  [[nodiscard]] __device__ bool exists(int i, int j) const {
    if constexpr (full) return true;
    return row_ + i * accumulators + (along_v ? 0 : j) < params_.key_size &&
           first_col_ + col_ + (along_v ? j : 0) < params_.value_size;
  }

  /// The bytes from one of the thread's vectors to the next, if they move whole.
  template <class T>
  __device__ static Index vector_step(const CompactView& view) {
    return accumulators * (along_v ? view.strides[2] : Index{sizeof(T)});
  }

  /// The bytes from the thread's first entry to entry j of vector i.
  __device__ static Index offset(const CompactView& view, int i, int j) {
    return i * accumulators * view.strides[2] + j * view.strides[along_v ? 3 : 2];
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_entry(const Visit& visit) const {
#pragma unroll 1
    for (int entry = 0; entry < 4 * vectors; ++entry) {
      if (exists(entry / 4, entry % 4)) visit(entry / 4, entry % 4);
    }
  }

  /// For each entry of vector i, what `values` has for its row.
  [[nodiscard]] __device__ Floats<4> of_rows(const Floats<capacity>& values, int i) const {
    const float* first = &values[row_ + i * accumulators];
    return along_v ? repeated(*first) : load_in_order<4>(first);
  }

  /// Shares the thread's four accumulators of S^T weights with the block.
  __device__ __forceinline__ void share_products(const Floats<capacity>& weights) const {
    Floats<4> sums{};
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      const Floats<4> weight = of_rows(weights, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[j] = arith::add_rn(sums[j], arith::mul_rn(state_[i][j], weight[j]));
      }
    }
    if constexpr (along_v) {
      store_floats(&shared_.partial_sums[row_][col_], sums);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) shared_.partial_sums[row_ + j][col_] = sums[j];
    }
    __syncthreads();
  }

  /// The sum of the accumulators of `finished_col`.
  [[nodiscard]] __device__ __forceinline__ float finish_sum() const {
    using arith::add_rn;
    const auto sum = [this](int r) { return shared_.partial_sums[r][finished_col()]; };
    const auto chain = [&](int y) {
      return add_rn(add_rn(add_rn(sum(y), sum(y + 4)), sum(y + 8)), sum(y + 12));
    };
    return add_rn(add_rn(chain(0), chain(2)), add_rn(chain(1), chain(3)));
  }

  const RecurrentParams& params_;
  StepShared<capacity>& shared_;
  unsigned first_col_;
  unsigned row_;  ///< of the thread's first entry
  unsigned col_;  ///< of the same, within the tile
  Tile<vectors, 4> state_;
};

}  // namespace lastbit::cuda
