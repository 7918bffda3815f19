// The RoPE twin. A token's angles are gathered once, and each head is turned in FP32 buffers that
// hold the pairs' first members and then their second members.
#include <span>
#include <vector>

#include "kernels/arith/rope_step.hpp"
#include "kernels/cpu/common/matrix.hpp"
#include "kernels/cpu/rope/rope.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"
#include "support/prefetch.hpp"

namespace lastbit::cpu {
namespace {

class Rotator {
 public:
  Rotator(const RopeProblem& problem, const RopeOperand& operand)
      : problem_(problem),
        pass_(arith::RopePass::of(problem)),
        in_(operand.in),
        out_(operand.out),
        pairs_(problem.pairs),
        lanes_(in_.shape[3]),
        members_(2 * pairs_),
        table_(2, problem.cos.shape[problem.cos.ndim - 1]),
        angles_(4, pairs_) {}

  void turn_token(Index b, Index t) {
    gather_angles(b, t);
    const Index size = in_.shape[3];
    for (Index h = 0; h < in_.shape[2]; ++h) {
      if (t + 1 < problem_.tokens) prefetch_row(in_, in_.offset(b, t + 1, h));
      load_row(in_, in_.offset(b, t, h), in_.strides[3], size, lanes_.data());
      turn(lanes_.data() + problem_.rotated_start(size));
      if (pass_.backward) {
        for (float& x : std::span(lanes_).subspan(problem_.passed_start(), size - 2 * pairs_)) {
          x = arith::add_rn(arith::round_to(out_.dtype, x), pass_.zero_for_passed);
        }
      }
      store_row(out_, out_.offset(b, t, h), out_.strides[3], size, lanes_.data());
    }
  }

 private:
  void gather_angles(Index b, Index t) {
    for (const auto& [table, row] :
         {std::pair{&problem_.cos, table_[0]}, {&problem_.sin, table_[1]}}) {
      load_row(*table, problem_.table_row(*table, b, t), problem_.entry_stride(*table), table_.cols,
               row);
      if (!problem_.recipe.round_tables) continue;
      for (float& entry : std::span(row, table_.cols)) entry = arith::round_to(out_.dtype, entry);
    }
    for (Index i = 0; i < pairs_; ++i) {
      const auto [first, second] = problem_.table_entries(i);
      const arith::PairAngles pair =
          pass_.orient({table_[0][first], table_[1][first], table_[0][second], table_[1][second]});
      angles_[0][i] = pair.cos_first;
      angles_[1][i] = pair.sin_first;
      angles_[2][i] = pair.cos_second;
      angles_[3][i] = pair.sin_second;
    }
  }

  void turn(float* lanes) {
    if (problem_.recipe.pairing == Pairing::half) return rotate(lanes);
    for (Index i = 0; i < pairs_; ++i) {
      const auto [first, second] = pair_lanes(problem_.reads_adjacent(), i, pairs_);
      members_[i] = lanes[first];
      members_[pairs_ + i] = lanes[second];
    }
    rotate(members_.data());
    for (Index i = 0; i < pairs_; ++i) {
      const auto [first, second] = pair_lanes(problem_.writes_adjacent(), i, pairs_);
      lanes[first] = members_[i];
      lanes[second] = members_[pairs_ + i];
    }
  }

  void rotate(float* members) const {
    arith::with_float_type(out_.dtype, [&]<class Out>(Out) {
      arith::with_rounding(pass_.rounding, [&]<class Mode>(Mode) {
        vectorised(
            [&] { rotate_pairs<Out, Mode::value>(pass_, members, members + pairs_, angles_); });
      });
    });
  }

  template <class Out, Rounding rounding>
  static void rotate_pairs(arith::RopePass pass, float* __restrict first, float* __restrict second,
                           Block angles) {
    for (int i = 0; i < angles.cols; ++i) {
      pass.rotate<Out, rounding>(first[i], second[i],
                                 {angles[0][i], angles[1][i], angles[2][i], angles[3][i]});
    }
  }

  const RopeProblem& problem_;
  arith::RopePass pass_;
  const View& in_;
  const View& out_;
  Index pairs_;
  std::vector<float> lanes_;
  std::vector<float> members_;
  Matrix table_;   // a token's cos and sin rows
  Matrix angles_;  // a row for each field of PairAngles
};

}  // namespace

void rope(const RopeProblem& problem, const Context& context) {
  for (const RopeOperand& operand : problem.operands) {
    if (!operand.in.given() || operand.in.size() == 0) continue;
    const auto cost = static_cast<double>(operand.in.shape[2] * operand.in.shape[3]);
    parallel_for(problem.batch * problem.tokens, cost, context,
                 [&](Index begin, Index end, Ticker&) {
                   Rotator rotator(problem, operand);
                   for (Index token = begin; token < end; ++token) {
                     rotator.turn_token(token / problem.tokens, token % problem.tokens);
                   }
                 });
  }
}

}  // namespace lastbit::cpu
