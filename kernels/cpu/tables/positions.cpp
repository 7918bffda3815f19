#include "kernels/cpu/tables/positions.hpp"

#include <vector>

#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {

void rope_positions(const arith::PositionsJob& job, const Context& context) {
  const RopeProblem& rope = job.rope;
  const auto work = [&](Index begin, Index end, Ticker&) {
    std::vector<arith::CosSin> row(static_cast<std::size_t>(rope.pairs));
    for (Index token = begin; token < end; ++token) {
      const Index b = token / rope.tokens;
      const Index t = token % rope.tokens;
      vectorised([&] {
        for (Index i = 0; i < rope.pairs; ++i) row[i] = arith::table_pair(job.tables, b, t, i);
        for (const RopeOperand& operand : rope.operands) {
          arith::with_float_type(operand.in.dtype, [&]<class T>(T) {
            for (Index head = 0; head < operand.in.shape[2]; ++head) {
              arith::turn_head<T>(rope, operand, row.data(), b, t, head, 0, 1);
            }
          });
        }
      });
    }
  };
  const View& q = rope.operands[0].in;
  const double cost = 5 * static_cast<double>(q.shape[2] * q.shape[3] + 10 * rope.pairs);
  parallel_for(rope.batch * rope.tokens, cost, context, work);
}

}  // namespace lastbit::cpu
