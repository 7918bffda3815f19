// The chunked rule's second kernel. The state's columns never mix, so a block keeps some of them in
// shared memory and takes them through one sequence's records:
//
//   delta = U - W S;   out = q S + scores delta;   S = S decay + k^T delta
//
// *State warps* do the two large products, and *helper warps* the rest. For one chunk:
//
//     state warps:    | [W; q] S, a tile at a time | delta | k^T delta, new S        |
//     helper warps:   | refill the stages                  | scores delta, store out |
#include <limits>

#include "kernels/cuda/gdn/prefill/scan_helper.cuh"
#include "kernels/cuda/gdn/prefill/scan_lone.cuh"
#include "kernels/cuda/gdn/prefill/scan_state.cuh"

namespace lastbit::cuda {
namespace {

/// One block's columns of one head of one sequence.
template <class Own, bool lone>
class Scan {
 public:
  __device__ Scan(const ChunkedParams& params, Index n, Index head, int first_col)
      : params_(params), n_(n), head_(head), first_col_(first_col) {}

  __device__ __forceinline__ void run(const Sequence& sequence, const Span& span) {
    if (threadIdx.x == 0) {
      for (auto& copy : shared_.stage_copies) copy.init();
      shared_.scores_copy.init();
    }
    __syncthreads();
    const Index done = span.first_chunk * params_.plan.chunk;
    const float* record =
        params_.record_at(span.first_record * params_.problem.sizes.value_heads + head_);
    const auto chunks = static_cast<int>(span.chunks);
    const Index out_offset =
        params_.problem.out.out.offset(sequence.row, sequence.start + done, head_);
    if (threadIdx.x >= Own::state_threads) {
      if constexpr (!lone) {
        HelperThread<Own>(params_, record, chunks, first_col_)
            .run(out_offset, sequence.length - done);
      }
      return;
    }
    load_state(span.first_chunk == 0 ? -1 : span.carry_in);
    Barriers<Own>::state_written().sync();
    if constexpr (lone) {
      LoneThread<Own>(params_, first_col_).run(record, chunks, out_offset, sequence.length - done);
    } else {
      const Index batch_head = params_.problem.batch_head(sequence.row, head_);
      StateThread<Own>(params_, params_.plan.products.last_update_term(batch_head))
          .run(record, chunks, first_col_);
    }
    const bool ends_here = done + span.chunks * params_.plan.chunk >= sequence.length;
    store_state(ends_here ? -1 : span.carry_out);
  }

 private:
  /// Calls `visit(row, col)` for this thread's share of the block's state, 4 columns at a time.
  template <class Visit>
  __device__ __forceinline__ void for_own_state(const Visit& visit) const {
    constexpr int threads_per_row = Own::cols / 4;
    const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
    for (int row = thread / threads_per_row; row < params_.record.key_cols;
         row += Own::state_threads / threads_per_row) {
      visit(row, thread % threads_per_row * 4);
    }
  }

  /// The block's first column of the state in a carry slot.
  [[nodiscard]] __device__ float* carried(Index slot) const {
    const Index matrix = slot * params_.problem.sizes.value_heads + head_;
    return params_.carry + matrix * params_.record.state_floats() + first_col_;
  }

  /// From a carry slot, or with a negative one from the initial state.
  __device__ __forceinline__ void load_state(Index carry_slot) {
    const View& view = params_.problem.in.initial_state;
    const Index start = view.offset(params_.problem.slot(n_), head_);
    const bool direct = params_.states_grouped && view.dtype == DType::float32;
    const float* carry = carried(carry_slot);
    for_own_state([&](int row, int col) {
      float* to = &shared_.state()[row][col];
      const Index offset = start + row * view.strides[2];
      if (carry_slot >= 0) {
        copy_async(to, carry + row * params_.record.value_cols + col);
      } else if (row >= view.shape[2] || first_col_ + col >= view.shape[3]) {
        // This is padding, or no state was given, which leaves the view's shape all zeros.
        store_floats(to, Floats<4>{});
      } else if (direct) {
        copy_async(to, elements<const float>(view) + offset + first_col_ + col);
      } else {
        store_floats(to, load_columns<4>(view, offset, first_col_ + col, false));
      }
    });
    wait_for_own_copies();
  }

  /// To a carry slot, or with a negative one to the final state.
  __device__ __forceinline__ void store_state(Index carry_slot) const {
    const View& view = params_.problem.out.final_state;
    const Index start = view.offset(params_.problem.slot(n_), head_);
    float* carry = carried(carry_slot);
    for_own_state([&](int row, int col) {
      const Floats<4> x = load_floats<4>(&shared_.state()[row][col]);
      if (carry_slot >= 0) {
        store_floats(carry + row * params_.record.value_cols + col, x);
      } else if (row < view.shape[2]) {  // never, if no final state is wanted
        store_tile(view, start + row * view.strides[2], 0, first_col_ + col, 1,
                   params_.states_grouped, Tile<1, 4>{x});
      }
    });
  }

  const ChunkedParams& params_;
  Index n_;
  Index head_;
  int first_col_;
  ScanShared<Own>& shared_ = shared_as<ScanShared<Own>>();
};

/// How many blocks are meant to share a multiprocessor.
template <class Own>
constexpr int blocks_together = Own::cols == 32 && Own::stages == 2 ? 2 : 1;

/// With `lone` it scans only a lone head, and without it all the others.
template <class Own, bool lone = false>
__global__ void __launch_bounds__(Own::threads, blocks_together<Own>)
    scan_kernel(const __grid_constant__ ChunkedParams params) {
  constexpr int cols = Own::cols;
  const GdnProblem& problem = params.problem;
  const auto blocks_across = static_cast<unsigned>(ceil_div(problem.sizes.value_size, cols));
  const auto heads = static_cast<unsigned>(problem.sizes.value_heads);
  const auto first_col = static_cast<int>(blockIdx.x % blocks_across * cols);
  const Index head = blockIdx.x / blocks_across % heads;
  const Index n = params.segment.first_sequence + blockIdx.x / blocks_across / heads;
  const Sequence sequence = problem.sequence(n);
  const Span span = params.segment.span(n);
  const bool first_segment = params.segment.first_chunk == 0;
  if (!problem.takes(sequence.length)) return;
  if (params.plan.products.is_lone_head(params.problem.batch_head(sequence.row, head)) != lone)
    return;
  if (!has_slot(problem, n)) {
    if (first_segment) fill_missing_output(problem, n, head, first_col, cols);
  } else if (span.chunks > 0 || (sequence.length == 0 && first_segment)) {
    // With no tokens, this turns the initial state into the final one.
    Scan<Own, lone>(params, n, head, first_col).run(sequence, span);
  }
}

/// One way to launch a segment's scan.
struct Choice {
  void (*kernel)(ChunkedParams);
  Index blocks;
  int threads;
  std::size_t shared_bytes;
  Index cost;
};

/// `cycles` is about what a multiprocessor of an H100 takes over a chunk, in hundreds.
template <class Own>
Choice choice_of(const ChunkedParams& params, int cycles) {
  constexpr int together = blocks_together<Own>;
  const GdnSizes& sizes = params.problem.sizes;
  const int device = params.problem.in.q.device;
  const std::size_t bytes = ScanShared<Own>::bytes(params.record);
  const bool fits =
      params.record.value_cols % Own::cols == 0 && blocks_that_fit(device, bytes) >= together;
  const Index each = sizes.value_heads * ceil_div(sizes.value_size, Own::cols);
  const Index blocks = params.segment.sequences * each;
  // A packed segment may be all one sequence.
  const Index busy = params.segment.chunk_starts == nullptr ? blocks : each;
  const Index waves = ceil_div(busy, Index{together} * multiprocessor_count(device));
  return {scan_kernel<Own>, blocks, Own::threads, bytes,
          fits ? waves * cycles : std::numeric_limits<Index>::max()};
}

}  // namespace

void launch_scan(const Launcher& launcher, const ChunkedParams& params) {
  // Wider blocks do more arithmetic for each load, and narrower ones fill the GPU sooner. The first
  // form is for GPUs with too little shared memory for the others.
  const Choice best =
      std::min({choice_of<Tiling<16, 2>>(params, 90), choice_of<Tiling<16, 3>>(params, 68),
                choice_of<Tiling<32, 3>>(params, 110), choice_of<Tiling<32, 2>>(params, 205),
                choice_of<Tiling<widest_scan, 2>>(params, 395)},
               [](const Choice& a, const Choice& b) { return a.cost < b.cost; });
  launcher.launch(best.kernel, best.blocks, best.threads, best.shared_bytes, params);

  const GdnSizes& sizes = params.problem.sizes;
  const Index last_sequence = params.segment.first_sequence + params.segment.sequences - 1;
  const Index last_row = std::min(last_sequence, sizes.batch - 1);
  if (params.plan.products.is_lone_head(
          params.problem.batch_head(last_row, sizes.value_heads - 1))) {
    using Narrowest = Tiling<16, 2>;
    const Choice grid = choice_of<Narrowest>(params, 0);
    launcher.launch(scan_kernel<Narrowest, true>, grid.blocks, grid.threads, grid.shared_bytes,
                    params);
  }
}

}  // namespace lastbit::cuda
