// RoPE for q and k in one launch, for any recipe, in FP32. A thread owns two groups of 8 lanes of
// one token, keeps their angles in registers, and walks a few heads. Shapes that do not split into
// aligned groups take the same code with one lane in each group.
#include "kernels/arith/rope_step.hpp"
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/cuda/rope/rope.hpp"
#include "kernels/cuda/rope/usual.cuh"

namespace lastbit::cuda {
namespace {

constexpr int wide_group = 8;
constexpr int walk_heads = 8;  // enough to pay for setting up the angles
constexpr int walkers_per_block = 128;
constexpr Index max_gpu_head_size = Index{1} << 29;  // lanes are counted in 32 bits

struct RopeParams {
  RopeProblem problem;
  arith::RopePass pass;
  int units;  ///< threads for each token: the rotating ones, then those that copy the other lanes
  int heads_per_thread;
  unsigned q_walks;  ///< how many threads it takes to walk all of q's heads
  unsigned walks;    ///< and those of q and k
};

/// The two groups of lanes that a thread holds.
template <int width>
struct Members {
  Floats<width> first;
  Floats<width> second;

  /// From (a0 b0 a1 b1 ...) to (a0 a1 ...), (b0 b1 ...).
  [[nodiscard]] __device__ Members unzipped() const {
    Members result;
#pragma unroll
    for (int i = 0; i < 2 * width; ++i) {
      (i % 2 == 0 ? result.first : result.second)[i / 2] = (i < width ? first : second)[i % width];
    }
    return result;
  }

  [[nodiscard]] __device__ Members zipped() const {
    Members result;
#pragma unroll
    for (int i = 0; i < 2 * width; ++i) {
      (i < width ? result.first : result.second)[i % width] = (i % 2 == 0 ? first : second)[i / 2];
    }
    return result;
  }
};

template <int width>
__device__ Members<width> load_entries(const RopeProblem& problem, const View& table, Index row,
                                       Index pair) {
  const auto [first, second] = problem.table_entries(pair);
  const bool adjacent = problem.recipe.pairing == Pairing::adjacent;
  if constexpr (width > 1) {
    if (problem.recipe.table == TableLayout::doubled && !adjacent) {
      const auto low = load_floats<width / 2>(table, row + first);
      const auto high = load_floats<width / 2>(table, row + second);
      Members<width> doubled;
#pragma unroll
      for (int i = 0; i < width; ++i) {
        doubled.first[i] = low[i / 2];
        doubled.second[i] = high[i / 2];
      }
      return doubled;
    }
  }
  const bool zipped = problem.recipe.table == TableLayout::lane && adjacent;
  const Index stride = problem.entry_stride(table);
  const Members<width> entries = arith::with_float_type(table.dtype, [&]<class T>(T) {
    const T* from = elements<const T>(table) + row;
    return Members<width>{load_floats<width>(from + first * stride),
                          load_floats<width>(from + (zipped ? first + width : second) * stride)};
  });
  return zipped ? entries.unzipped() : entries;
}

template <class Out, int width>
__device__ std::array<arith::PairAngles, width> load_angles(const RopeParams& params, Index b,
                                                            Index t, Index pair) {
  const RopeProblem& problem = params.problem;
  const auto cos =
      load_entries<width>(problem, problem.cos, problem.table_row(problem.cos, b, t), pair);
  const auto sin =
      load_entries<width>(problem, problem.sin, problem.table_row(problem.sin, b, t), pair);
  const auto entry = [&](float x) {
    return problem.recipe.round_tables ? arith::round_to<Out>(x) : x;
  };
  std::array<arith::PairAngles, width> angles;
#pragma unroll
  for (int i = 0; i < width; ++i) {
    angles[i] = params.pass.orient(
        {entry(cos.first[i]), entry(sin.first[i]), entry(cos.second[i]), entry(sin.second[i])});
  }
  return angles;
}

/// A thread's share: two groups of lanes of one token, in each of a few heads.
template <class In, class Out, int width>
struct Walk {
  Index b;
  Index t;
  int pair;       ///< the first of its pairs; past the rotated ones, it has lanes that pass through
  int heads = 0;  ///< none for a thread past the end
  const In* source;
  Out* target;
  Index source_gap;  ///< from the first group to the second
  Index target_gap;
  Index source_step;  ///< from one head to the next
  Index target_step;

  __device__ __forceinline__ explicit Walk(const RopeParams& params) {
    const RopeProblem& problem = params.problem;
    const Index thread = Index{blockIdx.x / params.walks} * walkers_per_block + threadIdx.x;
    const Index token = thread / params.units;
    const unsigned walk = blockIdx.x % params.walks;
    b = token / problem.tokens;
    t = token - b * problem.tokens;
    pair = static_cast<int>(thread - token * params.units) * width;
    const bool is_k = walk >= params.q_walks;
    const auto& [in, out] = problem.operands[is_k ? 1 : 0];
    const auto size = static_cast<int>(in.shape[3]);
    const Index first_head = Index{is_k ? walk - params.q_walks : walk} * params.heads_per_thread;
    if (b < problem.batch && 2 * pair < size) {
      heads = static_cast<int>(std::min<Index>(params.heads_per_thread, in.shape[2] - first_head));
    }
    const auto place = [&](const View& view, bool adjacent, Index& gap) {
      const auto [first, distance] = find_groups(problem, size, adjacent);
      const Index stride = width > 1 ? 1 : view.strides[3];
      gap = distance * stride;
      return view.offset(b, t, first_head) + first * stride;
    };
    source = elements<const In>(in) + place(in, problem.reads_adjacent(), source_gap);
    target = elements<Out>(out) + place(out, problem.writes_adjacent(), target_gap);
    source_step = in.strides[2];
    target_step = out.strides[2];
  }

  /// Loads the next head, if `head` is one of the thread's.
  __device__ __forceinline__ void load(int head, std::array<Packed<In, width>, 2>& groups) {
    if (head < heads)
      groups = {Packed<In, width>::at(source), Packed<In, width>::at(source + source_gap)};
    source += source_step;
  }

  __device__ __forceinline__ void store(const Packed<Out, width>& first,
                                        const Packed<Out, width>& second) {
    first.put(target);
    second.put(target + target_gap);
    target += target_step;
  }

 private:
  /// The first group's lane, and the second's distance from it. The lanes that pass through are
  /// shared out like halves, so that neighbouring threads touch neighbouring memory; an odd last
  /// one is done twice.
  [[nodiscard]] __device__ std::array<int, 2> find_groups(const RopeProblem& problem, int size,
                                                          bool adjacent) const {
    const auto pairs = static_cast<int>(problem.pairs);
    if (pair < pairs) {
      return {static_cast<int>(problem.rotated_start(size)) + (adjacent ? 2 * pair : pair),
              adjacent ? width : pairs};
    }
    const int first = static_cast<int>(problem.passed_start()) + pair - pairs;
    const int half = size / 2 - pairs;
    return pair - pairs < half ? std::array{first, half} : std::array{first + half, 0};
  }
};

template <class In, class Out, int width>
__global__ void __launch_bounds__(walkers_per_block, 5)
    rope_kernel(const __grid_constant__ RopeParams params) {
  const RopeProblem& problem = params.problem;
  Walk<In, Out, width> walk(params);
  if (walk.heads == 0) return;
  // Two heads are always on their way, from before the angles are fetched.
  std::array<std::array<Packed<In, width>, 2>, 2> queue{};
  walk.load(0, queue[0]);
  walk.load(1, queue[1]);
  const bool in_table = problem.has_table_row(walk.b, walk.t);
  const bool rotates = in_table && walk.pair < problem.pairs;
  std::array<arith::PairAngles, width> angles{};
  if (rotates) angles = load_angles<Out, width>(params, walk.b, walk.t, walk.pair);
  const float added = in_table ? params.pass.zero_for_passed : arith::quiet_nan();

  const auto walk_all = [&]<class Mode>(Mode) {
    const auto turn = [&](int head, std::array<Packed<In, width>, 2>& loaded) {
      Members<width> x{loaded[0].floats(), loaded[1].floats()};
      walk.load(head + 2, loaded);
      if (rotates) {
        if (problem.reads_adjacent()) x = x.unzipped();
#pragma unroll
        for (int i = 0; i < width; ++i)
          params.pass.rotate<Out, Mode::value>(x.first[i], x.second[i], angles[i]);
        if (problem.writes_adjacent()) x = x.zipped();
      } else {
#pragma unroll
        for (int i = 0; i < width; ++i) {
          x.first[i] = arith::add_rn(arith::round_to<Out>(x.first[i]), added);
          x.second[i] = arith::add_rn(arith::round_to<Out>(x.second[i]), added);
        }
      }
      walk.store(Packed<Out, width>::of(x.first), Packed<Out, width>::of(x.second));
    };
#pragma unroll 1
    for (int head = 0; head < walk.heads; head += 2) {
      turn(head, queue[0]);
      if (head + 1 < walk.heads) turn(head + 1, queue[1]);
    }
  };
  if constexpr (sizeof(In) < sizeof(Out)) {  // no other rounding promotes
    walk_all(std::integral_constant<Rounding, Rounding::step>{});
  } else {
    arith::with_rounding(params.pass.rounding, walk_all);
  }
}

bool splits_into_groups(const RopeProblem& problem) {
  const int entries = problem.recipe.table == TableLayout::lane ? 2 * wide_group : wide_group;
  bool splits = moves_in_groups(problem.cos, entries) && moves_in_groups(problem.sin, entries);
  for (const auto& [in, out] : problem.operands) {
    splits = splits && moves_in_groups(in, 2 * wide_group) && moves_in_groups(out, 2 * wide_group);
  }
  return splits;
}

/// All the operands that are given have one dtype.
void launch(const Launcher& launcher, const RopeProblem& problem) {
  const View& q = problem.operands[0].in;
  const View& k = problem.operands[1].in;
  if (const Index size = std::max(q.shape[3], k.shape[3]); size > max_gpu_head_size) {
    throw ValueError("q or k: got a head size of " + std::to_string(size) +
                     ", wanted at most 2^29 on a GPU");
  }
  const Index tokens = problem.batch * problem.tokens;
  const int width = splits_into_groups(problem) ? wide_group : 1;
  if (width > 1 && launch_common_rope(launcher, problem)) return;
  const auto units = static_cast<int>(ceil_div(std::max(q.shape[3], k.shape[3]), 2 * width));
  const Index tiles = ceil_div(tokens * units, walkers_per_block);
  // A short input needs more blocks more than it needs to share angles between heads.
  const int heads_per_thread = tiles < 64 ? 1 : walk_heads;
  const Index q_walks = ceil_div(q.shape[2], heads_per_thread);
  const Index walks = q_walks + ceil_div(k.shape[2], heads_per_thread);
  const RopeParams params{
      problem,          arith::RopePass::of(problem),   units,
      heads_per_thread, static_cast<unsigned>(q_walks), static_cast<unsigned>(walks)};

  arith::with_float_type(q.dtype, [&]<class In>(In) {
    arith::with_float_type(problem.operands[0].out.dtype, [&]<class Out>(Out) {
      // Promotion only ever leads to FP32, and its gradient back from there.
      if constexpr (std::is_same_v<In, Out> || sizeof(In) != sizeof(Out)) {
        auto* kernel = width == 1 ? rope_kernel<In, Out, 1> : rope_kernel<In, Out, wide_group>;
        launcher.launch(kernel, tiles * walks, walkers_per_block, 0, params);
      }
    });
  });
}

}  // namespace

void rope(const RopeProblem& problem, const Context& context) {
  const auto& [q, k] = problem.operands;
  const Launcher launcher(q.in.device, context);
  if (!k.in.given() || (k.in.dtype == q.in.dtype && k.out.dtype == q.out.dtype)) {
    return launch(launcher, problem);
  }
  for (const RopeOperand& operand : problem.operands) {
    RopeProblem alone = problem;
    alone.operands = {operand, {}};
    launch(launcher, alone);
  }
}

}  // namespace lastbit::cuda
