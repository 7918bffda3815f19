// All of one chunk's work that is independent of the state. One warpgroup does it, in place in a
// record in shared memory.
#pragma once

#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/gdn/fla/chunked.cuh"
#include "kernels/cuda/gdn/fla/inverse.cuh"

namespace lastbit::cuda::fla {

using arith::add_rn;
using arith::ex2_approx;
using arith::mul_rn;
using arith::sub_rn;

template <class T, int tiles>
class RecordBuilder {
 public:
  __device__ RecordBuilder(const ChunkedParams& params, Index head)
      : params_(params), head_(head) {}

  /// Sends for the inputs of the sequence's chunk `number`, and returns without them.
  __device__ __forceinline__ void start(Record<tiles>& record, const Sequence& sequence,
                                        Index number) {
    const GdnInputs& in = params_.problem.in;
    const Sequence tokens{sequence.row, sequence.start + number * chunk};
    record_ = &record;
    tokens_ = tokens_of_chunk(sequence, number);
    const unsigned key_head = params_.heads_per_key.quotient(static_cast<unsigned>(head_));
    load(in.k, tokens, key_head, params_.k_grouped, record.k);
    load(in.q, tokens, key_head, params_.q_grouped, record.q);
    load(in.v, tokens, head_, params_.v_grouped, record.u);
    g_bits_ = beta_bits_ = {};
    if (thread_ >= warp_size) return;
    unrolled<2>([&](int half) {
      const int t = half * warp_size + thread_;
      if (t >= tokens_) return;
      g_bits_[half] = load_bits(in.g, in.g.offset(tokens.row, tokens.start + t, head_));
      beta_bits_[half] = load_bits(in.beta, in.beta.offset(tokens.row, tokens.start + t, head_));
    });
  }

  /// Finishes the record up to its W.
  __device__ __forceinline__ void normalise() const {
    if (warp_in_group() == 0) find_decays();
    wait_for_own_copies();
    sync_warpgroup();
    scale_rows();
    publish_shared();
    sync_warpgroup();
  }

  /// Finishes the rest: k beta 2^gamma becomes W, and v beta becomes U. A barrier must follow.
  __device__ __forceinline__ void solve() const {
    Accumulator keys;
    Accumulator scores;
    start_scores(keys, record_->k);
    start_scores(scores, record_->q);
    const int first_row = 16 * warp_in_group();
    const auto of_rows = [&](const Floats<chunk>& x) {
      return RowFactors{x[first_row + row_of(0)], x[first_row + row_of(2)]};
    };
    const RowFactors gamma = of_rows(record_->gamma);
    wait_for_batches(keys, scores);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int s = i / 8;
      const int e = i % 8;
      const int col = 16 * s + col_of(e);
      const float decay = ex2_approx(sub_rn(gamma[e / 2 % 2], record_->gamma[col]));
      keys[s][e] = mul_rn(keys[s][e], decay);
      scores[s][e] = col <= first_row + row_of(e)
                         ? mul_rn(mul_rn(scores[s][e], decay), params_.plan.scale)
                         : 0.0F;
    }
    const Operand packed_scores = pack<T>(scores);

    static_assert(sizeof(InverseScratch) == sizeof(record_->scores));
    Operand inverse = invert_chunk<T>(keys, of_rows(record_->beta), params_.plan.narrow_beta,
                                      reinterpret_cast<InverseScratch&>(record_->scores));
    const auto apply_inverse = [&](Tiles& x) {
      std::array<Accumulator, tiles> product;
      begin_batch(inverse);
      unrolled<tiles>(
          [&](int i) { start_product<T, Right::as_stored>(product[i], inverse, x[i], false); });
      end_batch();
      wait_for_batches(product);
      sync_warpgroup();  // every warp has read the rows that this one now writes
      unrolled<tiles>([&](int i) { store_operand(x[i], pack<T>(product[i])); });
    };
    apply_inverse(record_->w);
    apply_inverse(record_->u);
    store_operand(record_->scores, packed_scores);
    publish_shared();
  }

 private:
  using Tiles = std::array<SharedTile, tiles>;
  using Piece = Packed<T, 8>;
  static constexpr int pieces_across = 8 * tiles;
  static constexpr int rows_at_once = warpgroup_size / pieces_across;

  /// This thread's piece of a row.
  __device__ __forceinline__ uint4& own_piece(Tiles& x, int row) const {
    const int piece = thread_ % pieces_across;
    return x[piece / 8].piece(row, piece % 8);
  }

  /// Starts to bring in the chunk's rows of q, k or v, with zeros past the last token.
  __device__ __forceinline__ void load(const View& view, const Sequence& tokens, Index head,
                                       bool grouped, Tiles& to) const {
    const T* first = elements<const T>(view) + view.offset(tokens.row, tokens.start, head);
    if (grouped) {
#pragma unroll
      for (int i = 0; i < chunk; i += rows_at_once) {
        const int row = i + thread_ / pieces_across;
        const bool real = row < tokens_;
        copy_async_or_clear(
            &own_piece(to, row),
            first + (real ? row * view.strides[1] : 0) + thread_ % pieces_across * 8, real);
      }
      return;
    }
    // Neighbouring threads take neighbouring tokens, as those are adjacent after a convolution.
    const int row = thread_ % chunk;
#pragma unroll 4
    for (int piece = thread_ / chunk; piece < pieces_across; piece += warpgroup_size / chunk) {
      Piece x{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (row >= tokens_) continue;
        const T value = first[row * view.strides[1] + (8 * piece + i) * view.strides[3]];
        x.words[i / 2] |= std::uint32_t{value.bits} << (i % 2 * 16);
      }
      to[piece / 8].piece(row, piece % 8) = std::bit_cast<uint4>(x);
    }
  }

  __device__ __forceinline__ void find_decays() const {
    const GdnInputs& in = params_.problem.in;
    Floats<2> gamma{widen_bits(in.g.dtype, g_bits_[0]), widen_bits(in.g.dtype, g_bits_[1])};
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2) {
      unrolled<2>([&](int half) {
        const float before = __shfl_up_sync(all_lanes, gamma[half], distance);
        if (thread_ >= distance) gamma[half] = add_rn(gamma[half], before);
      });
    }
    gamma[1] = add_rn(gamma[1], __shfl_sync(all_lanes, gamma[0], warp_size - 1));
    unrolled<2>([&](int half) { gamma[half] = mul_rn(gamma[half], arith::fla::log2e); });
    const int last = tokens_ - 1;
    const float total = __shfl_sync(all_lanes, last < warp_size ? gamma[0] : gamma[1], last);
    unrolled<2>([&](int half) {
      const int t = half * warp_size + thread_;
      record_->gamma[t] = gamma[half];
      record_->beta[t] = widen_bits(in.beta.dtype, beta_bits_[half]);
      record_->from_start[t] = ex2_approx(gamma[half]);
      record_->to_end[t] = ex2_approx(sub_rn(total, gamma[half]));
    });
  }

  __device__ __forceinline__ static Floats<8> times(const Floats<8>& x, float factor) {
    return square_of([&](int i) { return mul_rn(x[i], factor); });
  }

  __device__ __forceinline__ static Floats<8> rounded(const Floats<8>& x) {
    return Piece::of(x).floats();
  }

  /// This thread's piece of a normalised row.
  __device__ __forceinline__ static Floats<8> normalised(const Floats<8>& x) {
    const auto own = [&](int i) { return x[i]; };
    const float sum =
        warp_fold<pieces_across>(arith::fla::chain(arith::fla::chunked_norm_run, own, own));
    return times(x, arith::fla::norm_factor(sum));
  }

  /// Normalises q and k, and puts k beta 2^gamma in W's place and v beta in U's.
  __device__ __forceinline__ void scale_rows() const {
    constexpr int together = 4;  // rows, whose shuffles overlap
#pragma unroll 1
    for (int first = thread_ / pieces_across; first < chunk; first += together * rows_at_once) {
      const auto row = [first](int i) { return first + i * rows_at_once; };
      std::array<Piece, together> q;
      std::array<Piece, together> k;
      std::array<Piece, together> v;
      Floats<together> beta;
      Floats<together> from_start;
      unrolled<together>([&](int i) {
        q[i] = std::bit_cast<Piece>(own_piece(record_->q, row(i)));
        k[i] = std::bit_cast<Piece>(own_piece(record_->k, row(i)));
        v[i] = std::bit_cast<Piece>(own_piece(record_->u, row(i)));
        beta[i] = record_->beta[row(i)];
        from_start[i] = record_->from_start[row(i)];
      });
      if (params_.problem.l2norm) {
        unrolled<together>([&](int i) {
          k[i] = Piece::of(normalised(k[i].floats()));
          own_piece(record_->k, row(i)) = std::bit_cast<uint4>(k[i]);
          own_piece(record_->q, row(i)) =
              std::bit_cast<uint4>(Piece::of(normalised(q[i].floats())));
        });
      }
      unrolled<together>([&](int i) {
        Floats<8> weighted = times(k[i].floats(), beta[i]);
        if (params_.plan.narrow_beta) weighted = rounded(weighted);
        own_piece(record_->w, row(i)) =
            std::bit_cast<uint4>(Piece::of(times(weighted, from_start[i])));
        own_piece(record_->u, row(i)) =
            std::bit_cast<uint4>(Piece::of(times(v[i].floats(), beta[i])));
      });
    }
  }

  /// Starts c = x k^T.
  __device__ __forceinline__ void start_scores(Accumulator& c, Tiles& x) const {
    std::array<Operand, tiles> rows;
    unrolled<tiles>([&](int i) { rows[i] = load_operand(x[i]); });
    begin_batch(rows);
    unrolled<tiles>(
        [&](int i) { start_product<T, Right::transposed>(c, rows[i], record_->k[i], i > 0); });
    end_batch();
  }

  const ChunkedParams& params_;
  Index head_;
  int thread_ = static_cast<int>(threadIdx.x % warpgroup_size);
  Record<tiles>* record_ = nullptr;
  int tokens_ = 0;
  std::array<std::uint32_t, 2> g_bits_{};  // in the first warp: a token of each half of the chunk
  std::array<std::uint32_t, 2> beta_bits_{};
};

}  // namespace lastbit::cuda::fla
