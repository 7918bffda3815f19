// CPU threads. Work is cut into tasks whose results do not depend on which thread runs them.
#pragma once

#include <cstdint>
#include <functional>

#include "lastbit/context.hpp"

namespace lastbit {

/// A long task's link to progress reports and cancellation.
class Ticker {
 public:
  /// Counts `tasks` (a fraction, usually) as done. Throws if the work has been stopped.
  virtual void advance(double tasks) = 0;

 protected:
  ~Ticker() = default;
};

/// Runs `body` over ranges that partition [0, count), under the default floating-point environment
/// (the caller's flush-to-zero or rounding mode has no effect). `cost` is a rough guess at one
/// task's nanoseconds, which keeps small jobs on one thread. If the system refuses a thread, fewer
/// do the work. The first exception is rethrown.
void parallel_for(
    std::int64_t count, double cost, const Context& context,
    const std::function<void(std::int64_t begin, std::int64_t end, Ticker& ticker)>& body);

}  // namespace lastbit
