// The second kernel. The state's columns never mix, so a warpgroup takes 64 of them through one
// sequence's records. It works on transposes:
//
//   delta^T = U^T - S^T W^T;   out^T = S^T q^T + delta^T scores^T;   S^T = S^T + delta^T k
//
// That makes the state and delta left operands, which stay in registers from chunk to chunk.
#include "kernels/cuda/common/bulk_copy.cuh"
#include "kernels/cuda/gdn/fla/chunked.cuh"

namespace lastbit::cuda::fla {
namespace {

using arith::mul_rn;

constexpr int stages = 3;

template <int tiles>
struct ScanShared {
  std::array<Record<tiles>, stages> records;
  std::array<BulkCopy<1>, stages> copies;
};

template <class T, int tiles>
class Scan {
 public:
  __device__ Scan(const ChunkedParams& params, Index n, Index head, int column_tile)
      : params_(params), n_(n), head_(head), column_tile_(column_tile) {}

  __device__ __forceinline__ void run(const Sequence& sequence, const Span& span) {
    const GdnProblem& problem = params_.problem;
    const Index heads = problem.sizes.value_heads;
    const auto chunks = static_cast<int>(span.chunks);
    const auto* records =
        static_cast<const Record<tiles>*>(params_.records) + span.first_record * heads + head_;
    const auto send_for = [&](int c) {
      if (threadIdx.x != 0 || c >= chunks) return;
      shared_.copies[c % stages].start(0, &shared_.records[c % stages], records + c * heads, 1);
    };
    if (threadIdx.x == 0) {
      for (auto& copy : shared_.copies) copy.init();
    }
    __syncthreads();
    for (int c = 0; c < stages; ++c) send_for(c);

    const bool starts = span.first_chunk == 0;
    load_state(starts ? problem.in.initial_state : params_.carry,
               starts ? problem.slot(n_) : span.carry_in);
    const View& out = problem.out.out;
    Index done = span.first_chunk * chunk;
    T* first_out = elements<T>(out) + out.offset(sequence.row, sequence.start, head_,
                                                 column_tile_ * tile_size + 16 * warp_in_group());
#pragma unroll 1
    for (int c = 0; c < chunks; ++c, done += chunk) {
      const auto tokens = static_cast<int>(std::min<Index>(sequence.length - done, Index{chunk}));
      Record<tiles>& record = shared_.records[c % stages];
      shared_.copies[c % stages].wait(c / stages);
      const Output output = by_tokens(step(record, tokens), record.u[column_tile_]);
      __syncthreads();
      send_for(c + stages);
      store_output(output, first_out + done * out.strides[1], tokens);
    }
    const bool ends = done >= sequence.length;
    store_state(ends ? problem.out.final_state : params_.carry,
                ends ? problem.slot(n_) : span.carry_out);
  }

 private:
  /// Eight columns of the output, for the tokens lane / 2, and 16, 32 and 48 after it.
  using Output = std::array<Packed<T, 8>, 4>;

  /// Calls `visit(value, offset)` for this thread's share of a state in `view`.
  template <class Visit>
  __device__ __forceinline__ void for_state(const View& view, Index slot, const Visit& visit) {
    const Index first = view.offset(slot, head_, col_of(0),
                                    column_tile_ * tile_size + 16 * warp_in_group() + row_of(0));
#pragma unroll
    for (int i = 0; i < 32 * tiles; ++i) {
      const int key = i / 4 * 8 + i % 2;
      visit(state_[i / 32][i / 8 % 4][i % 8],
            first + key * view.strides[2] + (i & 2) * 4 * view.strides[3]);
    }
  }

  __device__ __forceinline__ void load_state(const View& view, Index slot) {
    state_ = {};
    if (!view.given()) return;
    arith::with_float_type(view.dtype, [&]<class Stored>(Stored) {
      for_state(view, slot, [&](float& x, Index offset) {
        x = arith::add_rn(arith::widen(elements<const Stored>(view)[offset]), 0);
      });
    });
  }

  __device__ __forceinline__ void store_state(const View& view, Index slot) {
    if (!view.given()) return;
    for_state(view, slot, [&](float x, Index offset) { elements<float>(view)[offset] = x; });
  }

  /// Each element of x, whose columns are tokens, becomes `value(element, its token's factor)`.
  template <class Value>
  __device__ __forceinline__ static void scale_tokens(Accumulator& x, const Floats<chunk>& factors,
                                                      const Value& value) {
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const Floats<2> pair = load_floats<2>(&factors[2 * i + col_of(0)]);
#pragma unroll
      for (int j = i; j < i + 4; ++j) x[j / 8][j % 8] = value(x[j / 8][j % 8], pair[j % 2]);
    }
  }

  /// Takes the state through one chunk, and returns the output. Each batch of products runs while
  /// the threads work on the batch before.
  __device__ __forceinline__ Operand step(Record<tiles>& record, int tokens) {
    std::array<Operand, tiles> rounded_state;
    unrolled<tiles>([&](int i) { rounded_state[i] = pack<T>(state_[i]); });
    const auto start_reading = [&](Accumulator& c, const std::array<SharedTile, tiles>& rows) {
      begin_batch(rounded_state);
      unrolled<tiles>(
          [&](int i) { start_product<T, Right::transposed>(c, rounded_state[i], rows[i], i > 0); });
      end_batch();
    };
    Accumulator delta;
    start_reading(delta, record.w);
    const float decay = record.from_start[tokens - 1];
#pragma unroll
    for (int i = 0; i < 32 * tiles; ++i) {
      float& x = state_[i / 32][i / 8 % 4][i % 8];
      x = mul_rn(x, decay);
    }
    const Operand u = load_operand<true>(record.u[column_tile_]);
    wait_for_batches(delta);

    Accumulator out;
    start_reading(out, record.q);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      delta[i / 8][i % 8] = arith::sub_rn(unpack<T>(u[i / 8])[i % 8], delta[i / 8][i % 8]);
    }
    Operand rounded_delta = pack<T>(delta);
    scale_tokens(delta, record.to_end, [](float x, float factor) { return mul_rn(x, factor); });
    Operand decayed_delta = pack<T>(delta);
    wait_for_batches(out, decayed_delta, rounded_delta);

    begin_batch(state_);
    unrolled<tiles>([&](int i) {
      start_product<T, Right::as_stored>(state_[i], decayed_delta, record.k[i], true);
    });
    end_batch();
    scale_tokens(out, record.from_start, [scale = params_.plan.scale](float x, float factor) {
      return mul_rn(mul_rn(x, factor), scale);
    });
    begin_batch(rounded_delta, out);
    start_product<T, Right::transposed>(out, rounded_delta, record.scores, true);
    end_batch();
    wait_for_batches(out, state_);
    return pack<T>(out);
  }

  /// Transposes the warp's 16 columns of the output through its own columns of `tile`.
  __device__ __forceinline__ static Output by_tokens(const Operand& x, SharedTile& tile) {
    store_operand<true>(tile, x);
    __syncwarp();
    Output output;
    unrolled<4>([&](int i) {
      output[i] = Packed<T, 8>::at(reinterpret_cast<const T*>(
          &tile.piece(16 * i + lane_index() / 2, 2 * warp_in_group() + lane_index() % 2)));
    });
    return output;
  }

  __device__ __forceinline__ void store_output(const Output& output, T* first, int tokens) const {
    const View& view = params_.problem.out.out;
    unrolled<4>([&](int i) {
      const int t = 16 * i + lane_index() / 2;
      if (t >= tokens) return;
      T* to = first + t * view.strides[1] + lane_index() % 2 * 8 * view.strides[3];
      if (params_.out_grouped) return output[i].put(to);
      unrolled<8>([&](int j) {
        to[j * view.strides[3]] = {
            static_cast<std::uint16_t>(output[i].words[j / 2] >> j % 2 * 16)};
      });
    });
  }

  const ChunkedParams& params_;
  Index n_;
  Index head_;
  int column_tile_;
  std::array<Accumulator, tiles> state_;  // transposed: 64 of V by K
  ScanShared<tiles>& shared_ = shared_as<ScanShared<tiles>>();
};

template <class T, int tiles>
__global__ void __launch_bounds__(tiles* warpgroup_size)
    scan_kernel(const __grid_constant__ ChunkedParams params) {
  const GdnProblem& problem = params.problem;
  const auto heads = static_cast<unsigned>(problem.sizes.value_heads);
  const auto warpgroups = static_cast<int>(blockDim.x / warpgroup_size);
  const unsigned blocks_across = tiles / warpgroups;
  const auto first_tile = static_cast<int>(blockIdx.x % blocks_across);
  const Index head = blockIdx.x / blocks_across % heads;
  const Index n = params.segment.first_sequence + blockIdx.x / blocks_across / heads;
  const Sequence sequence = problem.sequence(n);
  const Span span = params.segment.span(n);
  const bool first_segment = params.segment.first_chunk == 0;
  if (!problem.takes(sequence.length)) return;
  if (!has_slot(problem, n)) {
    if (first_segment) {
      fill_missing_output(problem, n, head, first_tile * tile_size, warpgroups * tile_size);
    }
  } else if (span.chunks > 0 || (sequence.length == 0 && first_segment)) {
    // With no tokens, this turns the initial state into the final one.
    Scan<T, tiles>(params, n, head, first_tile + static_cast<int>(threadIdx.x / warpgroup_size))
        .run(sequence, span);
  }
}

}  // namespace

void launch_scan(const Launcher& launcher, const ChunkedParams& params) {
  const GdnProblem& problem = params.problem;
  const Index heads = params.segment.sequences * problem.sizes.value_heads;
  with_shape(problem, [&]<class T>(T, auto tiles) {
    // A block for each warpgroup is faster while they all fit, but reads each record twice.
    const bool apart = heads * tiles <= multiprocessor_count(problem.in.q.device);
    launcher.launch(scan_kernel<T, tiles>, apart ? heads * tiles : heads,
                    apart ? warpgroup_size : tiles * warpgroup_size, sizeof(ScanShared<tiles>),
                    params);
  });
}

}  // namespace lastbit::cuda::fla
