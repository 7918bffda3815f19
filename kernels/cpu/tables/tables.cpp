#include "kernels/cpu/tables/tables.hpp"

#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {

void rope_tables(const arith::TablesJob& job, const Context& context) {
  const Index pairs = job.problem.angles.pairs;
  parallel_for(job.problem.rows(), 30 * static_cast<double>(pairs), context,
               [&](Index begin, Index end, Ticker&) {
                 vectorised([&] {
                   for (Index row = begin; row < end; ++row) {
                     for (Index i = 0; i < pairs; ++i) arith::fill_table_pair(job, row, i);
                   }
                 });
               });
}

}  // namespace lastbit::cpu
