// The RMS norm of q and k and their rotation, in one launch and one pass. The first blocks take the
// rows of q, and the rest those of k. rows.cuh describes the two forms.
#include <bit>

#include "kernels/cuda/norm/norm.hpp"
#include "kernels/cuda/norm/rows.cuh"
#include "kernels/cuda/rope/usual.cuh"

namespace lastbit::cuda {
namespace {

using namespace norm;

struct NormRopeParams {
  NormRopeProblem problem;
  std::array<arith::NormPlan, 2> plans;
  std::array<Index, 2> rows;
  Index q_blocks;
  std::array<RowFinder, 2> finders;  ///< for the fast form
};

__global__ void __launch_bounds__(block_threads)
    norm_rope_kernel(const __grid_constant__ NormRopeParams params) {
  const RopeProblem& rope = params.problem.rope;
  const int which = blockIdx.x < params.q_blocks ? 0 : 1;
  const Index row = row_of_warp() - which * params.q_blocks * (block_threads / warp_size);
  if (row >= params.rows[which]) return;
  const View& x = rope.operands[which].in;
  const View& out = rope.operands[which].out;
  const View& weight = params.problem.weights[which];
  const arith::NormPlan& plan = params.plans[which];
  const Index b = row / x.shape[2] / rope.tokens;
  const Index t = row / x.shape[2] % rope.tokens;
  const Index x_start = x.flat_offset(row, 3);
  const Index out_start = out.flat_offset(row, 3);
  const float factor = row_factor(plan, x, x_start);

  arith::with_float_type(x.dtype, [&]<class T>(T) {
    const auto normed = [&](Index i) {
      const float value = arith::load(x, x_start + i * x.strides[3]);
      return arith::round_to<T>(
          plan.weighted<T>(value, factor, arith::load(weight, weight.offset(i))));
    };
    const auto entry = [&](const View& table, Index i) {
      return arith::load(table, table.offset(b, t, i));
    };
    const auto put = [&](Index i, float y) {
      arith::store(out, out_start + i * out.strides[3], y);
    };
    for (Index i = lane_index(); i < rope.pairs; i += warp_size) {
      const Index j = i + rope.pairs;
      const float first = normed(i);
      const float second = normed(j);
      put(i, arith::rotate_normed<T>(first, second, true, entry(rope.cos, i), entry(rope.sin, i)));
      put(j, arith::rotate_normed<T>(second, first, false, entry(rope.cos, j), entry(rope.sin, j)));
    }
    for (Index i = 2 * rope.pairs + lane_index(); i < x.shape[3]; i += warp_size) put(i, normed(i));
  });
}

/// In the fast form, half a warp takes this many rows, whose loads are all in flight together.
constexpr int rows_each = 2;

/// The rotated elements lie in the first vector of the first few lanes, and each lane's partners
/// are the vector of one other lane.
template <class T, int vectors>
__global__ void __launch_bounds__(fast_threads)
    fast_norm_rope_kernel(const __grid_constant__ NormRopeParams params) {
  using Vector = Packed<T, vector_size>;
  using Two = TwoLanes<T>;
  const RopeProblem& rope = params.problem.rope;
  const int which = blockIdx.x < params.q_blocks ? 0 : 1;
  const auto block = static_cast<unsigned>(blockIdx.x - which * params.q_blocks);
  const RopeOperand& operand = rope.operands[which];
  const int column = RowPlace::first_column();
  const auto pairs = static_cast<int>(rope.pairs);
  const bool rotates = column < 2 * pairs;
  const std::uint32_t sign = column < pairs ? Two::signs : 0;

  std::array<RowPart<T, vectors>, rows_each> xs{};
  std::array<Vector, rows_each> cosines{};
  std::array<Vector, rows_each> sines{};
  std::array<T*, rows_each> targets{};
#pragma unroll
  for (int turn = 0; turn < rows_each; ++turn) {
    const unsigned row = fast_row(block * rows_each + turn);
    if (row >= params.rows[which]) continue;
    const RowPlace place = params.finders[which].place(row);
    xs[turn] = load_part<vectors>(place.in<const T>(operand.in));
    targets[turn] = place.in<T>(operand.out);
    if (!rotates) continue;
    const auto entries = [&](const View& table) {
      return Vector::at(elements<const T>(table) + table.offset(place.outer, place.middle) +
                        column);
    };
    cosines[turn] = entries(rope.cos);
    sines[turn] = entries(rope.sin);
  }
  const auto weights = load_weights<vectors>(params.problem.weights[which]);
#pragma unroll
  for (int turn = 0; turn < rows_each; ++turn) {
    const auto y = normalise<T, vectors>(params.plans[which], xs[turn], weights);
    Vector front = Vector::of(y[0]);
#pragma unroll
    for (int i = 0; i < vector_size / 2; ++i) {  // `arith::rotate_normed`, two elements at a time
      std::uint32_t& own = front.words[i];
      const std::uint32_t partner = __shfl_xor_sync(all_lanes, own, pairs / vector_size);
      const std::uint32_t turned = Two::add_rn(Two::mul_rn(own, cosines[turn].words[i]),
                                               Two::mul_rn(partner ^ sign, sines[turn].words[i]));
      if (rotates) own = turned;
    }
    if (targets[turn] == nullptr) continue;
    front.put(targets[turn]);
    if constexpr (vectors == 2) store_floats(targets[turn] + vector_span, y[1]);
  }
}

bool takes_fast_form(const NormRopeProblem& problem, const std::array<arith::NormPlan, 2>& plans) {
  const RopeProblem& rope = problem.rope;
  for (int which = 0; which < 2; ++which) {
    const auto& [x, out] = rope.operands[which];
    if (!x.given()) continue;
    if (!has_fast_rows(x, out, plans[which]) || x.shape[3] != rope.operands[0].in.shape[3] ||
        !moves_in_groups(problem.weights[which], vector_size)) {
      return false;
    }
  }
  return std::has_single_bit(static_cast<std::uint64_t>(rope.pairs)) && rope.pairs >= vector_size &&
         2 * rope.pairs <= vector_span && moves_in_groups(rope.cos, vector_size) &&
         moves_in_groups(rope.sin, vector_size);
}

}  // namespace

void norm_rope(const NormRopeProblem& problem, const std::array<arith::NormPlan, 2>& plans,
               const Context& context) {
  const View& q = problem.rope.operands[0].in;
  const std::array rows{row_count(q), row_count(problem.rope.operands[1].in)};
  const Launcher launcher(q.device, context);
  std::array<RowFinder, 2> finders;
  const auto launch = [&](auto kernel, int threads, Index rows_in_block) {
    const Index q_blocks = ceil_div(rows[0], rows_in_block);
    launcher.launch(kernel, q_blocks + ceil_div(rows[1], rows_in_block), threads, 0,
                    NormRopeParams{problem, plans, rows, q_blocks, finders});
  };
  if (!takes_fast_form(problem, plans))
    return launch(norm_rope_kernel, block_threads, block_threads / warp_size);
  finders = {RowFinder::of(q), RowFinder::of(problem.rope.operands[1].in)};
  with_fast_shape(q, [&]<class T>(T, auto vectors) {
    launch(fast_norm_rope_kernel<T, vectors>, fast_threads, Index{rows_each} * rows_together);
  });
}

}  // namespace lastbit::cuda
