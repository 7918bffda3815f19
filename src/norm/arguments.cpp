#include "src/norm/arguments.hpp"

#include <cmath>

#include "src/common/layouts.hpp"
#include "src/rope/arguments.hpp"

namespace lastbit {
namespace {

void check_options(double eps, NormRounding rounding, Profile profile) {
  if (!std::isfinite(eps) || eps < 0) fail("eps: got ", eps, ", wanted a finite number, 0 or more");
  require_enum("rounding", rounding);
  require_enum("profile", profile);
}

void check_weight(const Argument& x, const Argument& weight, Floats floats) {
  require_given({weight});
  require_floats({weight}, floats);
  require_one_device({x, weight});
  const Index size = x.view.shape[x.view.ndim - 1];
  if (size < 1 || size > max_norm_size) {
    fail(x.name, ": got a last axis of ", size, ", wanted 1 to ", max_norm_size);
  }
  require_shape(weight, {size}, "one for each element of a head");
}

}  // namespace

GatedNormProblem gated_norm_problem(const GatedNormInputs& in, const View& out,
                                    const GatedNormOptions& options, Floats floats) {
  check_options(options.eps, options.rounding, options.profile);
  require_enum("activation", options.activation);
  const Arguments arrays{{"x", in.x}, {"gate", in.gate}, {"out", out}};
  require_given(arrays);
  require_floats(arrays, floats);
  require_one_device(arrays);
  if (in.x.ndim < 1 || in.x.ndim > 4) {
    fail("x: got shape ", shape_of(in.x), ", wanted 1 to 4 axes, such as [B, T, H, D]");
  }
  require_shape({"gate", in.gate}, shape_of(in.x), "x's shape");
  require_shape({"out", out}, shape_of(in.x), "x's shape");
  check_weight({"x", in.x}, {"weight", in.weight}, floats);
  require_disjoint({{"out", out}},
                   {{"x", unless_in_place(in.x, out)}, {"gate", in.gate}, {"weight", in.weight}});
  return {{with_ndim(in.x, 4), with_ndim(in.gate, 4), in.weight},
          with_ndim(out, 4),
          options.activation};
}

NormRopeProblem norm_rope_problem(const NormRopeInputs& in, const RopeOutputs& out,
                                  const NormRopeOptions& options, Floats floats) {
  check_options(options.eps, options.rounding, options.profile);
  if (in.rope.positions.given()) fail("positions: got an array, wanted none with a norm");
  const RopeProblem rope = rope_problem(in.rope, out, {}, false, floats);
  check_weight({"q", in.rope.q}, {"q_weight", in.q_weight}, floats);
  if (in.rope.k.given()) {
    check_weight({"k", in.rope.k}, {"k_weight", in.k_weight}, floats);
  } else if (in.k_weight.given()) {
    fail("k_weight: got an array, wanted none without k");
  }
  require_disjoint({{"q's output", out.q}, {"k's output", out.k}},
                   {{"q_weight", in.q_weight}, {"k_weight", in.k_weight}});
  return {rope, {in.q_weight, in.k_weight}};
}

}  // namespace lastbit
