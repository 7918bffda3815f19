#include "lastbit/tri_inverse.hpp"

#include "kernels/arith/plan.hpp"
#include "kernels/arith/solve_tril.hpp"
#include "kernels/cpu/inverse/inverse.hpp"
#include "kernels/cuda/inverse/inverse.hpp"
#include "src/common/call.hpp"
#include "src/common/on_gpu.hpp"
#include "src/inverse/arguments.hpp"

namespace lastbit {
namespace {

Parity invert_as_fla(Call& call, const View& l, const View& out, const Context& context) {
  const Index count = check_inverse(l, out, arith::fla::SolveTril::size, Floats::up_to_32);
  if (count == 0) return {};
  call.protect(out);
  if (l.device == cpu_device) {
    cpu::solve_tril(l, out, count, context);
  } else {
    on_gpu([&](auto) { cuda::solve_tril(l, out, count, context); });
  }
  const Index n = l.shape[l.ndim - 1];
  return {n == 16 || n == 32 || n == 64 ? "" : "FLA's solve_tril takes only n = 16, 32 and 64"};
}

}  // namespace

Parity tri_inverse(const View& l, const View& out, InverseMethod method, const Context& context) {
  Call call(context);
  require_enum("method", method);
  if (method == InverseMethod::fla) return invert_as_fla(call, l, out, context);
  const Index count = check_inverse(l, out, max_inverse_size, Floats::up_to_32);
  call.protect(out);
  if (count == 0) return {};
  const bool doubling = method == InverseMethod::doubling;
  const arith::SolveOrder order =
      method == InverseMethod::torch ? arith::solve_order(count) : arith::SolveOrder::sweep;

  if (l.device == cpu_device) {
    const auto how = doubling ? simulate::Inverse::doubling : simulate::Inverse::solve;
    cpu::tri_inverse(l, out, count, {how, order}, context);
  } else {
    on_gpu([&](auto) {
      if (doubling) return cuda::invert_by_doubling(l, out, count, context);
      cuda::invert_by_substitution(l, out, count, order, context);
    });
  }
  if (method != InverseMethod::torch) return {};
  if (l.shape[l.ndim - 1] != 64) return {"torch's order is covered at n = 64 only"};
  return {device_gap(l.device)};
}

}  // namespace lastbit
