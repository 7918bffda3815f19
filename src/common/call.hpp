// What every op promises of a call: the host's floating-point settings change no result, and a
// failure leaves the caller's arrays as they were.
#pragma once

#include <exception>
#include <memory>
#include <vector>
#include "lastbit/context.hpp"
#include "lastbit/float_environment.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

/// The first local of an op's entry point.
class Call {
 public:
  explicit Call(const Context& context) : context_(context) {}
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// If an exception ends the call, `output` gets back what it holds now. Call this after the
  /// checks and before the first write. It passes over arrays that are on a GPU or not given.
  void protect(const View& output);
  void protect(std::initializer_list<View> outputs);

  /// As `protect`, for an output that may be `input` itself. Returns a view of the input that
  /// writing the output does not change.
  View protect_update(const View& input, const View& output);

 private:
  struct Saved {
    View array;  ///< with its axes in memory order
    View copy;
    std::unique_ptr<char[]> memory;  // NOLINT(*-avoid-c-arrays): a vector would fill it first
  };

  /// Returns the copy, with the array's own axes.
  View save(const View& array);

  DefaultFloatEnvironment environment_;
  const Context& context_;
  int exceptions_ = std::uncaught_exceptions();
  std::vector<Saved> saved_;
};

}  // namespace lastbit
