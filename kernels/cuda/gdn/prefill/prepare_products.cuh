// The lower halves of q k^T and (beta k) k^T for one chunk, which become the scores and L.
//
// The block's 64 threads form an 8 x 8 grid. Thread (r, c) has entry (r + 8a, c + 8b) of both
// products for each b <= a. So all threads have the same share of the triangle, and the two
// products share their loads of k and their decays.
//
//            b = 0 1 2 . . 7
//     a = 0      x                  Each x is an 8 x 8 block of the product,
//         1      x x                in which every thread has one entry.
//         .      x x x
//         7      x x x x x x
#pragma once

#include "kernels/arith/exp.hpp"
#include "kernels/cuda/gdn/prefill/prepare_block.cuh"

namespace lastbit::cuda {

/// Row i of `x` times factors[i].
__device__ __forceinline__ Tile<4, 4> scale_rows(Tile<4, 4> x, const Floats<4>& factors) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (float& entry : x[i]) entry = arith::mul_rn(entry, factors[i]);
  }
  return x;
}

/// Stores 4 columns of a fragment in a matrix that lies column by column.
__device__ __forceinline__ void store_columns(float* to, const Tile<4, 4>& x) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    store_floats(to + j * chunk_rows, Floats<4>{x[0][j], x[1][j], x[2][j], x[3][j]});
  }
}

/// Tokens f, f + 8, ..., f + 56 of a `TokenValues`, given the address of its fragment f. They are
/// the strided fragments f and f + 8, interleaved.
__device__ __forceinline__ Floats<8> load_every_eighth(const float* fragment) {
  const Floats<4> even = load_in_order<4>(fragment);
  const Floats<4> odd = load_in_order<4>(fragment + strided_position(8));
  return {even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]};
}

/// A thread's entries of one product, by [a][b]. Those with b > a are never used.
using LowerTile = Tile<8, 8>;

__device__ __forceinline__ void add_term(const Floats<8>& left, const Floats<8>& right,
                                         LowerTile& sums) {
  unrolled<8>([&](auto a) {
#pragma unroll
    for (int b = 0; b <= a; ++b) sums[a][b] = arith::fma_rn(left[a], right[b], sums[a][b]);
  });
}

/// For each 16 columns call `stage_columns` and then `add_columns`, and at the end `finish`.
template <class T>
class LowerProducts {
 public:
  __device__ __forceinline__ LowerProducts(const ChunkedParams& params, InputTile<T>* q,
                                           InputTile<T>* k, float* record)
      : params_(params), q_(q), k_(k), record_(record) {
#pragma unroll
    for (int i = 0; i < factor_count; ++i) {
      factors_[i] = load_floats<4>(&shared_.factors[i][staged_fragment() * fragment_rows]);
    }
  }

  /// Widens and normalises 16 columns of q and k, of which a thread takes 4 columns of one strided
  /// fragment. q, k and beta k go to the column tiles, and the decayed q and k to the record.
  __device__ __forceinline__ void stage_columns(unsigned first_col) {
    const unsigned fragment = staged_fragment();
    const unsigned own_col = threadIdx.x % 4 * 4;
    const float scale = params_.plan.scale;
    const T* own_q = entry_of(q_, 0, first_col) + (fragment * input_tile_stride + own_col);
    const T* own_k = entry_of(k_, 0, first_col) + (fragment * input_tile_stride + own_col);
    Tile<4, 4> q;
    Tile<4, 4> k;
#pragma unroll
    for (int i = 0; i < fragment_rows; ++i) {
      q[i] = load_floats<4>(own_q + i * fragments * input_tile_stride);
      k[i] = load_floats<4>(own_k + i * fragments * input_tile_stride);
    }
    q = scale_rows(scale_rows(q, factors_[q_norm]), {scale, scale, scale, scale});
    k = scale_rows(k, factors_[k_norm]);

    __syncthreads();  // The products of the columns before are done.
    const int at = ColumnTile::offset(own_col) + fragment_rows * fragment;
    store_columns(&shared_.operands.q.floats[at], q);
    store_columns(&shared_.operands.k.floats[at], k);
    store_columns(&shared_.operands.beta_k.floats[at], scale_rows(k, factors_[beta]));
    __syncthreads();

    float* wq_tile = record_ + Record::wq_tile(first_col);
    store_columns(wq_tile + OperandTile::lower(fragment, first_col % OperandTile::terms + own_col),
                  scale_rows(q, factors_[from_start]));
    // In k^T the thread's 4 columns are a contiguous fragment, and its tokens are terms.
    float* to = record_ + (params_.record.key_tile(first_col) +
                           KeyTile::offset(first_col % OperandTile::rows + own_col, fragment));
    k = scale_rows(k, factors_[to_end]);
#pragma unroll
    for (int i = 0; i < fragment_rows; ++i) store_floats(to + i * fragments * chunk_rows, k[i]);
  }

  /// Adds the staged columns' terms to both products. Each column is loaded a term ahead.
  __device__ __forceinline__ void add_columns() {
    const auto& operands = shared_.operands;
    const auto load = [&](int at) {
      return Tile<3, 8>{load_every_eighth(&operands.k.floats[at + fragment_rows * own_.col]),
                        load_every_eighth(&operands.q.floats[at + fragment_rows * own_.row]),
                        load_every_eighth(&operands.beta_k.floats[at + fragment_rows * own_.row])};
    };
    Tile<3, 8> next = load(0);
#pragma unroll 1
    for (int at = 0; at < ColumnTile::offset(ColumnTile::cols); at += ColumnTile::offset(4)) {
#pragma unroll
      for (int j = 1; j <= 4; ++j) {
        const auto [k, q, beta_k] = next;
        next = load(at + ColumnTile::offset(j));
        add_term(q, k, scores_);
        add_term(beta_k, k, l_);
      }
    }
  }

  /// Takes the place of all `stage_columns` and `add_columns` for a lone record, whose products
  /// cuBLAS splits. It is rare, so it is written to be plain and not to be fast.
  __device__ void take_split_products(const arith::ChunkSplits& splits) {
    using arith::mul_rn;
    const auto factor = [this](Factor which, int token) {
      return shared_.factors[which][strided_position(token)];
    };
    const auto k_at = [&](int token, int col) {
      return mul_rn(arith::widen(*entry_of(k_, token, col)), factor(k_norm, token));
    };
    LowerTile scores{};
    LowerTile l{};
#pragma unroll 1
    for (int a = 0; a < 8; ++a) {
#pragma unroll 1
      for (int b = 0; b <= a; ++b) {
        const int i = own_.row + 8 * a;
        const auto q = [&](int col) {
          const float normalised = mul_rn(arith::widen(*entry_of(q_, i, col)), factor(q_norm, i));
          return mul_rn(normalised, params_.plan.scale);
        };
        const auto beta_k = [&](int col) { return mul_rn(k_at(i, col), factor(beta, i)); };
        const auto k = [&](int col) { return k_at(own_.col + 8 * b, col); };
        scores[a][b] = arith::split_dot(splits.scores, params_.record.key_cols, q, k);
        l[a][b] = arith::split_dot(splits.l, params_.record.key_cols, beta_k, k);
      }
    }
    scores_ = scores;
    l_ = l;
    __syncthreads();  // q may now be replaced.
  }

  /// Applies the decays. The scores go to the record, and L takes the column tiles' place.
  __device__ __forceinline__ void finish() {
    const Floats<8> row_gamma = load_every_eighth(&shared_.gamma[fragment_rows * own_.row]);
    const Floats<8> col_gamma = load_every_eighth(&shared_.gamma[fragment_rows * own_.col]);
    __syncthreads();
    float* own_scores =
        record_ + params_.record.scores() + ScoreTile::offset(own_.row, 0, own_.col);
    unrolled<8>([&](auto a) {
      // The record holds whole blocks of 16 x 16, so an even a is followed by a block of zeros.
      constexpr int stored = a / 2 * 2 + 2;
#pragma unroll
      for (int b = 0; b < stored; ++b) {
        float& score = own_scores[ScoreTile::offset(a % 2 * 8, a / 2, 8 * b)];
        if (b > a) {
          score = 0;
          continue;
        }
        const float decay = arith::cuda_exp(arith::sub_rn(row_gamma[a], col_gamma[b]));
        const bool causal = a > b || own_.row >= own_.col;
        score = causal ? arith::mul_rn(scores_[a][b], decay) : 0.0F;
        // The solve reads L only below the diagonal, so it needs no mask.
        shared_.l_transposed[own_.col + 8 * b][own_.row + 8 * a] =
            arith::mul_rn(arith::finish_product(l_[a][b]), decay);
      }
    });
    __syncthreads();
  }

 private:
  __device__ static unsigned staged_fragment() { return threadIdx.x / 4; }

  const ChunkedParams& params_;
  PrepareShared& shared_ = shared_as<PrepareShared>();
  InputTile<T>* q_;
  InputTile<T>* k_;
  float* record_;
  ThreadGrid own_{threadIdx.x};
  Tile<factor_count, fragment_rows> factors_;  ///< of the fragment that this thread stages
  LowerTile scores_{};
  LowerTile l_{};
};

}  // namespace lastbit::cuda
