// The lower halves of q k^T and (beta k) k^T for one chunk. A thread has the same entries of both,
// so that they share their loads of k and their decays.
#pragma once

#include "kernels/arith/exp.hpp"
#include "kernels/cuda/gdn/prefill/prepare_block.cuh"

namespace lastbit::cuda {

/// Row i of `x` times factors[i].
__device__ __forceinline__ Tile<4, 4> scaled(Tile<4, 4> x, const Floats<4>& factors) {
#pragma unroll
  for (int i = 0; i < 16; ++i) x[i / 4][i % 4] = arith::mul_rn(x[i / 4][i % 4], factors[i / 4]);
  return x;
}

__device__ __forceinline__ void store_transposed(float* to, const Tile<4, 4>& x) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    store_floats(to + j * chunk_rows, Floats<4>{x[0][j], x[1][j], x[2][j], x[3][j]});
  }
}

/// Tokens p, p + 8, ..., p + 56 of 64 that lie in spread quads, given the address of quad p.
__device__ __forceinline__ Floats<8> load_eighths(const float* quad) {
  const Floats<4> even = load_in_order<4>(quad);
  const Floats<4> odd = load_in_order<4>(quad + chunk_rows / 2);
  return {even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]};
}

/// Thread (r, c) of 8 x 8 holds element (r + 8a, c + 8b) of a product, for each b <= a.
using LowerTile = Tile<8, 8>;

__device__ __forceinline__ void add_term(const Floats<8>& left, const Floats<8>& right,
                                         LowerTile& sums) {
  unrolled<8>([&](auto a) {
#pragma unroll
    for (int b = 0; b <= a; ++b) sums[a][b] = arith::fma_rn(left[a], right[b], sums[a][b]);
  });
}

template <class T>
class LowerProducts {
 public:
  __device__ __forceinline__ LowerProducts(const ChunkedParams& params, Page<T>* q, Page<T>* k,
                                           float* record)
      : params_(params), q_(q), k_(k), record_(record) {
#pragma unroll
    for (int i = 0; i < factor_count; ++i) {
      factors_[i] = load_floats<4>(&shared_.factors[i][threadIdx.x / 4 * 4]);
    }
  }

  /// Puts a strip of q, k and beta k in shared memory, and the decayed q and k in the record.
  __device__ __forceinline__ void stage_strip(unsigned first_col) {
    const unsigned quad = threadIdx.x / 4;
    const unsigned own_col = threadIdx.x % 4 * 4;
    const float scale = params_.plan.scale;
    const T* own_q = entry_of(q_, 0, first_col) + (quad * page_stride + own_col);
    const T* own_k = entry_of(k_, 0, first_col) + (quad * page_stride + own_col);
    Tile<4, 4> q;
    Tile<4, 4> k;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      q[i] = load_floats<4>(own_q + i * quads * page_stride);
      k[i] = load_floats<4>(own_k + i * quads * page_stride);
    }
    q = scaled(scaled(q, factors_[q_norm]), {scale, scale, scale, scale});
    k = scaled(k, factors_[k_norm]);

    __syncthreads();
    const int at = Strip::at(own_col) + 4 * quad;
    store_transposed(&shared_.operands.q.floats[at], q);
    store_transposed(&shared_.operands.k.floats[at], k);
    store_transposed(&shared_.operands.beta_k.floats[at], scaled(k, factors_[beta]));
    __syncthreads();

    float* panel = record_ + Record::read_panel(first_col);
    store_transposed(panel + Panel::lower(quad, first_col % Panel::depth + own_col),
                     scaled(q, factors_[from_start]));
    float* to = record_ + (params_.record.key_panel(first_col) +
                           Record::key_entry(first_col % Panel::rows + own_col, quad));
    k = scaled(k, factors_[to_end]);
#pragma unroll
    for (int i = 0; i < 4; ++i) store_floats(to + i * quads * chunk_rows, k[i]);
  }

  __device__ __forceinline__ void add_strip() {
    const auto& operands = shared_.operands;
    const auto load = [&](int at) {
      return Tile<3, 8>{load_eighths(&operands.k.floats[at + 4 * place_.col]),
                        load_eighths(&operands.q.floats[at + 4 * place_.row]),
                        load_eighths(&operands.beta_k.floats[at + 4 * place_.row])};
    };
    Tile<3, 8> next = load(0);
#pragma unroll 1
    for (int first = 0; first < Strip::at(Strip::cols); first += Strip::at(4)) {
#pragma unroll
      for (int j = 1; j <= 4; ++j) {
        const auto [k, q, beta_k] = next;
        next = load(first + Strip::at(j));
        add_term(q, k, scores_);
        add_term(beta_k, k, l_);
      }
    }
  }

  /// Leaves the scores in the record, and L in the strips' place.
  __device__ __forceinline__ void finish() {
    const Floats<8> row_gamma = load_eighths(&shared_.gamma[4 * place_.row]);
    const Floats<8> col_gamma = load_eighths(&shared_.gamma[4 * place_.col]);
    __syncthreads();
    float* own_scores = record_ + params_.record.scores() + Scores::at(place_.row, 0, place_.col);
    unrolled<8>([&](auto a) {
#pragma unroll
      for (int b = 0; b <= (a | 1); ++b) {
        float& score = own_scores[Scores::at(a % 2 * 8, a / 2, 8 * b)];
        if (b > a) {
          score = 0;
          continue;
        }
        const float decay = arith::cuda_exp(arith::sub_rn(row_gamma[a], col_gamma[b]));
        score = a > b || place_.row >= place_.col ? arith::mul_rn(scores_[a][b], decay) : 0.0F;
        shared_.l_transposed[place_.col + 8 * b][place_.row + 8 * a] =
            arith::mul_rn(l_[a][b], decay);
      }
    });
    __syncthreads();
  }

 private:
  const ChunkedParams& params_;
  PrepareShared& shared_ = shared_as<PrepareShared>();
  Page<T>* q_;
  Page<T>* k_;
  float* record_;
  ThreadGrid place_{threadIdx.x};
  Tile<factor_count, 4> factors_;  ///< of the quad that this thread stages
  LowerTile scores_{};
  LowerTile l_{};
};

}  // namespace lastbit::cuda
