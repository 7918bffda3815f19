// Cuts a backward call into windows, and queues the kernels for each. window.cuh has the plan.
#include "kernels/cuda/gdn/backward/backward.hpp"

#include "kernels/cuda/gdn/backward/window.cuh"
#include "kernels/cuda/gdn/sequences.cuh"

namespace lastbit::cuda {
namespace {

using namespace backward;

/// The size of the even pieces, `most` at most, that `count` splits into.
Index even_piece(Index count, Index most) { return ceil_div(count, ceil_div(count, most)); }

/// How the chunks of all sequences, laid end to end, are cut.
struct Cut {
  Index chunks;
  Index each;  ///< chunks in a window
  bool splits_sequences;

  [[nodiscard]] Index windows() const { return std::max<Index>(ceil_div(chunks, each), 1); }
};

Cut cut_work(const GdnProblem& problem, Index most) {
  const GdnSizes& sizes = problem.sizes;
  const Index per_row = ceil_div(sizes.tokens, chunk);
  if (per_row == 0) return {0, 1, false};
  const bool packed = problem.in.cu_seqlens.given();
  // Packed lengths are on the GPU; each sequence can add at most one partial chunk.
  const Index chunks = packed ? std::min(sizes.tokens, sizes.tokens / chunk + sizes.sequences)
                              : sizes.batch * per_row;
  if (packed || per_row > most) return {chunks, even_piece(chunks, most), chunks > most};
  return {chunks, per_row * even_piece(sizes.batch, most / per_row), false};
}

void move_to(Window& window, const Cut& cut, Index number) {
  const GdnSizes& sizes = window.problem.sizes;
  window.number = number;
  window.begin = number * cut.each;
  window.end = std::min(window.begin + cut.each, cut.chunks);
  window.sequences = sizes.sequences;
  if (window.chunk_starts != nullptr || cut.chunks == 0) return;
  const Index per_row = ceil_div(sizes.tokens, chunk);
  window.first_sequence = window.begin / per_row;
  window.sequences = ceil_div(window.end, per_row) - window.first_sequence;
}

/// Bad offsets have become empty sequences, which leave the tokens' gradients unwritten.
__global__ void __launch_bounds__(block_threads)
    bad_packing_kernel(const __grid_constant__ Window window) {
  if (window.chunk_starts[window.problem.sizes.sequences] > 0) return;
  const auto fill = [](const View& view) {
    for (Index i = threadIdx.x; view.given() && i < view.size(); i += block_threads) {
      arith::store(view, view.flat_offset(i, view.ndim), arith::quiet_nan());
    }
  };
  const GdnGradients& gradients = window.problem.gradients;
  for (const View* view :
       {&gradients.q, &gradients.k, &gradients.v, &gradients.g, &gradients.beta}) {
    fill(*view);
  }
  if (window.problem.sizes.tokens > 0) fill(gradients.initial_state);
}

}  // namespace

void chunked_gdn_backward(const GdnBackwardProblem& problem, const arith::GdnPlan& plan,
                          const Context& context, Index scratch_bytes) {
  const GdnSizes& sizes = problem.sizes;
  const auto padded = [](Index size) {
    return static_cast<int>(ceil_div(size, tile_cols)) * tile_cols;
  };
  const GdnGradients& gradients = problem.gradients;
  Window window{problem,      plan,
                problem.in.q, problem.in.k,
                problem.in.v, problem.out.out,
                gradients.q,  gradients.k,
                gradients.v,  {nullptr, padded(sizes.key_size), padded(sizes.value_size)}};
  window.orders = arith::gradient_orders(plan, problem, sizes.tokens);
  const Index chunk_floats = sizes.value_heads * window.first_record.floats();
  const Cut cut =
      cut_work(problem, std::max<Index>(scratch_bytes / Index{sizeof(float)} / chunk_floats, 1));

  const int device = problem.in.q.device;
  Launcher launcher(device, context);
  const Index checkpoints = cut.splits_sequences ? cut.windows() + 1 : 0;
  const Index floats =
      cut.each * chunk_floats + checkpoints * sizes.value_heads * sizes.key_size * sizes.value_size;
  const std::size_t offset_bytes = packing_bytes(problem);
  auto* scratch = static_cast<char*>(launcher.scratch(offset_bytes + floats * sizeof(float)));
  window.first_record.data = reinterpret_cast<float*>(scratch + offset_bytes);
  window.checkpoints =
      View::contiguous(window.first_record.data + cut.each * chunk_floats, DType::float32,
                       {checkpoints, sizes.value_heads, sizes.key_size, sizes.value_size}, device);
  if (offset_bytes > 0) {
    GdnProblem packed = problem;
    packed.out.out =
        View::contiguous(nullptr, DType::float32, {0}, device);  // none to fill with NaN
    window.chunk_starts = check_packing(launcher, packed, chunk, scratch);
    window.problem.in.cu_seqlens = packed.in.cu_seqlens;
  }

  window.for_checkpoint = true;
  for (Index number = 0; cut.splits_sequences && number + 1 < cut.windows(); ++number) {
    move_to(window, cut, number);
    launch_prepare(launcher, window);
    launch_scan(launcher, window);
  }
  window.for_checkpoint = false;
  for (Index number = cut.windows() - 1; number >= 0; --number) {
    move_to(window, cut, number);
    launch_prepare(launcher, window);
    launch_scan(launcher, window);
    launch_finish(launcher, window);
  }
  if (offset_bytes > 0) launcher.launch(bad_packing_kernel, 1, block_threads, 0, window);
}

}  // namespace lastbit::cuda
