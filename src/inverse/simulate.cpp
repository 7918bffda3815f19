#include "lastbit/simulate.hpp"
#include "kernels/cpu/inverse/inverse.hpp"
#include "src/common/call.hpp"
#include "src/inverse/arguments.hpp"

namespace lastbit::simulate {

void tri_inverse(const View& l, const View& out, Inverse method, Format format,
                 const Context& context) {
  Call call(context);
  require_enum("inverse", format);
  require_enum("method", method);
  const Index count = check_inverse(l, out, max_chunk_size, Floats::up_to_32);
  require_cpu({{"l", l}});
  call.protect(out);
  cpu::tri_inverse(l, out, count, {method, arith::SolveOrder::blocked, format}, context);
}

}  // namespace lastbit::simulate
